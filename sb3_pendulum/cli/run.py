"""Run a controller from this PC, over the board's serial port, and log the run."""

import argparse
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pendulum.cli import arguments, ports

if TYPE_CHECKING:
    from sb3_pendulum.hardware.live_run import RunStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, help="a run directory such as desk/links_1/seed_0, a saved model (.zip) or plan (.npz)"
    )
    ports.add_port_selection(parser)
    parser.add_argument("--rig", type=Path, help="new calibration keys and drive limits, or the rig of a stock model")
    parser.add_argument("--seconds", type=arguments.parse_count, help="(default: until Ctrl-C)")
    parser.add_argument("--goal", help="of a policy for equilibria, such as UD (default: all up)")
    parser.add_argument("--out", type=Path, default=Path("logs"), metavar="DIRECTORY", help="(default: logs)")


class _StatusPrinter:
    """Rewrites one line on a terminal, and otherwise prints a line for each new mode. A thread would add jitter."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._mode = ""

    def show_status(self, status: RunStatus) -> None:
        if status.mode != self._mode:
            print(status, flush=True)
        elif self._is_terminal:
            print(status, end="\r", flush=True)
        self._mode = status.mode


def run(args: argparse.Namespace) -> int:
    arguments.require_hardware_extra()
    from sb3_pendulum.evaluation.control_policies import create_pipeline
    from sb3_pendulum.hardware.compiled_controller import CompiledController
    from sb3_pendulum.hardware.delay_tolerance import require_tolerable_delay
    from sb3_pendulum.hardware.live_run import RunStatus, run_controller
    from sb3_pendulum.hardware.serial_plant import open_plant
    from sb3_pendulum.hardware.step_log import create_log
    from sb3_pendulum.runs.run_directory import StoredRun
    from sb3_pendulum.tasks.equilibria import parse_goals

    prefix = ports.get_log_prefix(args)
    stored_run, changed_rig = StoredRun.open_for_controller(args.run, None, args.rig)
    if args.goal is not None and not stored_run.spec.has_goal:
        raise ValueError("this policy is for the swingup task: omit --goal")
    pipeline = create_pipeline(stored_run.load_policy(), changed_rig)
    rig = pipeline.rig
    goal = parse_goals(args.goal or "U" * rig.links, rig.links).T if stored_run.spec.has_goal else None
    controller = CompiledController(pipeline)
    status = RunStatus()
    with create_log(args.out, f"{prefix}run", rig.links) as log:
        try:
            with open_plant(ports.open_port(args, rig), rig) as plant:
                ports.print_stage("Waiting until the chain hangs still")
                timing = plant.wait_until_rest()
                ports.print_stage(f"Timing: {timing}")
                require_tolerable_delay(controller, timing.delay, goal)
                ports.print_stage("Homing")
                plant.home_base()
                plant.require_range()
                seconds = args.seconds or math.inf
                run_controller(plant, controller, goal, log, seconds, status, _StatusPrinter().show_status)
        finally:
            if log.row_count:
                print(status.summarize_run(), f"log: {log.path}", sep="\n")
    return 0
