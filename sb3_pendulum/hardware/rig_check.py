"""The check of a rig over its board's serial port: homing, small moves, and the timing."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tomlkit
from scipy.ndimage import gaussian_filter1d

from sb3_pendulum.evaluation.closed_loop import run_closed_loop
from sb3_pendulum.hardware.compatibility import RATE_TOLERANCE
from sb3_pendulum.hardware.core_sources import compute_base_resolution, compute_count_sizes
from sb3_pendulum.hardware.motions import ExcitationPlayer
from sb3_pendulum.hardware.serial_plant import SerialPlant, Step
from sb3_pendulum.hardware.timing import Timing
from sb3_pendulum.hardware.wiring import Finding, WiringMeasurements, compute_range_factor, diagnose_wiring
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.feasibility import find_feasibility_violations
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.excitation import generate_burst
from sb3_pendulum.sysid.excitation_feedback import Excitation
from sb3_pendulum.sysid.fitted_rig import scale_base_resolution
from sb3_pendulum.sysid.raw_signals import to_raw_commands

#: The duration of the moves, which is multiplied by the rig's `time_scale`.
_MOVE_SECONDS = 10
#: They are a burst of the excitation without its fastest part, whose travel would be lost in backlash. The filter's
#: standard deviation is this many radians of the chain's slowest oscillation.
_MOVE_FILTER_PHASE = 0.4
#: Their bounds: the action, and the travel as fractions of the position limit and of the links' mean length.
_MAX_MOVE_ACTION = 0.3
_MAX_MOVE_RANGE_FRACTION = 0.2
_MAX_MOVE_LENGTH_FRACTION = 0.12
#: Friction and a dead band can absorb them. If the base covers less than this fraction, they are repeated larger.
_MIN_TRAVEL_FRACTION = 0.5
_MOVE_FACTORS = (1.0, 2.2)
#: The trial has a jitter of 20%.
_MAX_JITTER = 0.3
_MAX_LOST_FRACTION = 0.02
#: A smaller change of the connection's delay is not written.
_MIN_DELAY_CHANGE_SECONDS = 0.0005


class CheckMeasurements(NamedTuple):
    timing: Timing
    wiring: WiringMeasurements


def _design_moves(dynamics: PendulumDynamics) -> np.ndarray:
    """The feedforward actions and the positions, as two rows."""
    rig, base = dynamics.rig, dynamics.base
    burst = generate_burst(dynamics, round(_MOVE_SECONDS * rig.time_scale / rig.period), np.random.default_rng(0))
    moves = gaussian_filter1d(burst, _MOVE_FILTER_PHASE / dynamics.fundamental_frequency / rig.period, mode="constant")
    max_position = min(_MAX_MOVE_RANGE_FRACTION * base.position_limit, _MAX_MOVE_LENGTH_FRACTION * base.length_scale)
    return moves * ([_MAX_MOVE_ACTION, max_position] / np.abs(moves).max(axis=1)).min()


def _play_moves(plant: SerialPlant, moves: Excitation) -> list[Step]:
    steps: list[Step] = []
    seconds = len(moves) * plant.period
    run_closed_loop(ExcitationPlayer(moves, plant), plant, [lambda *_: steps.append(plant.last_step)], seconds)
    return steps


def measure_rig(plant: SerialPlant, report: Callable[[str], None]) -> CheckMeasurements:
    """Home, and make the small moves. `report` gets one line for each stage, and must not block."""
    rig = plant.rig
    report("Waiting until the chain hangs still")
    timing = plant.wait_until_rest()
    rest_angles = plant.rest_angles
    actions, positions = _design_moves(PendulumDynamics(rig))
    attempts = [
        (to_raw_commands(factor * actions * rig.max_command, rig), factor * positions) for factor in _MOVE_FACTORS
    ]
    report("Homing")
    plant.home_base()
    polarity = plant.connection.description.polarity
    measured_range = plant.measured_range
    range_factor = compute_range_factor(rig, measured_range)

    # With these keys, the moves keep their share of the travel, and their feedback has the right sign.
    feedback_rig = rig.updated(
        position_scale=polarity * rig.motor_sign * abs(rig.position_scale),
        position_zero=0,
        **scale_base_resolution(rig, range_factor),
    )
    plant.set_rig(feedback_rig)
    feedback_dynamics = PendulumDynamics(feedback_rig)
    for commands, references in attempts:
        report(f"Making small moves for {len(commands) * rig.period:.0f} s")
        steps = _play_moves(plant, Excitation.from_motion(feedback_dynamics, commands, references))
        travel = np.ptp([step.counts[0] for step in steps]) * compute_base_resolution(feedback_rig)
        if travel > _MIN_TRAVEL_FRACTION * np.ptp(positions):
            break
    plant.stop_drive()

    time, counts, sent_commands = (np.array(column) for column in zip(*steps, strict=True))
    scales = np.abs([rig.position_scale, *rig.angle_scale])
    displacements = scales * (counts * compute_count_sizes(rig) - np.r_[0, rest_angles])
    if rig.drive == "acceleration":
        sent_commands = sent_commands / range_factor
    wiring = WiringMeasurements(polarity, measured_range, rest_angles, time, displacements.T, sent_commands)
    return CheckMeasurements(timing, wiring)


def diagnose_rig(rig: Rig, measurements: CheckMeasurements) -> list[Finding]:
    """All that is wrong with the wiring, the rig file and the timing."""
    findings = [*diagnose_wiring(rig, measurements.wiring), *_diagnose_timing(rig, measurements.timing)]
    corrected = rig.updated(**merge_changes(findings))
    return findings + [Finding(violation) for violation in find_feasibility_violations(corrected)]


def merge_changes(findings: list[Finding]) -> dict[str, Any]:
    return {key: value for finding in findings for key, value in (finding.changes or {}).items()}


def format_corrected_rig(text: str, findings: list[Finding]) -> str:
    """The rig file `text` with the changes of `findings`, each with its reason as a comment. All else is kept."""
    document = tomlkit.parse(text)
    for finding in findings:
        for key, value in (finding.changes or {}).items():
            # A key that is only assigned would keep its old comment.
            document.pop(key, None)
            document[key] = tomlkit.item(value).comment(f"from sb3-pendulum check: {finding.message}")
    return tomlkit.dumps(document)


def _diagnose_timing(rig: Rig, timing: Timing) -> Iterator[Finding]:
    if abs(timing.rate / rig.control_rate - 1) > RATE_TOLERANCE:
        yield Finding(
            f"the board samples at {timing.rate:.4g} Hz, and control_rate is {rig.control_rate:g}: lower that and "
            "flash again, or check the board's clock setting"
        )
    if timing.jitter > _MAX_JITTER:
        yield Finding(f"the board's periods vary by up to {timing.jitter:.0%}: lower control_rate, and flash again")
    if timing.lost_fraction > _MAX_LOST_FRACTION:
        yield Finding(f"{timing.lost_fraction:.0%} of the samples are lost: check the cable and the baud rate")
    if abs(change := timing.delay - (rig.connection_delay or 0)) > _MIN_DELAY_CHANGE_SECONDS:
        changes = {"connection_delay": timing.delay, "action_delay": max(rig.action_delay + change, timing.delay)}
        yield Finding(
            f"the connection adds {1000 * timing.delay:.1f} ms to the delay",
            {key: round(value, 4) for key, value in changes.items()},
        )
