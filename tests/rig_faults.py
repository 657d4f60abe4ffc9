"""Hardware faults on the tests' own derivation of the physics, and a measurement of a controller's response to them."""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from lagrange import HOLD_SECONDS, Bench, get_standard_amounts, run_closed_loop, sample_trial_states

STALL_SECONDS = 0.3
LOST_COUNT_FRACTION = 0.01
JUMP_ANGLE = np.radians(90)
MAX_ONSET_SECONDS = 8
MAX_DETECTION_SECONDS = 1
#: A fault is visible once a reading differs from that of a sound rig by more than these.
VISIBLE_POSITION_ERROR = 0.005  # m
VISIBLE_ANGLE_ERROR = np.radians(2)
#: The row of the controller's memory that holds its `speed` output.
SPEED_ROW = 1


class FaultKind(IntEnum):
    """A fault that `FaultyBench` injects. x comes from a real encoder, except in the kinds named STEP_COUNT."""

    NONE = 0
    POSITION_FROZEN = auto()
    ANGLE_FROZEN = auto()
    MOTOR_REVERSED = auto()
    POSITION_REVERSED = auto()
    ANGLE_REVERSED = auto()
    #: Always the first link: the other hinges have the same angle hanging and upright.
    ANGLE_ZERO_UPRIGHT = auto()
    #: The command is 0. An acceleration drive instead slows to rest at `max_acceleration`.
    DRIVE_OFF = auto()
    #: The cart stops within one integrator step. After a brief stall, an acceleration drive resumes as abruptly.
    BRIEF_STALL = auto()
    PERMANENT_STALL = auto()
    BRIEF_STALL_STEP_COUNT = auto()
    PERMANENT_STALL_STEP_COUNT = auto()
    #: The command, or an acceleration drive's speed, keeps its magnitude and gets a constant sign.
    DIRECTION_STUCK = auto()
    SLIP_10_DEGREES = auto()
    SLIP_30_DEGREES = auto()
    LOST_COUNTS = auto()
    #: One reading of x or of a link is NaN.
    NAN_READING = auto()
    #: One reading of a link is off by `JUMP_ANGLE`.
    READING_JUMP = auto()


WIRING_KINDS = (
    FaultKind.MOTOR_REVERSED,
    FaultKind.POSITION_REVERSED,
    FaultKind.ANGLE_REVERSED,
    FaultKind.ANGLE_ZERO_UPRIGHT,
)
_STEP_COUNT_KINDS = (FaultKind.BRIEF_STALL_STEP_COUNT, FaultKind.PERMANENT_STALL_STEP_COUNT)
_BRIEF_STALL_KINDS = (FaultKind.BRIEF_STALL, FaultKind.BRIEF_STALL_STEP_COUNT)
_STALL_KINDS = (FaultKind.BRIEF_STALL, FaultKind.PERMANENT_STALL, *_STEP_COUNT_KINDS)
#: The controller's correct `fault` output for each kind. With 0, it has to balance instead.
EXPECTED_CODES = {
    FaultKind.NONE: 0,
    FaultKind.NAN_READING: 1,
    FaultKind.READING_JUMP: 2,
    FaultKind.POSITION_FROZEN: 3,
    FaultKind.ANGLE_FROZEN: 4,
    FaultKind.MOTOR_REVERSED: 5,
    FaultKind.POSITION_REVERSED: 6,
    FaultKind.ANGLE_REVERSED: 7,
    FaultKind.ANGLE_ZERO_UPRIGHT: 8,
    **dict.fromkeys([FaultKind.DRIVE_OFF, *_STALL_KINDS], 9),
    FaultKind.DIRECTION_STUCK: 10,
    **dict.fromkeys([FaultKind.SLIP_10_DEGREES, FaultKind.SLIP_30_DEGREES, FaultKind.LOST_COUNTS], 0),
}


def list_fault_kinds(rig):
    """Return the kinds that apply to `rig`, starting with NONE. Only an acceleration drive has a step count."""
    return [kind for kind in FaultKind if rig.drive == "acceleration" or kind not in _STEP_COUNT_KINDS]


class FaultyBench(Bench):
    """A `Bench` in which each row gets the fault in `kinds` at its true time in `onset_times`.

    Call `readings` once before each `step`. A second bench without faults gets the same errors, noise and commands.

    Attributes:
        link_indices: The link whose encoder has the row's fault, sampled.
        signs: The direction of the row's slip, jump, lost counts or stuck pin, sampled.
        visible_times: The first time at which a reading was NaN, or differed from the sound bench's by more than
            `VISIBLE_POSITION_ERROR` or `VISIBLE_ANGLE_ERROR`. Until then it is infinite.
    """

    def __init__(self, rig, states, kinds, onset_times, seed=0, imperfections=None, exact_errors=None):
        super().__init__(rig, states, seed, imperfections, exact_errors)
        self._sound_bench = Bench(rig, states, seed, imperfections, exact_errors)
        row_count, link_count = len(self.states), self.chain.n
        self.kinds = np.broadcast_to(kinds, row_count)
        self.onset_times = np.broadcast_to(onset_times, row_count)
        self._is_kind = is_kind = {kind: self.kinds == kind for kind in FaultKind}
        self._has_step_count = np.isin(self.kinds, _STEP_COUNT_KINDS)
        if rig.drive != "acceleration" and self._has_step_count.any():
            raise ValueError(f'a STEP_COUNT fault requires drive="acceleration", got drive="{rig.drive}"')
        rng = np.random.default_rng([seed, 2])
        self.link_indices = np.where(is_kind[FaultKind.ANGLE_ZERO_UPRIGHT], 0, rng.integers(link_count, size=row_count))
        self.signs = rng.choice([-1.0, 1.0], row_count)
        self.visible_times = np.full(row_count, np.inf)

        is_position = np.isin(self.kinds, [FaultKind.POSITION_FROZEN, FaultKind.POSITION_REVERSED])
        is_position |= is_kind[FaultKind.NAN_READING] & (rng.random(row_count) < 0.5)
        self._faulty_indices = np.arange(row_count), np.where(is_position, 0, 1 + self.link_indices)
        self._is_frozen = is_kind[FaultKind.POSITION_FROZEN] | is_kind[FaultKind.ANGLE_FROZEN]
        self._gains = np.where(is_kind[FaultKind.POSITION_REVERSED] | is_kind[FaultKind.ANGLE_REVERSED], -1, 1)
        offset_kinds = [FaultKind.ANGLE_ZERO_UPRIGHT, FaultKind.SLIP_10_DEGREES, FaultKind.SLIP_30_DEGREES]
        self._offsets = self.signs * np.select([is_kind[kind] for kind in offset_kinds], np.radians([180, 10, 30]))
        self._single_errors = np.where(is_kind[FaultKind.NAN_READING], np.nan, 0.0)
        self._single_errors += is_kind[FaultKind.READING_JUMP] * self.signs * JUMP_ANGLE
        # Without encoders, a count is too small to matter.
        self._count_angles = 2 * np.pi / np.array(rig.encoder_counts or [2**52] * link_count)[self.link_indices]
        self._was_active = np.zeros(row_count, bool)
        self._previous_values = self._onset_values = self._lost_angles = np.zeros(row_count)

        stall_seconds = np.where(np.isin(self.kinds, _BRIEF_STALL_KINDS), STALL_SECONDS, np.inf)
        self._stall_end_times = np.where(np.isin(self.kinds, _STALL_KINDS), self.onset_times + stall_seconds, -np.inf)
        self._dry_friction = np.repeat(self._dry_friction, row_count, axis=1)
        # An acceleration drive's step generator: its speed, and the travel that it counted and the motor did not make.
        self._generator_speeds = self.states[:, link_count + 1].copy()
        self._lost_travel = np.zeros(row_count)

    @property
    def position_errors(self):
        """The reading of x minus the motor's position, from the steps that a stall has lost."""
        return self._has_step_count * self._lost_travel

    def _get_active_mask(self):
        return self.times >= self.onset_times - 1e-9

    def _get_pending_mask(self):
        return np.isinf(self.visible_times) & ~self._is_kind[FaultKind.NONE]

    def _read_encoders(self):
        readings = super()._read_encoders()
        lost_travel = self.position_errors
        if resolution := self.position_step:
            lost_travel = np.round(lost_travel / resolution) * resolution
        readings[:, 0] += lost_travel
        readings[self._faulty_indices] = self._corrupt_values(readings[self._faulty_indices])
        if (is_pending := self._get_pending_mask()).any():
            bounds = [VISIBLE_POSITION_ERROR, *[VISIBLE_ANGLE_ERROR] * self.chain.n]
            is_visible = ~(np.abs(readings - self._sound_bench._read_encoders()) <= bounds).all(axis=1)
            self.visible_times = np.where(is_pending & is_visible, self.times, self.visible_times)
        return readings

    def _corrupt_values(self, values):
        """Return the output of each row's faulty encoder, from the `values` of a sound one."""
        is_active = self._get_active_mask()
        self._onset_values = np.where(self._was_active, self._onset_values, values)
        is_losing = self._was_active & self._is_kind[FaultKind.LOST_COUNTS]
        travel = np.maximum(self.signs * (values - self._previous_values), 0)
        self._lost_angles = self._lost_angles + is_losing * LOST_COUNT_FRACTION * travel
        lost_angles = self.signs * np.floor(self._lost_angles / self._count_angles) * self._count_angles
        corrupted = np.where(self._is_frozen, self._onset_values, self._gains * values + self._offsets - lost_angles)
        corrupted += np.where(self._was_active, 0, self._single_errors)
        self._was_active, self._previous_values = is_active, values
        return np.where(is_active, corrupted, values)

    def step(self, commands):
        if self._get_pending_mask().any():
            # Until the onset the two differ only by rounding, which an unstable motion would amplify.
            is_sound = ~self._get_active_mask()
            self._sound_bench.states[is_sound] = self.states[is_sound]
            self._sound_bench.step(commands)
        super().step(commands)

    def _run_substep(self, columns, command, dt):
        is_active = self._get_active_mask()
        is_off = is_active & self._is_kind[FaultKind.DRIVE_OFF]
        is_stuck = is_active & self._is_kind[FaultKind.DIRECTION_STUCK]
        is_stalled = is_active & (self.times < self._stall_end_times - 1e-9)
        command = np.where(is_active & self._is_kind[FaultKind.MOTOR_REVERSED], -command, command)
        if self.rig.drive != "acceleration":
            self._dry_friction[0] = np.where(is_stalled, np.inf, self.chain.dry_friction[0])
            command = np.where(is_stuck, self.signs * np.abs(command), command * ~is_off)
            return super()._run_substep(columns, command, dt)

        speeds, previous_generator_speeds = columns[self.chain.n + 1], self._generator_speeds
        self._generator_speeds = self._generator_speeds + dt * self.chain.limit_command(
            self._generator_speeds, command, dt
        )
        next_speeds = np.where(is_stuck, self.signs * np.abs(self._generator_speeds), self._generator_speeds)
        next_speeds = np.where(is_off, np.sign(speeds) * np.maximum(np.abs(speeds) - self.limit * dt, 0), next_speeds)
        next_speeds = np.where(is_stalled, 0, next_speeds)
        self._lost_travel += (previous_generator_speeds + self._generator_speeds - speeds - next_speeds) * dt / 2
        return super()._run_substep(columns, (next_speeds - speeds) / dt, dt)


class StepGenerator:
    """A controller whose `speed` output sets the speed of an acceleration drive, as in a stepper's firmware.

    Each command is the acceleration that reaches that speed in one nominal period. So the next command corrects the
    error that jitter has left. An instance serves one run of `bench`.
    """

    def __init__(self, controller, bench):
        self._controller, self._bench = controller, bench
        self._is_session = hasattr(controller, "get_inputs")
        self.inputs = (
            {item.name: item.shape[1] for item in controller.get_inputs()} if self._is_session else controller.inputs
        )
        self._speeds = self._commands = 0.0

    def __call__(self, readings, memory):
        if self._is_session:
            inputs = {"readings": np.float32(readings.T), "memory": np.float32(memory.T)}
            faults, memory = (output.T for output in self._controller.run(["fault", "next_memory"], inputs))
        else:
            _, faults, memory = self._controller(readings, memory)
        bench = self._bench
        max_speed = bench.rig.max_speed or np.inf
        self._speeds = np.clip(self._speeds + self._commands * bench.periods, -max_speed, max_speed)
        self._commands = np.clip((memory[SPEED_ROW] - self._speeds) * bench.rig.control_rate, -bench.limit, bench.limit)
        return self._commands[None], faults, memory


class FaultOutcomes(NamedTuple):
    """One value per episode. Times are true seconds, and infinite if the event did not occur.

    Attributes:
        codes: The controller's last `fault` output.
        detection_times: When that output first was not 0.
        final_speeds: The magnitude of the cart's speed at the end. The rail has no end stop that would stop it.
        is_balanced: Whether the chain was upright for the last `HOLD_SECONDS`.
        position_errors: The magnitude of the travel that a step count has counted and the cart has not made.
    """

    kinds: np.ndarray
    link_indices: np.ndarray
    onset_times: np.ndarray
    visible_times: np.ndarray
    detection_times: np.ndarray
    codes: np.ndarray
    has_left_rail: np.ndarray
    final_speeds: np.ndarray
    is_balanced: np.ndarray
    position_errors: np.ndarray

    @property
    def has_expected_code(self):
        """Whether the code is the expected one. A code from before the onset is a false alarm."""
        expected_codes = np.array([EXPECTED_CODES[kind] for kind in self.kinds])
        return (self.codes == expected_codes) & (self.detection_times >= self.onset_times - 1e-9)

    @property
    def is_detected_in_time(self):
        """Whether the expected code came at most `MAX_DETECTION_SECONDS` after the fault became visible."""
        is_in_time = self.detection_times <= self.visible_times + MAX_DETECTION_SECONDS
        return self.has_expected_code & (self.codes != 0) & is_in_time

    @property
    def is_missed_without_harm(self):
        """Whether no code came, for a fault that never became visible or left a balanced rig with a true x."""
        has_recovered = self.is_balanced & (self.position_errors < VISIBLE_POSITION_ERROR)
        is_harmless = ~self.has_left_rail & (np.isinf(self.visible_times) | has_recovered)
        return (self.codes == 0) & ~self.has_expected_code & is_harmless

    def select_kind(self, kind):
        return FaultOutcomes(*(values[self.kinds == kind] for values in self))


def measure_faults(
    controller,
    rig,
    kinds=None,
    repeats=100,
    seed=0,
    seconds=30,
    imperfections=None,
    max_onset=MAX_ONSET_SECONDS,
    uses_speed=False,
):
    """Run `repeats` swing-ups with each of `kinds` in one batch, and return their `FaultOutcomes`.

    `controller` is an ONNX session or a `ControlPipeline`. `kinds` defaults to all that apply, and `imperfections` to
    the standard amounts; `{}` is none. Wiring faults start at 0, and the others uniformly within `max_onset` seconds.
    With `uses_speed`, the drive is a `StepGenerator`.
    """
    rng = np.random.default_rng([seed, 78])
    kinds = np.repeat(list_fault_kinds(rig) if kinds is None else kinds, repeats)
    states = sample_trial_states(rig, len(kinds), 0, rng)
    onset_times = np.where(np.isin(kinds, WIRING_KINDS), 0, rng.uniform(0, max_onset, len(kinds)))
    imperfections = get_standard_amounts(rig) if imperfections is None else imperfections
    bench = FaultyBench(rig, states, kinds, onset_times, seed, imperfections)
    if uses_speed:
        controller = StepGenerator(controller, bench)
    detection_times = np.full(len(kinds), np.inf)
    reading_times = bench.times
    for progress in run_closed_loop(controller, bench, 1, seconds):
        detection_times = np.minimum(detection_times, np.where(progress.faults != 0, reading_times, np.inf))
        reading_times = bench.times
    return FaultOutcomes(
        kinds=kinds,
        link_indices=bench.link_indices,
        onset_times=onset_times,
        visible_times=bench.visible_times,
        detection_times=detection_times,
        codes=progress.faults,
        has_left_rail=progress.has_left_rail,
        final_speeds=np.abs(bench.states[:, bench.chain.n + 1]),
        is_balanced=progress.settling_times <= progress.time - HOLD_SECONDS,
        position_errors=np.abs(bench.position_errors),
    )


def summarize_outcomes(outcomes):
    """Return the counts of each kind in `outcomes` by its name in lower case, as JSON values."""
    summaries = {}
    for kind in map(FaultKind, dict.fromkeys(outcomes.kinds)):
        selected = outcomes.select_kind(kind)
        codes, code_counts = np.unique(selected.codes, return_counts=True)
        summaries[kind.name.lower()] = {
            "expected_code": EXPECTED_CODES[kind],
            "codes": {str(code): int(count) for code, count in zip(codes, code_counts, strict=True)},
            "correct": int(selected.has_expected_code.sum()),
            "in_time": int(selected.is_detected_in_time.sum()),
            "harmless_misses": int(selected.is_missed_without_harm.sum()),
            "on_rail": int((~selected.has_left_rail).sum()),
            "balanced": int(selected.is_balanced.sum()),
            "max_final_speed": round(float(selected.final_speeds.max()), 4),
        }
    return summaries
