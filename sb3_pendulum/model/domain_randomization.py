"""Domain randomization: sampling a rig for each episode."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sb3_pendulum.model.base_keys import check_base_keys
from sb3_pendulum.model.inertial_parameters import SCALING_EXPONENTS, compute_bare_link_inertias
from sb3_pendulum.model.joint_uncertainty import JointUncertainty
from sb3_pendulum.model.rig import LIMITS, SYNONYMS
from sb3_pendulum.model.rig_batch import RigBatch, get_column_slices
from sb3_pendulum.validation import validate_choices, validate_float

#: The quantities that increase by an amount in their own unit. All others but `encoder_zero` vary by a fraction.
ADDITIVE_KEYS = ("cart_friction", "arm_damping", "hinge_damping", "action_delay")
_MAX_FRACTION = 0.9
_MAX_ENCODER_ZERO = 0.1  # rad
#: The probability that all links of a rig get the same sample of a quantity.
_SHARED_SAMPLE_PROBABILITY = 0.5


@dataclass(frozen=True)
class Spread:
    """Domain randomization: how far each episode's rig may be from the nominal one. Each width is uniform.

    `cart_friction`, `arm_damping`, `hinge_damping` and `action_delay` increase by up to the amount given, in their SI
    unit. Each encoder's zero is off by up to ±`encoder_zero` radians. Every other quantity varies by ± a fraction of
    its value: 0.1 is ±10%.

    A link's inertia and tip mass scale with its mass, and its centre of mass with its length. In half of the episodes
    the links share one sample, so that both "all heavier" and "one heavier" occur.

    `uncertainty` holds the errors of a measured rig. They are sampled jointly, and the widths apply to the result.
    """

    cart_mass: float = 0.0
    link_mass: float = 0.0
    link_length: float = 0.0
    motor_force: float = 0.0
    cart_friction: float = 0.0
    hinge_damping: float = 0.0
    action_delay: float = 0.0
    link_com: float = 0.0
    link_inertia: float = 0.0
    tip_mass: float = 0.0
    hinge_dry_friction: float = 0.0
    link_drag: float = 0.0
    cart_dry_friction: float = 0.0
    max_acceleration: float = 0.0
    max_speed: float = 0.0
    drive_lag: float = 0.0
    encoder_zero: float = 0.0
    uncertainty: JointUncertainty | None = None
    arm_length: float = 0.0
    arm_inertia: float = 0.0
    arm_damping: float = 0.0
    arm_dry_friction: float = 0.0
    arm_spring: float = 0.0
    motor_torque: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "uncertainty", JointUncertainty.of(self.uncertainty))
        for name, value in self.widths.items():
            validate_float(f"the spread of {name}", value, *get_width_limits(name))

    @property
    def widths(self) -> dict[str, float]:
        """The independent width of each quantity."""
        return {name: value for name, value in vars(self).items() if name != "uncertainty"}

    @property
    def max_added_delay(self) -> float:
        """The most seconds by which a sampled `action_delay` exceeds the nominal one."""
        return self.action_delay + (self.uncertainty.get_max_error("action_delay") if self.uncertainty else 0)

    @classmethod
    def of(cls, spread: Spread | Mapping[str, Any] | None) -> Spread | None:
        if spread is None or isinstance(spread, Spread):
            return spread
        validate_choices("spread quantity", spread, [field.name for field in fields(cls)], SYNONYMS)
        return cls(**spread)

    def sample_rigs(self, rigs: RigBatch, rng: np.random.Generator) -> RigBatch:
        """One random rig around each of `rigs`."""
        if self.uncertainty:
            rigs = self.uncertainty.sample_rigs(rigs, rng)
        quantiles, sharing_samples = rng.random((2, *rigs.values.shape))
        first_columns = _compute_column_widths(self, rigs.links, rigs.base).first_columns
        is_shared = sharing_samples[:, first_columns] < _SHARED_SAMPLE_PROBABILITY
        return self._apply_widths(rigs, np.where(is_shared, quantiles[:, first_columns], quantiles))

    def interpolate_parameters(self, rigs: RigBatch, quantiles: np.ndarray) -> RigBatch:
        """The rigs at these `quantiles`, from 0 to 1, of the range of each column."""
        if self.uncertainty:
            rigs = self.uncertainty.interpolate_parameters(rigs, quantiles)
        return self._apply_widths(rigs, quantiles)

    def _apply_widths(self, rigs: RigBatch, quantiles: np.ndarray) -> RigBatch:
        widths = _compute_column_widths(self, rigs.links, rigs.base)
        if self.link_com or self.link_inertia:
            links = compute_bare_link_inertias(rigs)
            rigs = rigs.replace_values(rigs.values.copy())
            rigs["link_com"][:] = links.com
            rigs["link_inertia"][:] = links.inertia
        factors = rigs.replace_values(1 + widths.relative * (2 * quantiles - 1))
        for name, exponents in SCALING_EXPONENTS.items():
            for dependent_name, exponent in exponents.items():
                factors[dependent_name][:] *= factors[name] ** exponent
        return rigs.replace_values(rigs.values * factors.values + (widths.additive * quantiles + widths.offsets))


def get_width_limits(name: str) -> tuple[float, float, str]:
    """The lowest and the highest value of a field of `Spread`, and its unit."""
    if name == "encoder_zero":
        return 0, _MAX_ENCODER_ZERO, "rad"
    return LIMITS[name] if name in ADDITIVE_KEYS else (0, _MAX_FRACTION, "of its value")


class _ColumnWidths(NamedTuple):
    """One value per column of a `RigBatch`. `first_columns` has the first column of the same quantity."""

    first_columns: np.ndarray
    relative: np.ndarray
    additive: np.ndarray
    offsets: np.ndarray


@lru_cache(maxsize=16)
def _compute_column_widths(spread: Spread, link_count: int, base: str) -> _ColumnWidths:
    slices = get_column_slices(link_count, base)
    first_columns = np.concatenate([[columns.start] * (columns.stop - columns.start) for columns in slices.values()])
    relative, additive, offsets = np.zeros((3, len(first_columns)))
    widths = {name: width for name, width in spread.widths.items() if width}
    check_base_keys(base, widths)
    for name, width in widths.items():
        if name == "encoder_zero":
            additive[slices[name]] = 2 * width
            offsets[slices[name]] = -width
        elif name in ADDITIVE_KEYS:
            additive[slices[name]] = width
        else:
            relative[slices[name]] = width
    return _ColumnWidths(first_columns, relative, additive, offsets)
