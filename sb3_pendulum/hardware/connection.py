"""The PC's end of the serial protocol: samples in order, and commands that answer them."""

import math
import time
from collections import deque
from contextlib import suppress
from typing import Protocol

import serial

from sb3_pendulum.hardware import protocol
from sb3_pendulum.hardware.protocol import BoardFault, Command, Description, Request, Sample

#: A board restarts when its port opens, and a bootloader then waits for about a second.
BOOT_TIMEOUT_SECONDS = 6.0
SILENCE_TIMEOUT_SECONDS = 0.5
_READ_TIMEOUT_SECONDS = 0.05
#: A sample that is up to this many behind the latest one is a repetition.
_MAX_REPEAT_AGE = 100


class Port(Protocol):
    """A stream of bytes to and from a board: a `SerialPort`, or a `SimulatedBoard`."""

    def read_bytes(self) -> bytes:
        """All that has arrived. It waits briefly for the first byte, and may return none."""

    def write_bytes(self, data: bytes) -> None: ...

    def get_time(self) -> float:
        """The PC's clock, in seconds."""

    def close(self) -> None: ...


class SerialPort:
    """A `Port` on the serial device `name`, such as "/dev/ttyACM0" or "COM3"."""

    get_time = staticmethod(time.perf_counter)

    def __init__(self, name: str, baud: int = protocol.DEFAULT_BAUD) -> None:
        try:
            self._serial = serial.Serial(
                name, baud, timeout=_READ_TIMEOUT_SECONDS, write_timeout=SILENCE_TIMEOUT_SECONDS, exclusive=True
            )
        except serial.SerialException as error:
            from serial.tools.list_ports import comports

            names = ", ".join(sorted(port.device for port in comports())) or "none"
            raise ConnectionError(
                f"cannot open the port {name}: {error}. Close any serial monitor. Serial ports on this PC: {names}"
            ) from None
        # This shortens an FTDI chip's batches from 16 ms to 1 ms. Only Linux has it, and some drivers reject it.
        with suppress(AttributeError, NotImplementedError, ValueError):
            self._serial.set_low_latency_mode(True)

    def read_bytes(self) -> bytes:
        data = self._serial.read(1)
        return data + self._serial.read(self._serial.in_waiting)

    def write_bytes(self, data: bytes) -> None:
        self._serial.write(data)

    def close(self) -> None:
        self._serial.close()


class Connection:
    """Frames over `port`. It sends only in answer to a sample, since each byte would prolong a bootloader's wait.

    Attributes:
        description: The board's latest one, once `has_description` is true.
        sample: The latest result of `receive_sample`.
        time: The board's clock at that sample, in seconds since the first one. It does not wrap.
    """

    description: Description
    sample: Sample

    def __init__(self, port: Port) -> None:
        self.port = port
        self._parser = protocol.FrameParser()
        self._pending_samples: deque[Sample] = deque()
        self._byte_count = 0
        self._has_sample = False
        self.has_description = False
        self.time = 0.0

    @property
    def has_pending_sample(self) -> bool:
        """Whether a later sample than `sample` has already arrived."""
        return bool(self._pending_samples)

    def receive_sample(self, timeout: float = SILENCE_TIMEOUT_SECONDS) -> Sample:
        """The next sample. Repeated ones are skipped.

        Raises:
            ConnectionError: If none arrives within `timeout` seconds, or the port fails.
        """
        deadline = self.port.get_time() + timeout
        while True:
            while self._pending_samples:
                if self._accept_sample(self._pending_samples.popleft()):
                    return self.sample
            if self.port.get_time() > deadline:
                raise ConnectionError(self._describe_silence(timeout))
            self._read_frames()

    def answer_sample(self, request: Request, command: float, position_resolution: float) -> None:
        """Send a command for `sample`, unless a later one has arrived: a burst could overflow the board's buffer."""
        if self.has_pending_sample:
            return
        if not math.isfinite(command):
            raise ValueError(f"command must be a finite number, got {command}")
        frame = Command(self.sample.sequence, self.sample.time, request, command, position_resolution)
        try:
            # The leading delimiter ends any damaged frame, which would otherwise take this one with it.
            self.port.write_bytes(b"\0" + protocol.encode_frame(frame))
        except OSError as error:
            raise _create_port_error(error) from None

    def _read_frames(self) -> None:
        try:
            data = self.port.read_bytes()
        except OSError as error:
            raise _create_port_error(error) from None
        self._byte_count += len(data)
        for frame in self._parser.parse_bytes(data):
            if isinstance(frame, Sample):
                self._pending_samples.append(frame)
            elif isinstance(frame, Description):
                self.description = frame
                self.has_description = True

    def _accept_sample(self, sample: Sample) -> bool:
        # After a reset the sequence and the clock start again.
        if self._has_sample and sample.fault != BoardFault.RESET:
            step = (sample.sequence - self.sample.sequence) % protocol.SEQUENCE_MODULUS
            if not 0 < step < protocol.SEQUENCE_MODULUS - _MAX_REPEAT_AGE:
                return False
            self.time += 1e-6 * ((sample.time - self.sample.time) % protocol.CLOCK_MODULUS)
        self.sample = sample
        self._has_sample = True
        return True

    def _describe_silence(self, timeout: float) -> str:
        if self._has_sample:
            return f"the board sent no sample for {timeout:g} s: check the cable, and whether the board was reset"
        if self._byte_count:
            return (
                f"the board sent {self._byte_count:,} bytes but no valid frame: --baud must be that in wiring.h, and "
                "the board must run the sketch from sb3-pendulum firmware"
            )
        return (
            f"the board sent nothing for {timeout:g} s: check --port, and flash the sketch from sb3-pendulum firmware"
        )


def _create_port_error(error: OSError) -> ConnectionError:
    return ConnectionError(f"the port failed ({error}): check the cable. The board stops the drive by itself")
