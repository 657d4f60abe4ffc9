"""A board for tests: the firmware's real core, compiled for this PC, on the tests' own derivation of the physics."""

import os
import select
import threading
import tty
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from lagrange import Bench

from sb3_pendulum import Rig, load_pretrained
from sb3_pendulum.evaluation.control_policies import create_policy_pipeline, extract_policy, replace_policy_rig
from sb3_pendulum.hardware.core_sources import compute_base_resolution, create_core_sources
from sb3_pendulum.hardware.native_core import NativeCore
from sb3_pendulum.hardware.protocol import BoardState, FrameParser, InputFlag

EXAMPLE_RIGS = Path(__file__).parent.parent / "examples" / "rigs"
#: The end stops are this far beyond the end switches.
OVERTRAVEL = 0.02  # m
SERIAL_BUFFER_BYTES = 64
MAX_ANSWER_TIMEOUT = 1.0  # s
#: The rig of the shipped policies, with encoders.
DEFAULT_RIG = Rig(encoder_counts=4096, position_resolution=1e-4)
#: A short rail makes homing quick.
SMALL_RIG_KEYS = {"link_length": 0.25, "rail_length": 0.5, "encoder_counts": 4096, "position_resolution": 4e-5}
RIGS = {
    "force": Rig(**SMALL_RIG_KEYS, link_mass=0.05, cart_friction=1, max_speed=1),
    "voltage": Rig(**SMALL_RIG_KEYS, drive="voltage", max_voltage=12, max_speed=1.5),
    "acceleration": Rig(**SMALL_RIG_KEYS, drive="acceleration", max_acceleration=10, max_speed=1),
}


def create_default_rig_pipeline():
    return create_policy_pipeline(replace_policy_rig(extract_policy(load_pretrained(1)), DEFAULT_RIG))


class BenchBoard:
    """The core on `rig`, in simulated time. It is a `Port`, and each read advances it by one control period.

    The switches are at the ends of `rig`'s rail. The imperfection "period" is an error of the board's clock.

    Args:
        firmware_rig: The rig for which the firmware is built.
        rig: The true rig. Its scales give the encoders' signs, and its resolutions their counts.
        errors: The `exact_errors` of `Bench`.
        start_position: Of the cart, which is held there until the drive is first enabled.
        start_angle: Of the straight chain, from hanging.
        clock: The board's clock at the start, in seconds.
        batch_seconds: The interval at which a USB bridge sends what the board has written.
        boot_seconds: How long the bootloader waits after a reset. Each byte that it gets starts the wait again.
        sources: The firmware's, if they are not those of `firmware_rig` alone.

    Attributes:
        to_board: A function from the bytes that the PC writes to those that arrive. `to_host` is the reverse.
        delay_periods: For how many periods the PC's bytes are under way.
        flags: Further input flags of the core.
        sample: The latest one that the core has sent.
        final_hold_seconds: For how long the chain had been upright when the board last was in `BoardState.RUNNING`.
        max_overtravel: The furthest that the cart has been beyond a switch.
    """

    def __init__(
        self,
        firmware_rig,
        rig=None,
        errors=None,
        start_position=0.05,
        start_angle=0.0,
        has_switches=True,
        is_absolute=False,
        clock=0.0,
        batch_seconds=0.0,
        boot_seconds=0.0,
        sources=None,
        seed=0,
    ):
        self.rig = rig = (rig or firmware_rig).updated(control_rate=firmware_rig.control_rate)
        self.is_stepper = rig.drive == "acceleration"
        # A stepper follows the board's speed, and has no limits of its own.
        bench_rig = (
            rig.updated(max_acceleration=500 if rig.base == "cart" else 5000, max_speed=None)
            if self.is_stepper
            else rig
        )
        state = [start_position, *[np.pi + start_angle] * rig.links, *[0] * (1 + rig.links)]
        self.bench = Bench(bench_rig, [state], seed, exact_errors=errors)
        scales = np.abs([rig.position_scale, *rig.angle_scale])
        self.count_sizes = np.r_[self.bench.position_step, 2 * np.pi / np.array(rig.encoder_counts)] / scales
        self.firmware_resolution = compute_base_resolution(firmware_rig)
        self.sources = sources or create_core_sources(firmware_rig)
        self.has_switches, self.is_absolute = has_switches, is_absolute
        self.batch_seconds, self.boot_seconds = batch_seconds, boot_seconds
        self.to_board = self.to_host = lambda data: data
        self.delay_periods = 0
        self.flags = 0
        self.steps_per_count = 1.0
        self.max_overtravel = -np.inf
        self.is_held = True
        self.step_speed = 0.0
        self.time = self.bridge_wait = 0.0
        self.periods = self.bench.sample_periods()
        self.clock_rate = 1 / (1 + self.bench.errors["period"][0])
        self.output = self.sample = None
        self.final_hold_seconds = 0.0
        self.parser = FrameParser()
        self.reset_board(clock)

    @property
    def position(self):
        return self.bench.states[0, 0] + self.bench.cart_offsets[0]

    @property
    def speed(self):
        return self.bench.states[0, 1 + self.rig.links]

    @property
    def is_upright(self):
        return (np.cos(self.bench.states[0, 1 : 1 + self.rig.links]) > np.cos(np.radians(10))).all()

    def reset_board(self, clock=0.0):
        """Restart the firmware, whose incremental counters lose their zeros."""
        self.core = None
        self.clock = clock
        self.boot_time = self.time + self.boot_seconds
        self.outgoing = b""
        self.incoming = deque()

    def read_counts(self):
        return np.rint(self.bench.readings()[0] / self.count_sizes).astype(int)

    def step_rig(self):
        """Advance the physics and the clocks by one period, under the core's mean output."""
        seconds = self.periods[0]
        self.time += seconds
        self.clock += seconds * self.clock_rate
        command = 0.0
        if self.core:
            previous_action = self.output.action
            self.output = self.core.update_output(self.clock)
            self.is_held &= not self.output.is_enabled
            action = self.output.action + (previous_action - self.output.action) * self.bridge_wait / seconds
            command = action * self.rig.max_command
        if self.is_stepper:
            steps_per_second = self.steps_per_count * self.output.counts_per_second if self.core else 0.0
            speed = steps_per_second * self.clock_rate * self.bench.position_step
            command = np.clip((speed - self.step_speed) / seconds, -self.bench.limit, self.bench.limit)
            self.step_speed += command * seconds
        position = self.bench.states[0, 0]
        self.bench.step(np.array([command]), self.periods)
        if self.is_held:
            self.bench.states[0, [0, 1 + self.rig.links]] = position, 0
        self.periods = self.bench.sample_periods()

    def read_bytes(self):
        self.step_rig()
        overtravel = (abs(self.position) - self.bench.chain.end_stop) * self.bench.chain.hinge_radius
        self.max_overtravel = max(self.max_overtravel, overtravel)
        if self.core is None:
            if self.time < self.boot_time:
                return b""
            self.core = NativeCore(self.sources, self.clock, self.has_switches, 0xFFFF * self.is_absolute)
            self.count_zeros = self.read_counts() * np.r_[1, [not self.is_absolute] * self.rig.links]
        flags = self.flags | (InputFlag.SWITCH_OPEN if self.has_switches and overtravel > 0 else 0)
        self.core.process_sample(self.clock, (self.read_counts() - self.count_zeros).tolist(), flags)
        while self.incoming and self.incoming[0][0] <= self.time:
            self.core.receive_bytes(self.clock, self.incoming.popleft()[1])
        self.output = self.core.update_output(self.clock)
        sent = self.core.take_bytes()
        self.sample = self.parser.parse_bytes(sent)[0]
        if self.sample.state == BoardState.RUNNING:
            self.final_hold_seconds = self.is_upright * (self.final_hold_seconds + self.rig.period)
        self.outgoing += sent
        self.bridge_wait = -self.time % self.batch_seconds if self.batch_seconds else 0.0
        if self.bridge_wait >= self.periods[0]:
            self.bridge_wait = 0.0
            return b""
        data, self.outgoing = self.outgoing, b""
        return self.to_host(data)

    def write_bytes(self, data):
        data = self.to_board(data)[:SERIAL_BUFFER_BYTES]
        if self.core is None:
            self.boot_time = self.time + self.boot_seconds if data else self.boot_time
        elif self.delay_periods:
            self.incoming.append((self.time + (self.delay_periods - 0.5) * self.rig.period, data))
        else:
            self.core.receive_bytes(self.clock + self.bridge_wait * self.clock_rate, data)

    def run_alone(self, seconds):
        """Advance without a PC, and return the bytes that the board has sent."""
        return b"".join(self.read_bytes() for _ in range(round(seconds * self.rig.control_rate)))

    def get_time(self):
        return self.time + self.bridge_wait

    def close(self):
        pass


@contextmanager
def serve_on_pseudo_terminal(board, answer_timeout=0.05):
    """Yield the name of a pseudo-terminal that leads to `board`, and a function that pulls the cable.

    The board's time stands still while it waits for the answer to its bytes, so a busy machine changes no result. The
    wait grows with each answer that is missing, since the PC may only be slow.
    """
    master, slave = os.openpty()
    tty.setraw(slave)
    is_unplugged = threading.Event()

    def serve_board():
        timeout = answer_timeout
        with os.fdopen(master, "r+b", buffering=0) as cable:
            while not is_unplugged.is_set():
                if data := board.read_bytes():
                    cable.write(data)
                    has_answer = select.select([cable], [], [], timeout)[0]
                    timeout = answer_timeout if has_answer else min(4 * timeout, MAX_ANSWER_TIMEOUT)
                    if has_answer:
                        board.write_bytes(cable.read(4096))

    thread = threading.Thread(target=serve_board)
    thread.start()
    try:
        yield os.ttyname(slave), is_unplugged.set
    finally:
        is_unplugged.set()
        thread.join()
        with suppress(OSError):
            os.close(slave)
