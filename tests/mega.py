"""A sketch's image on an emulated Mega with the default pins, and a PC that answers its samples."""

import ctypes
import re
from pathlib import Path

from boards import run_command

from sb3_pendulum.hardware import protocol

CLOCK_HZ = 16_000_000
#: The emulator and its surroundings exchange their signals at this interval.
SLICE_SECONDS = 0.001
ENCODER_COUNT = 3
RAM_END = 0x21FF
#: The port and the bit of Arduino pins 4 and 5.
_END_SWITCH_PIN = (ord("G"), 5)
_BUTTON_PIN = (ord("E"), 3)
#: The addresses of registers, and the masks of pins 7, 8 and 13.
_PORTB, _DDRH, _PORTH, _TCCR1A, _ICR1, _OCR1A = 0x25, 0x101, 0x102, 0x80, 0x86, 0x88
_ENABLE_MASK, _DIRECTION_MASK, _LED_MASK = 1 << 4, 1 << 5, 1 << 7
_PWM_OUTPUT_MASK = 1 << 7
#: The instruction `rjmp .-2`.
_ENDLESS_LOOP = b"\xff\xcf"


class Signals(ctypes.Structure):
    """`signals` of `mega_harness.c`."""

    _fields_ = [
        ("cycle", ctypes.c_int64),
        ("step_count", ctypes.c_int64),
        ("min_pulse_cycles", ctypes.c_int64),
        ("min_setup_cycles", ctypes.c_int64),
        ("interrupt_cycles", ctypes.c_int64),
        ("pass_count", ctypes.c_int64),
        ("min_pass_cycles", ctypes.c_int64),
        ("min_stack_pointer", ctypes.c_int64),
        ("as5600_angle", ctypes.c_int64),
        ("output_length", ctypes.c_int64),
        ("output", ctypes.c_uint8 * 4096),
        ("data", ctypes.POINTER(ctypes.c_uint8)),
        ("flash", ctypes.POINTER(ctypes.c_uint8)),
    ]


def is_simavr_library_installed():
    return Path("/usr/include/simavr/sim_avr.h").exists()


def compile_harness(directory):
    """Return the harness as a library. It holds one board at a time."""
    source_path = Path(__file__).with_name("mega_harness.c")
    run_command(directory, "gcc", "-O2", "-Wall", "-shared", "-fPIC", source_path, "-lsimavr", "-o", "harness.so")
    return ctypes.CDLL(directory / "harness.so")


class Mega:
    """The board just after its bootloader, with closed end switches and the button released.

    Attributes:
        counts: Those of the encoders on pins 2 and 3, 18 and 19, and 20 and 21. They reach them in the next slice.
        request: The PC's `Request` in answer to each sample, or None for silence.
        command: The PC's command.
        samples: All that the PC has received.
        answer_time: When the PC last answered.
    """

    def __init__(self, harness, image_path, rig):
        self._harness = harness
        self._parser = protocol.FrameParser()
        self.rig = rig
        # A pass of the main loop that takes no sample calls micros() once, and one that does calls it twice.
        symbols = run_command(image_path.parent, "avr-nm", image_path.name)
        self._micros_address = int(re.search(r"(?m)^(\w+) [tT] micros$", symbols)[1], 16)
        if harness.open_board(bytes(image_path), self._micros_address):
            raise RuntimeError(f"simavr cannot load {image_path}")
        self.signals = Signals.in_dll(harness, "signals")
        self.counts = [0] * ENCODER_COUNT
        self.request = None
        self.command = 0.0
        self.samples = []
        self.description = None
        self.answer_time = 0.0
        self.set_switch(is_open=False)
        self.set_button(is_pressed=False)

    @property
    def time(self):
        return self.signals.cycle / CLOCK_HZ

    @property
    def damaged_count(self):
        return self._parser.damaged_count

    @property
    def is_drive_enabled(self):
        """Whether the enable pin is an output, at the default level of the rig's drive."""
        is_high = bool(self.signals.data[_PORTH] & _ENABLE_MASK)
        return bool(self.signals.data[_DDRH] & _ENABLE_MASK) and is_high == (self.rig.drive != "acceleration")

    @property
    def is_led_on(self):
        return bool(self.signals.data[_PORTB] & _LED_MASK)

    @property
    def duty_cycle(self):
        """With the sign of the direction pin. It comes from the timer's registers: simavr lacks this PWM mode."""
        data = self.signals.data
        if not data[_TCCR1A] & _PWM_OUTPUT_MASK:
            return 0.0
        compare_value, top = (data[address] | data[address + 1] << 8 for address in (_OCR1A, _ICR1))
        return compare_value / top * (1 if data[_PORTH] & _DIRECTION_MASK else -1)

    def set_switch(self, is_open):
        self._harness.set_input(*_END_SWITCH_PIN, int(is_open))

    def set_button(self, is_pressed):
        self._harness.set_input(*_BUTTON_PIN, int(not is_pressed))

    def toggle_hang(self):
        """Replace the first instruction of micros() by an endless loop, or restore it."""
        address = self._micros_address
        instruction = bytes(self.signals.flash[address : address + 2])
        if instruction != _ENDLESS_LOOP:
            self._original_instruction = instruction
        for offset, byte in enumerate(self._original_instruction if instruction == _ENDLESS_LOOP else _ENDLESS_LOOP):
            self.signals.flash[address + offset] = byte

    def run_slice(self):
        targets = (ctypes.c_int64 * ENCODER_COUNT)(*map(round, self.counts))
        if self._harness.run_cycles(ctypes.c_int64(round(SLICE_SECONDS * CLOCK_HZ)), targets):
            raise RuntimeError(f"the emulated processor crashed at {self.time} s")
        frames = self._parser.parse_bytes(ctypes.string_at(self.signals.output, self.signals.output_length))
        self.signals.output_length = 0
        for frame in frames:
            if isinstance(frame, protocol.Description):
                self.description = frame
            else:
                self.samples.append(frame)
                self._answer_sample(frame)

    def run_for(self, seconds):
        for _ in range(round(seconds / SLICE_SECONDS)):
            self.run_slice()

    def run_until(self, condition, timeout):
        """Run until `condition()` holds, and return the seconds that it took."""
        start_time = self.time
        while not condition():
            if self.time - start_time > timeout:
                raise TimeoutError(f"no result within {timeout} s, and the latest sample is {self.samples[-1:]}")
            self.run_slice()
        return self.time - start_time

    def start_drive(self, timeout=30):
        """Clear the board's fault, and home. Return the seconds that homing took."""
        self.command = 0.0
        self.request = protocol.Request.STOP
        self.run_until(lambda: self.samples and not (self.samples[-1].state or self.samples[-1].fault), timeout)
        self.request = protocol.Request.RUN
        return self.run_until(lambda: self.samples[-1].state == protocol.BoardState.RUNNING, timeout)

    def _answer_sample(self, sample):
        if self.request is None:
            return
        command = protocol.Command(
            sample.sequence, sample.time, self.request, self.command, self.rig.position_resolution
        )
        data = protocol.encode_frame(command)
        self._harness.send_bytes(data, len(data))
        self.answer_time = self.time
