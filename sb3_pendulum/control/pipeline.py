"""The one controller that is simulated, scored and exported: raw readings in, the drive's command out."""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from sb3_pendulum.control.calibrator import CalibrationState, Calibrator
from sb3_pendulum.control.compact_tracker import CompactTracker
from sb3_pendulum.control.damper import Damper, DamperTuning
from sb3_pendulum.control.drive_limiter import DriveLimiter
from sb3_pendulum.control.estimator import Estimate, Estimator
from sb3_pendulum.control.fault_detection import Fault, FaultDetector
from sb3_pendulum.control.policy import NeuralPolicy, Policy
from sb3_pendulum.control.replay import ReplayedFunction
from sb3_pendulum.control.response_monitor import MonitorState, ResponseMonitor
from sb3_pendulum.control.safety_filter import SafetyFilter, SafetyTuning
from sb3_pendulum.control.slip_detector import Differences, SlipDetector
from sb3_pendulum.control.speed_tracker import SpeedTracker
from sb3_pendulum.control.supervisor import HardwareStatus, Supervisor, SupervisorState
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import MAX_IMPERFECT_LINK_COUNT
from sb3_pendulum.model.joint_coordinates import to_world_coordinates, wrap_position
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array

#: The rows of the memory that callers use: they may write the measured period, and read the base's speed.
PERIOD_INDEX = 0
SPEED_INDEX = 1
#: A measured period is clipped to these multiples of the nominal one.
_PERIOD_FACTOR_RANGE = (0.25, 4.0)


class ControlFunction(Protocol):
    """A controller without state of its own: a `ControlPipeline`, or the ONNX file that was exported from one.

    Attributes:
        rig: The rig that it is for.
        inputs: The name and width of each argument of a call.
    """

    rig: Rig
    inputs: dict[str, int]

    def __call__(self, readings: Array, memory: Array, goal: Array | None = None, /) -> tuple[Array, ...]:
        """The command in the drive's unit, the fault, and the next `memory`, which starts as zeros."""


class Memory(NamedTuple):
    """All that the controller keeps between steps. Outside this module it is one array, with the fields as rows.

    Attributes:
        period: The seconds since the previous call, if the caller has set them. 0 means the nominal period.
        speed: The base's speed once the latest command has taken effect, with the sign of the commands.
        position: The previous reading of x, or 0 if that was not valid.
        fault: A `Fault`.
        has_started: 0 before the first step, and then 1.
        command: The previous command as a fraction of the full one, if the rig has `max_slew_rate`.
        action_history: The past actions, newest first.
        estimate: The estimator's state.
        supervisor: The supervisor's state.
        calibration: The calibrator's state.
        differences: The slip detector's state, if there is a response monitor.
        monitor: The response monitor's state, if there is one.
        policy: The policy's memory, if it has one.
    """

    period: Array
    speed: Array
    position: Array
    fault: Array
    has_started: Array
    command: Array | None
    action_history: Array
    estimate: Estimate
    supervisor: SupervisorState
    calibration: CalibrationState
    differences: Differences | None
    monitor: MonitorState | None
    policy: Array | None


def _list_leaves(tree: Any) -> list[Array]:
    """The values in nested named tuples that are not None, in order."""
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in _list_leaves(branch)]
    return [] if tree is None else [tree]


def _build_tree(row_counts: Any, leaves: Iterator[Any]) -> Any:
    """Nested named tuples like `row_counts`, with the next of `leaves` for each count that is not 0, and else None."""
    if isinstance(row_counts, tuple):
        return type(row_counts)(*[_build_tree(branch, leaves) for branch in row_counts])
    return next(leaves) if row_counts else None


def _is_replayable(policy: Policy) -> bool:
    """Whether `policy` is known to make the same NumPy calls in each step. A global tracker prunes its nodes."""
    return isinstance(policy, CompactTracker) or (
        isinstance(policy, NeuralPolicy | TrajectoryTracker) and not policy.is_global
    )


class ControlPipeline:
    """All parts of the controller around `policy`, as a `ControlFunction`.

    Arrays hold one rig per column, and all code can be traced.

    Attributes:
        is_for_hardware: Whether it calibrates itself and monitors the rig's parts. That is so if the policy is for the
            trial or the rig has encoders, for up to three links.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rig = rig = policy.spec.require_rig()
        dynamics = PendulumDynamics(rig)
        self.is_for_hardware = bool(policy.spec.trial or rig.encoder_counts) and rig.links <= MAX_IMPERFECT_LINK_COUNT
        self._base = dynamics.base
        self._fault_detector = FaultDetector(dynamics.base)
        self._calibrator = Calibrator(dynamics, self.is_for_hardware)
        self._estimator = Estimator(dynamics)
        self._slip_detector = SlipDetector(rig)
        self._monitor = ResponseMonitor(dynamics) if self.is_for_hardware else None
        self._supervisor = Supervisor(dynamics, policy.is_global, policy.swingup_seconds)
        self._damper = Damper(dynamics, DamperTuning())
        self._safety_filter = SafetyFilter(dynamics, SafetyTuning())
        self._drive_limiter = DriveLimiter(dynamics)
        self._speed_tracker = SpeedTracker(dynamics)
        # A policy that was not trained for the trial has met the rig's delay, and compensates it by itself.
        self._policy_expects_delay = rig.action_delay > 0 and not policy.spec.trial

        size = 1 + rig.links
        self._row_counts = Memory(
            period=1,
            speed=1,
            position=1,
            fault=1,
            has_started=1,
            command=int(rig.max_slew_rate is not None),
            action_history=self._estimator.history_length,
            estimate=Estimate(size, size, size, size, filtered_action=1),
            supervisor=SupervisorState(1, 1, rig.links if policy.spec.has_goal else 0, int(self.is_for_hardware)),
            calibration=self._calibrator.row_counts,
            differences=None if self._monitor is None else self._slip_detector.row_counts,
            monitor=None if self._monitor is None else self._monitor.row_counts,
            policy=policy.memory_size,
        )
        counts = [count for count in _list_leaves(self._row_counts) if count]
        self._memory_slices = [slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
        self.inputs: dict[str, int] = {"readings": size, "memory": sum(counts)}
        if policy.spec.has_goal:
            self.inputs["goal"] = rig.links
        self.outputs = ["command", "fault", "next_memory"]
        self._replay = ReplayedFunction(self.compute_outputs) if _is_replayable(policy) else None

    def prepare_replay(self) -> None:
        """Record the step of one rig now, which would otherwise delay the first call by many periods."""
        if self._replay is not None:
            self._replay(*(np.zeros((width, 1)) for width in self.inputs.values()))

    def unpack_memory(self, memory: Array) -> Memory:
        return _build_tree(self._row_counts, iter([memory[rows] for rows in self._memory_slices]))

    def __call__(self, readings: Array, memory: Array, goal: Array | None = None) -> tuple[Array, ...]:
        """Return the results of `compute_outputs`. For NumPy arrays, they come from a replay, which is faster."""
        if self._replay is None or not isinstance(readings, np.ndarray):
            return self.compute_outputs(readings, memory, goal)
        return self._replay(readings, memory) if goal is None else self._replay(readings, memory, goal)

    def compute_outputs(self, readings: Array, memory: Array, goal: Array | None = None) -> tuple[Array, Array, Array]:
        """The command in the drive's unit, the fault, and the next `memory`."""
        rig = self.rig
        previous = self.unpack_memory(memory)
        previous = previous._replace(speed=rig.motor_sign * previous.speed)
        period_factor = np.clip(previous.period * (1 / rig.period), *_PERIOD_FACTOR_RANGE)
        period_factor = np.where(previous.period > 0, period_factor, 1.0)
        readings = self._calibrator.scale_readings(readings)
        readings, goal, is_valid = self._fault_detector.sanitize_inputs(readings, goal)
        command, updated = self._run_step(readings, goal, is_valid, period_factor, previous)
        # A traced graph cannot branch, so it always includes the stop.
        if not isinstance(updated.fault, np.ndarray) or updated.fault.any():
            command, updated = self._apply_stop(command, updated, previous, period_factor)
        updated = updated._replace(
            speed=rig.motor_sign * updated.speed, command=None if previous.command is None else command
        )
        return rig.motor_sign * rig.max_command * command, updated.fault, np.concatenate(_list_leaves(updated))

    def _apply_stop(
        self, command: Array, updated: Memory, previous: Memory, period_factor: Array
    ) -> tuple[Array, Memory]:
        """The results of `_run_step`, with those of the stop wherever there is a fault."""
        # An invalid reading is 0, and then no difference is a speed.
        measured_speed = wrap_position(self._base, updated.position - previous.position)
        measured_speed = measured_speed * (1 / (self.rig.period * period_factor))
        measured_speed = measured_speed * (abs(updated.position * previous.position) > 0)
        is_verified = False if previous.monitor is None else previous.monitor.is_verified > 0.5
        stop_command, stop_speed = self._speed_tracker.compute_stop(
            previous.speed, measured_speed, is_verified, updated.fault
        )
        if self._drive_limiter.has_limits:
            stop_command, stop_speed = self._drive_limiter.limit_stop(
                stop_command, stop_speed, previous.speed, previous.command, period_factor
            )
        has_fault = updated.fault > 0.5
        return np.where(has_fault, stop_command, command), updated._replace(
            speed=np.where(has_fault, stop_speed, updated.speed),
            # Faulty readings could make the estimate overflow.
            estimate=updated.estimate._replace(accelerations=np.where(has_fault, 0.0, updated.estimate.accelerations)),
        )

    def _run_step(
        self, readings: Array, goal: Array | None, is_valid: Array, period_factor: Array, previous: Memory
    ) -> tuple[Array, Memory]:
        """The command as a fraction of the full one, and the next memory, provided that there is no fault."""
        estimator, calibrator, safety_filter = self._estimator, self._calibrator, self._safety_filter
        history = previous.action_history
        is_first_step = previous.has_started < 0.5
        period = self.rig.period * period_factor
        calibration, differences = previous.calibration, None
        if previous.differences is not None:
            differences, slips = self._slip_detector.update_differences(previous.differences, readings, period)
            calibration = calibrator.remove_slips(calibration, slips)
        corrected, calibration = calibrator.correct_readings(readings, calibration, is_first_step)
        measured = to_world_coordinates(corrected)
        estimate = previous.estimate._replace(positions=np.where(is_first_step, measured, previous.estimate.positions))
        estimate, innovation = estimator.update_estimate(estimate, measured, history, period_factor)
        applied_action = estimator.get_applied_action(estimate, history)
        faults = [previous.fault, self._fault_detector.detect_fault(is_valid, innovation)]

        monitor = hardware = None
        if self._monitor is not None and previous.monitor is not None:
            assert previous.differences is not None and differences is not None
            monitor, diagnosis = self._monitor.diagnose_parts(
                previous.monitor, previous.differences, differences, period, estimate, applied_action, previous.speed
            )
            hardware = HardwareStatus(calibrator.is_settled(calibration), diagnosis.needs_test)
            faults += [diagnosis.fault, float(Fault.NO_SWINGUP) * self._supervisor.has_given_up(previous.supervisor)]

        prediction = estimator.predict_delayed_state(estimate, history)
        state = prediction.to_state()
        supervisor, is_policy_active = self._supervisor.update_mode(
            previous.supervisor, state, goal, is_first_step, hardware
        )
        policy_state = estimate.to_state() if self._policy_expects_delay else state
        policy_action, policy_memory = self.policy.compute_action(policy_state, goal, previous.policy)
        action: Array = np.where(is_policy_active, policy_action, self._damper.compute_action(state))
        if hardware is not None:
            action = np.where(diagnosis.needs_stop, self._speed_tracker.compute_braking_action(previous.speed), action)
            action = self._supervisor.insert_test_move(action, supervisor)
        commanded_speed = previous.speed if hardware is not None and self.rig.drive == "acceleration" else None
        action = safety_filter.filter_action(action, state, prediction.filtered_action, history[:1], commanded_speed)

        calibration, estimate = calibrator.update_errors(
            calibration, estimate, readings, applied_action, is_policy_active
        )
        command = calibrator.compute_command(action, calibration)
        command = self._drive_limiter.limit_command(command, state.base_velocity, previous.command, period_factor)
        action = calibrator.compute_action(command, calibration)

        estimated_speed = safety_filter.predict_speed(action, state, prediction.filtered_action)
        has_moved = abs(readings[:1] - previous.position) > 0
        zero = 0.0 * readings[:1]
        return command, Memory(
            period=zero,
            speed=self._speed_tracker.update_speed(previous.speed, action, estimated_speed, has_moved, period_factor),
            position=readings[:1],
            fault=reduce(lambda first, later: np.where(first > 0.5, first, later), faults),
            has_started=zero + 1.0,
            command=None,
            action_history=np.concatenate([action, history])[:-1],
            estimate=estimate,
            supervisor=supervisor,
            calibration=calibration,
            differences=differences,
            monitor=monitor,
            policy=None if policy_memory is None else policy_memory * is_policy_active,
        )
