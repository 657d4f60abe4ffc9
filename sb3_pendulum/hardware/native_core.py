"""The firmware's portable core, compiled for this PC."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache

from sb3_pendulum.hardware.native_library import compile_library
from sb3_pendulum.hardware.protocol import CLOCK_MODULUS

_HOST_SOURCE = """#include "firmware.h"
int get_state_size(void) { return sizeof(firmware_state); }
void receive_bytes(firmware_state *firmware, uint32_t now, const uint8_t *bytes, int count) {
    for (int i = 0; i < count; i++) firmware_receive_byte(firmware, now, bytes[i]);
}
"""
_MAX_TAKEN_BYTES = 255


class DriveOutput(ctypes.Structure):
    """The `drive_output` of `firmware.h`."""

    _fields_ = (("action", ctypes.c_float), ("counts_per_second", ctypes.c_float), ("is_enabled", ctypes.c_bool))


@lru_cache(maxsize=8)
def _compile_core(sources: frozenset[tuple[str, str]]) -> ctypes.CDLL:
    library = compile_library({**dict(sources), "host.c": _HOST_SOURCE})
    library.firmware_take_bytes.restype = ctypes.c_uint8
    library.firmware_is_sample_due.restype = ctypes.c_bool
    return library


def _convert_time(seconds: float) -> ctypes.c_uint32:
    return ctypes.c_uint32(round(1e6 * seconds) % CLOCK_MODULUS)


class NativeCore:
    """One board that has just started. Each method is the function of `firmware.h`, with `time` in seconds.

    Args:
        sources: From `create_core_sources`, with the controller's files if it has one.
    """

    def __init__(
        self, sources: Mapping[str, str], time: float = 0.0, has_switches: bool = True, absolute_mask: int = 0
    ) -> None:
        self._library = _compile_core(frozenset(sources.items()))
        self._state = ctypes.create_string_buffer(self._library.get_state_size())
        self._buffer = ctypes.create_string_buffer(_MAX_TAKEN_BYTES)
        self._library.firmware_init(self._state, _convert_time(time), has_switches, absolute_mask)

    def receive_bytes(self, time: float, data: bytes) -> None:
        self._library.receive_bytes(self._state, _convert_time(time), data, len(data))

    def is_sample_due(self, time: float) -> bool:
        return self._library.firmware_is_sample_due(self._state, _convert_time(time))

    def process_sample(self, time: float, counts: Sequence[int], flags: int = 0) -> None:
        count_array = (ctypes.c_int32 * len(counts))(*counts)
        self._library.firmware_process_sample(self._state, _convert_time(time), count_array, int(flags))

    def update_output(self, time: float) -> DriveOutput:
        output = DriveOutput()
        self._library.firmware_update_output(self._state, _convert_time(time), ctypes.byref(output))
        return output

    def take_bytes(self, capacity: int = _MAX_TAKEN_BYTES) -> bytes:
        count = self._library.firmware_take_bytes(self._state, self._buffer, capacity)
        return self._buffer[:count]  # type: ignore[return-value]
