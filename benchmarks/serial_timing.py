"""The timing of `run`: late commands in real time, and the board's stop when the PC goes silent.

For the first, `sb3-pendulum run` is a process of its own, and this one is a board that keeps real time behind a
pseudo-terminal. `--run` is a run directory of `graichen_double`, which is trained if it is not given. Use an idle PC.
"""

import gc
import os
import re
import select
import subprocess
import sys
import tempfile
import time
import tty
from contextlib import suppress
from pathlib import Path

import numpy as np
from common import EXAMPLE_RIGS, parse_options, print_table
from independent import sample_rig

# isort: split
from bench_board import BenchBoard

from sb3_pendulum import Rig
from sb3_pendulum.hardware.protocol import BoardState
from sb3_pendulum.hardware.serial_plant import open_plant

RIG_PATH = EXAMPLE_RIGS / "graichen_double.toml"
COMMAND = [sys.executable, "-m", "sb3_pendulum"]
SILENCE_COUNT = 100
SILENCE_RIG_COUNT = 10


def serve_in_real_time(board, cable, process):
    """Sample once per period until `process` ends. Return each round trip while running, and the board's overruns."""
    round_trips = []
    overrun_count = 0
    period = board.rig.period
    deadline = time.perf_counter()
    while process.poll() is None:
        # Until the PC opens the port, nothing empties its buffer.
        with suppress(BlockingIOError):
            os.write(cable, board.read_bytes())
        sent_time = time.perf_counter()
        deadline += period
        if deadline < sent_time:
            overrun_count += board.sample.state == BoardState.RUNNING
            deadline = sent_time + period
        while (remaining := deadline - time.perf_counter()) > 0:
            if select.select([cable], [], [], remaining)[0]:
                board.bridge_wait = min(time.perf_counter() - sent_time, period)
                board.write_bytes(os.read(cable, 4096))
        if board.sample.state == BoardState.RUNNING:
            round_trips.append(board.sample.round_trip)
    return np.array(round_trips), overrun_count


def measure_late_commands(run_directory, seconds, directory):
    board = BenchBoard(Rig.of(RIG_PATH))
    board.read_bytes()
    cable, terminal = os.openpty()
    tty.setraw(terminal)
    os.set_blocking(cable, False)
    arguments = ["run", run_directory, "--port", os.ttyname(terminal), "--seconds", str(seconds), "--out", directory]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        round_trips, overrun_count = serve_in_real_time(board, cable, process)
        counts = re.search(r"([\d,]+) of ([\d,]+) commands were late", process.stdout.read())
    late_count, step_count = (int(text.replace(",", "")) for text in counts.groups())
    return [
        process.returncode,
        f"{late_count} of {step_count:,} ({late_count / step_count:.2%})",
        overrun_count,
        *(f"{value / 1000:.2f}" for value in np.percentile(round_trips, [50, 99, 100])),
        f"{board.final_hold_seconds:.1f}",
    ]


def measure_stop_seconds(index):
    """The time from the PC's last command to the start of the stop, on a random rig with jitter."""
    rng = np.random.default_rng(index)
    rig = sample_rig(index % SILENCE_RIG_COUNT)
    errors = {"jitter": 0.2, "period": rng.uniform(-0.02, 0.02)}
    board = BenchBoard(rig, errors=errors, start_position=0, has_switches=False, batch_seconds=0.0041, seed=index)
    with open_plant(board, rig) as plant:
        plant.home_base()
        for _ in range(rng.integers(5, 20)):
            silent_time = board.get_time()
            plant.apply_action(np.array([0.2]))
        while board.sample.state == BoardState.RUNNING:
            board.read_bytes()
        return board.time - silent_time


if __name__ == "__main__":
    options = parse_options(__doc__, run="", seconds=30, repeats=3)
    with tempfile.TemporaryDirectory() as directory:
        run_directory = options.run or Path(directory, "links_2", "seed_0")
        if not options.run:
            subprocess.run([*COMMAND, "train", "--rig", RIG_PATH, "--out", directory], check=True)
        gc.freeze()
        rows = [measure_late_commands(run_directory, options.seconds, directory) for _ in range(options.repeats)]
    round_trip_titles = ["round trip (ms): median", "99%", "longest"]
    print_table(["exit status", "late commands", "board overruns", *round_trip_titles, "balanced (s)"], rows)
    milliseconds = 1000 * np.array([measure_stop_seconds(index) for index in range(SILENCE_COUNT)])
    row = [f"{(milliseconds <= 50).sum()} of {SILENCE_COUNT}", f"{milliseconds.min():.1f}–{milliseconds.max():.1f}"]
    print_table(["stops that start within 50 ms", "milliseconds"], [row])
