"""The exchange that brings a board to a known state, before its drive is switched on."""

from sb3_pendulum.hardware.compatibility import require_compatible
from sb3_pendulum.hardware.connection import BOOT_TIMEOUT_SECONDS, Connection
from sb3_pendulum.hardware.core_sources import compute_base_resolution
from sb3_pendulum.hardware.protocol import BoardFault, BoardState, Request
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig


def synchronize_board(connection: Connection, rig: Rig) -> None:
    """Wait until the board has started, has sent its description, has its drive off, and has accepted a command.

    Raises:
        ConnectionError: If that does not happen.
        ValueError: If its firmware is for another rig.
    """
    is_ready = _wait_until_ready(connection, compute_base_resolution(rig))
    # A board that is refused must first have got a stop, or its own controller might start by itself.
    if connection.has_description:
        require_compatible(connection.description, rig)
    if not is_ready:
        raise ConnectionError(
            "the board sends samples but accepts no command: check its receive wire, and that the round trip is under "
            f"0.1 s and {create_base_joint(rig).resolution_key} is about that of its firmware"
        )


def _wait_until_ready(connection: Connection, position_resolution: float) -> bool:
    """Answer each sample with a stop. Return whether the board became ready before the timeout."""
    sample = connection.receive_sample(BOOT_TIMEOUT_SECONDS)
    deadline = connection.port.get_time() + BOOT_TIMEOUT_SECONDS
    answered_sequences = set()
    while connection.port.get_time() < deadline:
        is_off = sample.state == BoardState.OFF and sample.fault == BoardFault.NONE
        if is_off and sample.command_sequence in answered_sequences and connection.has_description:
            return True
        answered_sequences.add(sample.sequence)
        connection.answer_sample(Request.STOP, 0.0, position_resolution)
        # The first samples may be from before the restart that opening the port causes.
        sample = connection.receive_sample(BOOT_TIMEOUT_SECONDS)
    return False
