"""The arguments that select a board, for the commands that talk to one."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pendulum.cli.arguments import parse_baud
from sb3_pendulum.model.rig import Rig

if TYPE_CHECKING:
    from sb3_pendulum.hardware.connection import Port

_SIMULATED_PREFIX = "simulated_"


def add_port_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        required=True,
        help="the board's serial port, such as /dev/ttyACM0 or COM3. sim simulates the rig, and sim:FILE.toml another",
    )
    parser.add_argument("--baud", type=parse_baud, help="as in the sketch's wiring.h (default: 500000)")


def open_port(args: argparse.Namespace, rig: Rig) -> Port:
    """Open the port that `add_port_selection`'s arguments select, for a board whose firmware is for `rig`."""
    from sb3_pendulum.hardware.connection import SerialPort
    from sb3_pendulum.hardware.core_sources import compute_count_sizes
    from sb3_pendulum.hardware.protocol import DEFAULT_BAUD

    # Opening a port restarts the board, so an unsuitable rig is rejected first.
    compute_count_sizes(rig)
    kind, _, path = args.port.partition(":")
    if kind != "sim":
        return SerialPort(args.port, args.baud or DEFAULT_BAUD)
    from sb3_pendulum.hardware.simulated_board import SimulatedBoard

    board = SimulatedBoard(rig, Rig.of(Path(path)) if path else rig)
    print(f"SIMULATION: no hardware is connected. The board and {path or 'the rig'} are simulated, as fast as possible")
    return board


def get_log_prefix(args: argparse.Namespace) -> str:
    """The start of each log's name. It raises `ValueError` if `args.out` would mix simulated logs with real ones."""
    is_simulated = args.port.partition(":")[0] == "sim"
    other_prefix = "" if is_simulated else _SIMULATED_PREFIX
    if any(any(args.out.glob(f"{other_prefix}{stem}_*.csv")) for stem in ("excitation", "swing", "run")):
        raise ValueError(
            f"{args.out} has logs of a {'real' if is_simulated else 'simulated'} rig, and identify would fit both "
            "kinds together: choose another --out"
        )
    return _SIMULATED_PREFIX if is_simulated else ""


def print_stage(text: str) -> None:
    print(text, flush=True)
