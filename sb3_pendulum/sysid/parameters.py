"""The parameters that a fit may change, with their priors and bounds, and the model that they define."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.inertial_parameters import compute_bare_link_inertias
from sb3_pendulum.model.rig import LIMITS, PER_LINK, Rig
from sb3_pendulum.model.rig_batch import RigBatch

#: The parameters that only a moving base shows.
BASE_MOTION_KEYS = ("position_scale", "backlash", "belt_give", "belt_width", "arm_length")
_RELATIVE_KEYS = ("link_inertia", "hinge_damping", "hinge_dry_friction", "link_drag", "drive_lag", "action_delay")
_MAX_BACK_EMF_DEFICIT = 0.9
#: The bound of `dead_band` and `force_bias`, as a fraction of what the drive delivers. It is just inside a rig file's.
_MAX_COMPENSATION_FRACTION = 0.49


class Parameter(NamedTuple):
    """One number that can be fitted.

    Attributes:
        key: A rig key, or one of `EXTRA_DEFAULTS`.
        link: The link's index, or None for a key that has one value.
        given: The mean of the prior.
        scale: The standard deviation of the prior.
        low: The lower bound.
        high: The upper bound.
        default: The value if the parameter is not fitted.
        min_change: If not None, the parameter keeps its `default` unless the data show a difference of at least this.
        is_drive: Whether only the drive's equation depends on it.
    """

    key: str
    link: int | None
    given: float
    scale: float
    low: float
    high: float
    default: float
    min_change: float | None
    is_drive: bool

    @property
    def name(self) -> str:
        return self.key if self.link is None else f"{self.key} of link {self.link + 1}"


class Prior(NamedTuple):
    """The fields of a `Parameter`, each for all links or with one value per link."""

    scale: float | np.ndarray
    low: float | np.ndarray
    high: float | np.ndarray
    min_change: float | np.ndarray | None = None


class FitModel(NamedTuple):
    """All that predicts the logs.

    Attributes:
        rig: Its `angle_zero` is not used.
        raw_zeros: Each raw angle when the chain hangs, with one row per log.
        effort_gain: The logarithm of the drive's true effort per command, relative to that of `rig`.
        clock_scale: The true seconds in one second of the logs.
        belt_give: Under load, the reading of x leads the base by `belt_give × tanh(action / belt_width)`.
        belt_width: It is small for a slack belt, and large for an elastic one.
    """

    rig: Rig
    raw_zeros: np.ndarray
    effort_gain: float = 0.0
    clock_scale: float = 1.0
    belt_give: float = 0.0
    belt_width: float = 0.2


#: The parameters that are not rig keys.
EXTRA_DEFAULTS = FitModel._field_defaults


def create_initial_rig(rig: Rig) -> Rig:
    """`rig` with explicit `link_com` and `link_inertia`, and without the uncertainty of an earlier fit."""
    links = compute_bare_link_inertias(RigBatch.from_rigs([rig]))
    return rig.updated(link_com=links.com[0], link_inertia=links.inertia[0], uncertainty={})


def create_model(rig: Rig, parameters: Sequence[Parameter], values: np.ndarray, raw_zeros: np.ndarray) -> FitModel:
    """`rig` with these `values` of `parameters`."""
    changes: dict = {}
    for parameter, value in zip(parameters, values.tolist(), strict=True):
        if parameter.link is None:
            changes[parameter.key] = value
        else:
            changes.setdefault(parameter.key, list(getattr(rig, parameter.key)))[parameter.link] = value
    base = create_base_joint(rig)
    if (damping := changes.get(base.damping_key, 0)) < 0:
        # Less damping than the back EMF alone means a higher speed without load.
        changes[base.damping_key] = 0
        changes["max_speed"] = rig.max_speed / (1 + damping / _compute_back_emf_damping(rig))
    extras = {key: changes.pop(key, default) for key, default in EXTRA_DEFAULTS.items()}
    return FitModel(rig.updated(**changes), raw_zeros, **extras)


def list_parameters(rig: Rig, given_position_scale: float, has_counted_time: bool) -> list[Parameter]:
    """The parameters of `rig`, which is from `create_initial_rig` and has the means of their priors.

    Args:
        rig: The starting point.
        given_position_scale: That of the rig file.
        has_counted_time: Whether the logs' time counts the loop's periods. From two links, their lengths then show the
            true period. On one link, a wrong clock is equivalent to another link and another scale of x.
    """
    dynamics = PendulumDynamics(rig)
    priors = _list_link_priors(dynamics) | _list_sensor_priors(dynamics.base.lever_arm)
    if has_counted_time and rig.links > 1:
        priors["clock_scale"] = Prior(0.02, 0.9, 1.1, 0.004)
    base = dynamics.base
    if base.is_rotating:
        # The plane of the links is hard to locate with a tape. The centrifugal term tells this from the scale of x.
        priors["arm_length"] = Prior(*(base.lever_arm * np.array([0.05, 0.8, 1.25, 0.02])))
    drive_priors = _list_drive_priors(dynamics)
    given_values = vars(rig) | EXTRA_DEFAULTS
    parameters = []
    for key, prior in (priors | drive_priors).items():
        columns = np.broadcast_arrays(np.atleast_1d(given_values[key]), *prior[:3], prior.min_change or 0)
        for index, (given, scale, low, high, min_change) in enumerate(np.transpose(columns).tolist()):
            is_optional = prior.min_change is not None
            if key in _RELATIVE_KEYS or key in (base.inertia_key, base.dry_friction_key, base.stiffness_key):
                # An effect that the rig file lists is always fitted, and is uncertain by at least 50%.
                scale = max(scale, 0.5 * given)
                is_optional = is_optional and not given
            if key in ("position_scale", "angle_scale"):
                low, high = sorted([given * low, given * high])
                scale, min_change = scale * abs(given), min_change * abs(given)
            parameters.append(
                Parameter(
                    key=key,
                    link=index if key in PER_LINK else None,
                    given=given,
                    scale=scale,
                    low=min(low, given),
                    high=max(high, given),
                    default=float(np.copysign(given_position_scale, given)) if key == "position_scale" else given,
                    min_change=min_change if is_optional else None,
                    is_drive=key in drive_priors,
                )
            )
    return parameters


def _list_link_priors(dynamics: PendulumDynamics) -> dict[str, Prior]:
    rig = dynamics.rig
    mass, length = np.array([rig.link_mass, rig.link_length])
    hinge_inertias = np.diag(dynamics.inertia)[1:]
    return {
        "link_com": Prior(0.15 * length, 0.02 * length, 1.9 * length),
        "link_inertia": Prior(0.04 * mass * length**2, 0, 3.9 * mass * length**2),
        "hinge_damping": Prior(0.02 * hinge_inertias * dynamics.fundamental_frequency, 0, LIMITS["hinge_damping"][1]),
        "hinge_dry_friction": Prior(0.005 * rig.gravity * dynamics.moments, 0, LIMITS["hinge_dry_friction"][1], 0),
        "link_drag": Prior(0.005 * hinge_inertias, 0, LIMITS["link_drag"][1], 0),
    }


def _list_sensor_priors(lever_arm: float) -> dict[str, Prior]:
    """The priors of the two scales are factors on the given scale."""
    max_eccentricity = LIMITS["angle_eccentricity"][1]
    return {
        "angle_scale": Prior(0.3, 0.2, 5, 0.01),
        "angle_eccentricity": Prior(0.04, -max_eccentricity, max_eccentricity, np.radians(0.3)),
        "position_scale": Prior(0.3, 0.2, 5, 0.03),
        "backlash": Prior(1e-3, 0, LIMITS["backlash"][1], 5e-5),
        "belt_give": Prior(1e-3 / lever_arm, 0, 0.01 / lever_arm, 5e-5 / lever_arm),
        "belt_width": Prior(0.2, 0.02, 1),
    }


def _list_drive_priors(dynamics: PendulumDynamics) -> dict[str, Prior]:
    rig, base = dynamics.rig, dynamics.base
    priors = {"drive_lag": Prior(0.015, 0, 0.12, 0), "action_delay": Prior(0.015, 0, 0.15)}
    if rig.drive == "acceleration":
        return priors | {"effort_gain": Prior(0.3, -3, 3, 0.1)}
    min_inertia, max_inertia, _ = LIMITS[base.inertia_key]
    max_bias = compute_max_bias(dynamics)
    priors |= {
        "effort_gain": Prior(1, -3, 3, 0.3),
        base.inertia_key: Prior(0, max(0.1 * dynamics.base_inertia, min_inertia), max_inertia),
        base.damping_key: Prior(
            dynamics.total_inertia * dynamics.fundamental_frequency + 0.5 * dynamics.base_damping,
            -_MAX_BACK_EMF_DEFICIT * _compute_back_emf_damping(rig),
            LIMITS[base.damping_key][1],
        ),
        base.dry_friction_key: Prior(0.1 * dynamics.max_effort, 0, LIMITS[base.dry_friction_key][1], 0),
        "force_bias": Prior(0.05 * dynamics.max_effort, -max_bias, max_bias, 0.005 * dynamics.max_effort),
    }
    # An arm that turns freely has no cable, and any spring would make its position aperiodic.
    if base.stiffness_key and not base.is_periodic:
        stiffness_scale = 0.1 * dynamics.max_effort / base.position_limit
        priors[base.stiffness_key] = Prior(stiffness_scale, 0, LIMITS[base.stiffness_key][1], 0.05 * stiffness_scale)
    if rig.drive == "voltage":
        max_dead_band = _MAX_COMPENSATION_FRACTION * rig.max_effort_fraction * rig.max_command
        priors["dead_band"] = Prior(0.1 * rig.max_command, 0, max_dead_band, 0.005 * rig.max_command)
    return priors


def compute_max_bias(dynamics: PendulumDynamics) -> float:
    """The largest magnitude of `force_bias` that a fit may give."""
    max_fraction = _MAX_COMPENSATION_FRACTION * dynamics.rig.max_effort_fraction
    return min(max_fraction * dynamics.max_effort, LIMITS["force_bias"][1])


def _compute_back_emf_damping(rig: Rig) -> float:
    is_voltage_drive = rig.drive == "voltage" and rig.max_speed
    return getattr(rig, create_base_joint(rig).effort_key) / rig.max_speed if is_voltage_drive else 0.0
