"""From a tape-measure rig file to balance, with `check`, `record`, `identify`, `train` and `run`, on hidden rigs.

Each rig has all imperfections and one mistake. The commands talk over a pseudo-terminal to the firmware's core, which
drives the tests' independent derivation. The board restarts for each command, and has a Mega's bootloader and bridge.
"""

import io
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tomlkit
from common import group_rows, parse_options, print_table, run_missing_cases
from independent import lagrange, sample_rig
from whole_loop import sample_mistake, tape_measure

# isort: split
from bench_board import OVERTRAVEL, BenchBoard, serve_on_pseudo_terminal

from sb3_pendulum.cli import main
from sb3_pendulum.hardware.connection import SerialPort

BOOT_SECONDS = 1.0
BRIDGE_SECONDS = 0.0041
RUN_SECONDS = 20
HOLD_SECONDS = 5
TARGET_SECONDS = 300


class HiddenRig:
    """Random rig `index`, its imperfections, its mistake, and the rig file that its owner has written."""

    def __init__(self, index, batch_seconds):
        self.rng = rng = np.random.default_rng(index)
        self.batch_seconds = batch_seconds
        rig = sample_rig(index)
        measured = tape_measure(rig, rng)
        self.errors = lagrange.sample_errors(lagrange.get_standard_amounts(rig), 1, rig.links, rng)
        self.mistake_name, mistake = sample_mistake(rig.links, rng)
        self.rig = rig = rig.updated(**mistake)
        # The board sends counts, so a wrong scale is a wrong resolution in the file.
        self.measured = measured.updated(
            position_resolution=rig.position_resolution / abs(rig.position_scale),
            encoder_counts=np.rint(np.abs(rig.angle_scale) * rig.encoder_counts),
        )

    def create_board(self):
        """The board after a restart, with the cart somewhere on the rail and the chain swinging a little."""
        return BenchBoard(
            self.measured,
            self.rig,
            self.errors,
            start_position=self.rng.uniform(-0.3, 0.3) * self.rig.rail_length,
            start_angle=np.radians(self.rng.uniform(-3, 3)),
            is_absolute=self.mistake_name == "angle zero",
            batch_seconds=self.batch_seconds,
            boot_seconds=BOOT_SECONDS,
            seed=int(self.rng.integers(2**31)),
        )


def run_on_board(board, arguments):
    """Return the command's exit status and output, and its seconds: those of the rig plus the PC's own CPU time."""
    output = io.StringIO()
    start_time = time.thread_time()
    with (
        serve_on_pseudo_terminal(board) as (port, _),
        patch.object(SerialPort, "get_time", staticmethod(board.get_time)),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        status = main([*arguments, "--port", port])
    return status, output.getvalue(), board.time + time.thread_time() - start_time


def run_on_pc(arguments):
    """Return the same for a command in a process of its own, whose seconds are its CPU time."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "sb3_pendulum", *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return process.returncode, process.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


def walk_path(hidden):
    """Run each command until one fails, and return the row of results."""
    rig = hidden.rig
    keys = {key: value for key, value in vars(hidden.measured).items() if value not in (None, {})}
    Path("measured.toml").write_text(tomlkit.dumps(keys))
    commands = [
        "check --rig measured.toml --out checked.toml",
        "record --rig checked.toml --out logs",
        "identify logs/excitation_1.csv logs/swing_1.csv --rig checked.toml --out fitted.toml",
        "train --rig fitted.toml --out desk",
        f"run desk/links_{rig.links}/seed_0 --seconds {RUN_SECONDS}",
    ]
    row = {"links": rig.links, "drive": rig.drive, "mistake": hidden.mistake_name, "seconds": {}, "overtravel_mm": 0}
    for arguments in map(str.split, commands):
        name = arguments[0]
        if name in ("identify", "train"):
            status, output, seconds = run_on_pc(arguments)
        else:
            board = hidden.create_board()
            status, output, seconds = run_on_board(board, arguments)
            row["overtravel_mm"] = max(row["overtravel_mm"], round(1000 * board.max_overtravel, 1))
        row["seconds"][name] = round(seconds, 1)
        if name == "check":
            row["findings"] = [line for line in output.splitlines() if line.startswith("Found")]
        if name == "train":
            row["is_planned"] = "learned from reward" not in output
        if status:
            return row | {"balanced": False, "error": f"{name}: {' '.join(output.splitlines()[-3:])}"}
    return row | {"balanced": bool(board.final_hold_seconds >= HOLD_SECONDS)}


def measure_case(index, batch_seconds):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        return walk_path(HiddenRig(index, batch_seconds))


def format_row(links, batch_seconds, runs):
    totals = [sum(run["seconds"].values()) for run in runs]
    return [
        links,
        f"{1000 * batch_seconds:g}",
        f"{sum(run['balanced'] for run in runs)} of {len(runs)}",
        sum(run["overtravel_mm"] >= 1000 * OVERTRAVEL for run in runs),
        max(run["overtravel_mm"] for run in runs),
        f"{np.median(totals):.0f} ({min(totals):.0f}–{max(totals):.0f})",
        f"{sum(total < TARGET_SECONDS for total in totals)} of {len(runs)}",
        sum(run.get("is_planned", False) for run in runs),
    ]


if __name__ == "__main__":
    # Random rig i has 1 + i % 3 links.
    args = parse_options(__doc__, rigs=[index for index in range(30) if index % 3 < 2], batch=BRIDGE_SECONDS)
    cases = [{"index": index, "batch_seconds": args.batch} for index in args.rigs]
    results = run_missing_cases(measure_case, cases, args.results / "serial_path.jsonl", args.jobs)
    header = ["links", "bridge (ms)", "balanced", "end stops", "furthest past a switch (mm)", "seconds: median (range)"]
    groups = sorted(group_rows(results, "links", "batch_seconds").items())
    print_table([*header, "under 5 min", "planned"], [format_row(*key, runs) for key, runs in groups])
