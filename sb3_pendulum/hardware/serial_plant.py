"""A real rig, behind its board's serial port, as a `Plant`."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from sb3_pendulum.hardware.compatibility import RATE_TOLERANCE
from sb3_pendulum.hardware.connection import BOOT_TIMEOUT_SECONDS, Connection, Port
from sb3_pendulum.hardware.core_sources import compute_base_resolution, compute_count_sizes
from sb3_pendulum.hardware.handshake import synchronize_board
from sb3_pendulum.hardware.protocol import BOARD_FAULT_DESCRIPTIONS, BoardFault, BoardState, Request, Sample
from sb3_pendulum.hardware.timing import Timing, measure_timing
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.calibration import Calibration
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import to_world_coordinates
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import State

#: The chain hangs still enough to find its zeros if no angle varies by more than this during one slow oscillation.
_MAX_REST_RANGE = np.radians(8)
_REST_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 3
#: The range between the end switches may be this fraction of the rig's. The controller uses at most 0.95.
_MIN_TRAVEL_FRACTION = 0.97


class BoardFaultError(RuntimeError):
    """The board has stopped the drive."""

    def __init__(self, fault: BoardFault) -> None:
        cause = BOARD_FAULT_DESCRIPTIONS.get(fault, "its button was pressed")
        super().__init__(f"the board stopped the drive: {cause}")
        self.fault = fault


class Step(NamedTuple):
    """The readings of one period in counts, with their time in seconds, and the raw command for them."""

    time: float
    counts: np.ndarray
    command: float


class SerialPlant:
    """A `Plant` of one rig. Use `open_plant`, then `wait_until_rest` and `home_base`, and then `run_closed_loop`.

    The board stops the drive unless the calls follow each other within 35 ms, from `home_base` to `stop_drive`.

    Attributes:
        connection: To the board, after `synchronize_board`.
        measured_period: The seconds between the last two samples.
        last_step: That of the latest `apply_action`.
    """

    last_step: Step

    def __init__(self, connection: Connection, rig: Rig) -> None:
        self.connection = connection
        self.period = self.measured_period = rig.period
        self._rest_counts = np.zeros(rig.links)
        self._previous_sample: Sample | None = None
        self._clock_factor = 1.0
        self.set_rig(rig)

    def set_rig(self, rig: Rig) -> None:
        """Convert the counts with the resolutions and zeros of `rig` from now on."""
        self.rig = rig
        self._calibration = Calibration(rig)
        self._count_sizes = compute_count_sizes(rig)
        self._resolution = compute_base_resolution(rig)
        # The board's x is 0 in the middle, and an incremental encoder's angle is `_rest_counts` when the chain hangs.
        offsets = np.r_[rig.position_zero, rig.angle_zero] / self._count_sizes - np.r_[0, self._rest_counts]
        self._count_offsets = np.rint(offsets * np.r_[True, ~self.is_absolute]).astype(np.int64)

    @property
    def is_absolute(self) -> np.ndarray:
        """For each link, whether its encoder keeps its zero when the board restarts."""
        return self.connection.description.absolute_mask >> np.arange(self.rig.links) & 1 == 1

    @property
    def rest_angles(self) -> np.ndarray:
        """The raw angles of the hanging chain, from `wait_until_rest`."""
        return (self._rest_counts + self._count_offsets[1:]) * self._count_sizes[1:]

    @property
    def measured_range(self) -> float | None:
        """The base's travel between its end switches, once it has homed. It is None without switches."""
        return self.connection.description.travel_counts * self._resolution or None

    @property
    def state(self) -> State:
        """From the latest readings and their difference from the previous ones."""
        samples = self.connection.sample, self._previous_sample or self.connection.sample
        raw_readings = np.column_stack([self._convert_counts(sample) for sample in samples])
        positions = to_world_coordinates(self._calibration.apply_scales(raw_readings))
        return State(positions[:, :1], (positions[:, :1] - positions[:, 1:]) / self.measured_period)

    def wait_until_rest(self) -> Timing:
        """Wait, with the drive off, until the chain hangs nearly still, and take that as the incremental zeros.

        It also measures the error of the board's clock, which is corrected from then on.

        Returns:
            The timing during the last oscillation.
        """
        window_seconds = 2 * np.pi / PendulumDynamics(self.rig).fundamental_frequency
        sizes = self._count_sizes[1:] * np.abs(self.rig.angle_scale)
        synchronize_board(self.connection, self.rig)
        deadline = self.connection.time + _REST_TIMEOUT_SECONDS
        while self.connection.time < deadline:
            samples, arrival_times = [], []
            for _ in range(round(1.2 * window_seconds / self.period)):
                self._exchange_frames(Request.STOP)
                samples.append(self.connection.sample)
                arrival_times.append(self.connection.port.get_time())
            counts = np.array([sample.counts[1:] for sample in samples])
            if (np.ptp(counts, axis=0) * sizes).max() < _MAX_REST_RANGE:
                self._rest_counts = (counts.min(axis=0) + counts.max(axis=0)) / 2
                self.set_rig(self.rig)
                timing = measure_timing(samples, arrival_times)
                if abs(timing.clock_factor - 1) < RATE_TOLERANCE:
                    self._clock_factor = timing.clock_factor
                return timing
        raise TimeoutError(f"the chain did not hang still within {_REST_TIMEOUT_SECONDS} s: steady it by hand")

    def home_base(self) -> None:
        """Switch the drive on, and return when the board has homed and takes commands.

        Raises:
            BoardFaultError: If homing fails.
            ConnectionError: If it does not start.
        """
        synchronize_board(self.connection, self.rig)
        has_started = False
        deadline = self.connection.time + BOOT_TIMEOUT_SECONDS
        while self.connection.sample.state != BoardState.RUNNING:
            self._exchange_frames(Request.RUN)
            state = self.connection.sample.state
            if state == BoardState.HOMING:
                has_started = True
            elif state != BoardState.RUNNING and has_started:
                raise BoardFaultError(BoardFault.NONE)
            elif state != BoardState.RUNNING and self.connection.time > deadline:
                raise ConnectionError(
                    f"the board did not start homing within {BOOT_TIMEOUT_SECONDS:g} s, so no command reaches it in "
                    "time: check its receive wire, and close busy programs"
                )
        # Without switches, homing can end before the next description.
        while not self.connection.description.polarity:
            self._exchange_frames(Request.RUN)

    def require_range(self) -> None:
        """Raise `ValueError` if homing has found less travel than the rig has."""
        base = create_base_joint(self.rig)
        if self.measured_range and self.measured_range < _MIN_TRAVEL_FRACTION * 2 * base.position_limit:
            raise ValueError(
                f"the end switches are {self.measured_range:.3g} {base.position_unit} apart, but {base.range_key} is "
                f"{2 * base.position_limit:g}: run sb3-pendulum check, and use the rig file that it writes"
            )

    def read_sensors(self) -> np.ndarray:
        """The raw readings `[x, q1…qn]`, as one column."""
        return self._convert_counts(self.connection.sample)[:, None]

    def apply_action(self, actions: np.ndarray) -> None:
        """Send the raw command, and wait for the next sample.

        Raises:
            BoardFaultError: If the board has stopped the drive.
            ConnectionError: If no sample arrives.
        """
        connection = self.connection
        command = actions.item() * self.rig.max_command
        self.last_step = Step(
            self._clock_factor * connection.time, self._count_offsets + connection.sample.counts, command
        )
        if self.rig.drive == "acceleration":
            # The board integrates it twice, by its own clock.
            command *= self._clock_factor**2
        self._exchange_frames(Request.RUN, command)
        if connection.sample.state != BoardState.RUNNING:
            raise BoardFaultError(BoardFault.NONE)

    def stop_drive(self) -> None:
        """Return when the board has braked the base and switched the drive off."""
        connection = self.connection
        deadline = connection.port.get_time() + _STOP_TIMEOUT_SECONDS
        while connection.port.get_time() < deadline:
            connection.answer_sample(Request.STOP, 0.0, self._resolution)
            if connection.receive_sample().state == BoardState.OFF and not connection.has_pending_sample:
                return

    def _convert_counts(self, sample: Sample) -> np.ndarray:
        return (self._count_offsets + sample.counts) * self._count_sizes

    def _exchange_frames(self, request: Request, command: float = 0.0) -> None:
        connection = self.connection
        connection.answer_sample(request, command, self._resolution)
        self._previous_sample = connection.sample
        previous_time = connection.time
        sample = connection.receive_sample()
        if sample.fault != BoardFault.NONE:
            raise BoardFaultError(BoardFault(sample.fault))
        self.measured_period = self._clock_factor * (connection.time - previous_time)


@contextmanager
def open_plant(port: Port, rig: Rig) -> Iterator[SerialPlant]:
    """Yield the plant behind `port`. However the block ends, the drive is then stopped and `port` closed."""
    with ExitStack() as stack:
        stack.callback(port.close)
        # A full collection takes longer than the board waits for a command.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        connection = Connection(port)
        synchronize_board(connection, rig)
        plant = SerialPlant(connection, rig)
        try:
            yield plant
        finally:
            # Without a connection, the board stops the drive by itself.
            with suppress(ConnectionError):
                plant.stop_drive()
