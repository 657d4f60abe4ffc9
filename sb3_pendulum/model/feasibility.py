"""Necessary conditions for any controller to swing up and balance a rig, checked before training."""

import math

import numpy as np

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import compute_reading_stds
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch

#: The longest time from a reading to its full effect, in time constants of the fastest unstable mode.
MAX_LATENCY = 1.2
#: The largest effect of the sensors' error on the unstable-mode coordinates, whose limit is 1.
MAX_SENSING_ERROR = 0.25
#: The least acceleration with which the base must be able to excite the hanging chain, in g.
MIN_ACCELERATION_G = 0.1
#: The coarsest resolution of the base's position and the advised one, as fractions of its limit.
_MAX_RESOLUTION = 0.1
_ADVISED_RESOLUTION = 0.01
#: The advised latency as a fraction of `MAX_LATENCY`, and the least advised contribution in time constants.
_ADVISED_LATENCY_FRACTION = 0.6
_MIN_ADVISED_LATENCY = 0.1
#: The advised sensors are this many times better than the limit.
_SENSING_MARGIN = 2
#: An advised effort is at most this many times the present one.
_MAX_EFFORT_FACTOR = 10


def find_feasibility_violations(rig: Rig) -> list[str]:
    """The conditions that `rig` violates, each with the key to change.

    The conditions are not sufficient: a rig near a limit may pass here and still fail its trial.
    """
    dynamics = PendulumDynamics(rig)
    violation = _check_authority(dynamics) or _check_drive_limits(dynamics)
    if violation is not None:
        return [violation]
    modes = ModalAnalysis(rig, dynamics.action_scale)
    latencies = {"action_delay": rig.action_delay, "drive_lag": rig.drive_lag / 2, "control_rate": rig.period}
    violation = _check_latency(rig, modes.growth_rates[0], latencies)
    if violation is not None:
        return [violation]
    violations = [_check_angle_sensors(rig, modes, sum(latencies.values())), _check_position_sensor(dynamics)]
    return [violation for violation in violations if violation is not None]


def require_feasible(rig: Rig) -> None:
    if violations := find_feasibility_violations(rig):
        raise ValueError(f"this rig cannot work as it is, because {'; and '.join(violations)}")


def _check_authority(dynamics: PendulumDynamics) -> str | None:
    rig, effort_key = dynamics.rig, dynamics.base.effort_key
    minimum = MIN_ACCELERATION_G * dynamics.base.gravity
    for key, acceleration in dynamics.acceleration_limits.items():
        if acceleration >= minimum:
            continue
        if key == effort_key:
            required = minimum * dynamics.total_inertia + dynamics.base_dry_friction
        elif getattr(rig, key) is None or (key == "max_speed" and rig.drive == "voltage"):
            # Viscous friction limits the speed, so only more effort increases it.
            key = effort_key
            required = getattr(rig, key) * minimum / max(acceleration, minimum / _MAX_EFFORT_FACTOR)
        else:
            required = getattr(rig, key) * minimum / acceleration
        return f"the drive cannot pump enough energy into the links: {_format_advice(rig, key, required)}"
    return None


def _check_drive_limits(dynamics: PendulumDynamics) -> str | None:
    rig = dynamics.rig
    min_effort = MIN_ACCELERATION_G * dynamics.base.gravity * dynamics.total_inertia + dynamics.base_dry_friction
    min_action = min_effort / dynamics.max_effort
    # The largest action that each limit allows: for the slew rate, the peak of a triangle wave.
    quarter_period = math.pi / 2 / dynamics.fundamental_frequency
    max_actions = {
        "max_current": rig.max_current_action,
        "max_slew_rate": rig.max_action_rate and rig.max_action_rate * quarter_period,
    }
    for key, max_action in max_actions.items():
        if max_action is not None and max_action < min_action:
            advice = _format_advice(rig, key, getattr(rig, key) * min_action / max_action)
            return f"the drive cannot pump enough energy into the links: {advice}"
    return None


def _check_latency(rig: Rig, growth_rate: float, latencies: dict[str, float]) -> str | None:
    total = sum(latencies.values())
    if total <= MAX_LATENCY / growth_rate:
        return None
    key = max(latencies, key=latencies.__getitem__)
    advised_total = _ADVISED_LATENCY_FRACTION * MAX_LATENCY / growth_rate
    advised = max(advised_total - (total - latencies[key]), _MIN_ADVISED_LATENCY / growth_rate)
    advice = _format_advice(rig, key, 1 / advised if key == "control_rate" else advised)
    doubling_ms = math.log(2) / growth_rate * 1000
    return f"its latency of {total * 1000:.0f} ms is too long for a mode that doubles in {doubling_ms:.0f} ms: {advice}"


def _check_angle_sensors(rig: Rig, modes: ModalAnalysis, latency: float) -> str | None:
    growth_rate = modes.growth_rates[0]
    stds = compute_reading_stds(rig)[1:]
    # An error in an angle causes one in its rate. Both grow during the latency, and averaging reduces them.
    error = np.linalg.norm(modes.projection * np.r_[stds, stds * growth_rate / modes.frequency_scale])
    error *= math.exp(growth_rate * latency) * math.sqrt(min(1, 4 * growth_rate * rig.period))
    if error <= MAX_SENSING_ERROR:
        return None
    improvement = _SENSING_MARGIN * error / MAX_SENSING_ERROR
    if rig.encoder_counts and rig.angle_noise < stds[0] / math.sqrt(2):
        advice = _format_advice(rig, "encoder_counts", 2 ** math.ceil(math.log2(improvement * min(rig.encoder_counts))))
    else:
        advice = _format_advice(rig, "angle_noise", rig.angle_noise / improvement)
    return f"the angle readings are too coarse to detect a fall while the drive can still stop it: {advice}"


def _check_position_sensor(dynamics: PendulumDynamics) -> str | None:
    rig, base = dynamics.rig, dynamics.base
    step = np.nan_to_num(base.compute_resolution(RigBatch.from_rigs([rig]))).item()
    if step <= _MAX_RESOLUTION * base.position_limit:
        return None
    advised_resolution = base.convert_resolution(_ADVISED_RESOLUTION * base.position_limit)
    advice = _format_advice(rig, base.resolution_key, advised_resolution)
    return f"the position reading is too coarse: {advice}"


def _format_advice(rig: Rig, key: str, value: float) -> str:
    present = np.min(getattr(rig, key))
    verb, bound = ("raise", "at least") if value > present else ("lower", "at most")
    rounded = float(f"{value:.2g}") if value < 100 else round(value)
    return f"{verb} {key} from {present:g} to {bound} {rounded:g} {rig.get_unit(key)}"
