"""The rigs on which a robust policy trains."""

from collections.abc import Collection

import numpy as np

from sb3_pendulum.control.estimator import Estimator
from sb3_pendulum.evaluation.disturbances import apply_disturbance, compute_damping_scale, list_required_disturbances
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.domain_randomization import ADDITIVE_KEYS, Spread, get_width_limits
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_uncertainty import JointUncertainty
from sb3_pendulum.model.rig import Rig

#: From this many links, no policy tolerates all required disturbances at once.
LONG_CHAIN_LINK_COUNT = 5
#: The widths of a wide spread, as fractions. A narrower spread scales them.
_SCALED_WIDTHS = {
    "link_mass": 0.13,
    "link_length": 0.06,
    "link_com": 0.02,
    "link_inertia": 0.08,
    "tip_mass": 0.05,
    "max_acceleration": 0.04,
    "max_speed": 0.05,
}
_BASE_INERTIA_WIDTH = 0.13
_VOLTAGE_EFFORT_WIDTH = 0.05
#: In units of `compute_damping_scale`.
_BASE_DAMPING_WIDTH = 0.6
#: The scale of a long chain's wide spread, and of a narrow spread for up to two links.
_LONG_CHAIN_SCALE = 0.7
_NARROW_SCALE = 0.6
#: These quantities are hard to measure, so their widths are the same in any spread.
_FIXED_WIDTHS = {"hinge_dry_friction": 0.5, "link_drag": 0.5, "drive_lag": 0.3, "arm_spring": 0.3}
_BASE_DRY_FRICTION_WIDTH = 0.3
#: The levels of a disturbance span these fractions of the required amount. The difficult ones get more levels.
_LEVEL_RANGE = (0.6, 1.25)
_LEVEL_COUNT = 2
_DAMPING_LEVEL_COUNT = 4
_DELAY_LEVEL_COUNT = 14


def compute_training_spread(rig: Rig, is_wide: bool) -> Spread:
    """The domain randomization for `rig`: the errors of a careful measurement or, if `is_wide`, of a rough one.

    The uncertain values in the rig's file are sampled jointly, in addition to these independent widths.
    """
    base = create_base_joint(rig)
    # The longer the chain, the less error a swing tolerates.
    if is_wide:
        scale = 1.0 if rig.links < LONG_CHAIN_LINK_COUNT else _LONG_CHAIN_SCALE
    else:
        scale = _NARROW_SCALE * min(1, (2 / rig.links) ** 2)
    widths = {
        **{key: width * scale for key, width in _SCALED_WIDTHS.items()},
        **_FIXED_WIDTHS,
        base.inertia_key: _BASE_INERTIA_WIDTH * scale,
        base.effort_key: _VOLTAGE_EFFORT_WIDTH * scale if rig.drive == "voltage" else 0,
        base.damping_key: _BASE_DAMPING_WIDTH * scale * compute_damping_scale(rig),
        base.dry_friction_key: _BASE_DRY_FRICTION_WIDTH,
        "hinge_damping": scale * min(rig.hinge_damping),
        "action_delay": 0,
    }
    # A fraction of a quantity that is 0 or None has no effect, nor has an addition to one that is None.
    widths = {
        key: width
        for key, width in widths.items()
        if (getattr(rig, key) is not None if key in ADDITIVE_KEYS else np.any(getattr(rig, key)))
    }
    # A simulation omits the lag, drag or dry friction that the nominal rig lacks, so those stay 0 in any sample.
    uncertainty = JointUncertainty.from_rig(rig, {*widths, "link_inertia"})
    widths["encoder_zero"] = 2 * np.pi / min(rig.encoder_counts or [np.inf])
    widths = {key: float(min(width, get_width_limits(key)[1])) for key, width in widths.items()}
    return Spread(**widths, uncertainty=uncertainty)


def create_disturbance_levels(rig: Rig, names: Collection[str]) -> list[Rig]:
    """Rigs that each have one of the required disturbances in `names`. The smaller amounts act as a curriculum."""
    level_counts = {create_base_joint(rig).damping_key: _DAMPING_LEVEL_COUNT, "action_delay": _DELAY_LEVEL_COUNT}
    return [
        apply_disturbance(rig, name, fraction * amount)
        for name, amount in list_required_disturbances(rig)
        if name in names
        for fraction in np.linspace(*_LEVEL_RANGE, level_counts.get(name, _LEVEL_COUNT))
    ]


def create_estimated_rig(rig: Rig) -> Rig:
    """`rig` as a policy inside the controller sees it: without delay, and with the estimator's errors as noise."""
    position_stds, velocity_stds = Estimator(PendulumDynamics(rig)).compute_error_stds()
    noise = {
        "position_noise": position_stds[0],
        "velocity_noise": velocity_stds[0],
        "angle_noise": position_stds[1:].max(),
        "angular_velocity_noise": velocity_stds[1:].max(),
    }
    noise = {key: min(float(value), rig.get_limits(key)[1]) for key, value in noise.items()}
    encoders = dict.fromkeys(["encoder_counts", create_base_joint(rig).resolution_key])
    return rig.updated(action_delay=0, uncertainty={}, correlation={}, **encoders, **noise)
