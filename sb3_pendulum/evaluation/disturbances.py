"""The ways in which a rig may differ from the one that a policy was made for."""

import math
from typing import NamedTuple

import numpy as np

from sb3_pendulum.evaluation.closed_loop import TIME_TOLERANCE, Observer
from sb3_pendulum.evaluation.scenarios import ScenarioPlant
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.inertial_parameters import SCALING_EXPONENTS
from sb3_pendulum.model.rig import LIMITS, Rig

#: The one disturbance that is not a rig key: a horizontal force on the chain's tip during this interval, in seconds.
PUSH = "push"
_PUSH_INTERVAL = (7, 7.05)
_SI_FACTORS = {"ms": 1e-3, "°": math.pi / 180}
#: Each link after this many needs about four times the gain to balance, and so tolerates a quarter of the noise.
_FULL_NOISE_LINK_COUNT = 3
_NOISE_FACTOR_PER_LINK = 0.25


class Disturbance(NamedTuple):
    """An amount in % scales the rig's own value. Any other amount is added to it.

    Attributes:
        unit: Of the amounts.
        levels: The amounts in a sweep.
        required: The amounts that a robust policy for the default rig must withstand.
    """

    unit: str
    levels: tuple[float, ...]
    required: tuple[float, ...] = ()


def list_disturbances(rig: Rig) -> dict[str, Disturbance]:
    """All disturbances for the base of `rig`, including those that its drive is immune to."""
    base = create_base_joint(rig)
    damping_levels = tuple(round(level * base.lever_arm**2, 6) for level in (0, 0.25, 0.5, 1, 2))
    inertia = Disturbance("%", (-30, -20, -10, 0, 10, 20, 30), (-10, 10))
    return {
        base.inertia_key: inertia,
        "link_mass": inertia,
        "link_length": Disturbance("%", (-15, -10, -5, 0, 5, 10, 15), (-5, 5)),
        base.damping_key: Disturbance(LIMITS[base.damping_key][2], damping_levels, (0.5,)),
        "action_delay": Disturbance("ms", (0, 10, 20, 30, 40), (10,)),
        "angle_noise": Disturbance("°", (0, 0.005, 0.025, 0.1, 0.2, 0.5, 1), (0.1,)),
        PUSH: Disturbance("N", (0, 0.05, 0.1, 0.2, 0.5, 1)),
    }


def list_applicable_disturbances(rig: Rig) -> dict[str, Disturbance]:
    """The disturbances that have an effect on `rig`. None disturbs the base of an acceleration drive."""
    return {
        name: disturbance
        for name, disturbance in list_disturbances(rig).items()
        if name == PUSH or getattr(rig, name) is not None
    }


def list_required_disturbances(rig: Rig) -> list[tuple[str, float]]:
    """The name and amount of each disturbance that a robust policy for `rig` must withstand."""
    scales = {
        create_base_joint(rig).damping_key: compute_damping_scale(rig),
        "angle_noise": _NOISE_FACTOR_PER_LINK ** max(rig.links - _FULL_NOISE_LINK_COUNT, 0),
    }
    return [
        (name, amount * scales.get(name, 1))
        for name, disturbance in list_applicable_disturbances(rig).items()
        for amount in disturbance.required
    ]


def compute_damping_scale(rig: Rig) -> float:
    """The viscous friction of the base that affects this rig's swing as 1 N·s/m affects that of the default rig."""
    scale, default_scale = (PendulumDynamics(each).total_inertia / each.time_scale for each in (rig, Rig(rig.links)))
    return scale / default_scale


def apply_disturbance(rig: Rig, name: str, amount: float) -> Rig:
    """`rig` with this disturbance, clipped to the limits of each key. A push leaves it unchanged."""
    if name == PUSH:
        return rig
    unit = list_disturbances(rig)[name].unit
    if unit == "%":
        exponents = {name: 1, **SCALING_EXPONENTS.get(name, {})}
        changes = {
            key: np.multiply(getattr(rig, key), (1 + amount / 100) ** exponent)
            for key, exponent in exponents.items()
            if getattr(rig, key)
        }
    else:
        changes = {name: np.add(getattr(rig, name), amount * _SI_FACTORS.get(unit, 1))}
    return rig.updated(**{key: np.clip(value, *rig.get_limits(key)).tolist() for key, value in changes.items()})


def create_push_observer(rig: Rig, forces: np.ndarray | float) -> Observer[ScenarioPlant]:
    """An observer that applies the push, with one force in N or one per episode."""
    base = create_base_joint(rig)

    def apply_push(time: float, plant: ScenarioPlant) -> None:
        if _PUSH_INTERVAL[0] <= time + TIME_TOLERANCE < _PUSH_INTERVAL[1]:
            plant.apply_external_forces((forces * base.compute_tip_jacobian(plant.state)).T)

    return apply_push
