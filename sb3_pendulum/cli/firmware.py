"""Write an Arduino sketch for a rig. With a run, it also holds the controller, and needs no PC."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pendulum.atomic_io import Outputs, is_unedited, write_text
from sb3_pendulum.cli import arguments
from sb3_pendulum.cli.output import print_diagnostic, print_standard_trial
from sb3_pendulum.model.rig import Rig

if TYPE_CHECKING:
    from sb3_pendulum.control.pipeline import ControlPipeline
    from sb3_pendulum.evaluation.dispatch import Result

_COMMAND = "firmware"
_CONTROLLER_NAMES = ("controller.c", "controller.h")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", nargs="?", type=Path, help="a run directory, a saved model (.zip) or a saved plan (.npz), to run alone"
    )
    parser.add_argument(
        "--rig", type=Path, metavar="FILE", help="the rig file; with a run, its new calibration keys and drive limits"
    )
    parser.add_argument("--out", type=Path, metavar="DIRECTORY", required=True, help="the sketch's directory")
    parser.add_argument(
        "--baud",
        type=arguments.parse_baud,
        help="the serial port's rate (default: that of an existing wiring.h, or else 500000)",
    )
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    if args.run is None and args.rig is None:
        raise ValueError("give --rig FILE for a board that a PC controls, or a run for a board that runs alone")
    arguments.require_hardware_extra()
    from sb3_pendulum.hardware import sketch

    sketch_name = sketch.get_sketch_name(args.out)
    kept_paths = [path for name in sketch.EDITABLE_NAMES if _is_edited(path := args.out / name)]
    baud = _select_baud(args.baud, args.out / sketch.WIRING_NAME)
    pipeline = None if args.run is None else _load_controller(args.run, args.rig)
    rig = Rig.of(args.rig) if pipeline is None else pipeline.rig
    has_controller = pipeline is not None
    sources = sketch.create_sketch_sources(rig, sketch_name, baud, has_controller)

    names = [*sources, *(_CONTROLLER_NAMES if has_controller else ())]
    paths = [args.out / name for name in names if args.out / name not in kept_paths]
    # Arduino's tools compile every source in the directory. A renamed directory has an .ino of its former name.
    old_paths = [*(args.out / name for name in _CONTROLLER_NAMES), *args.out.glob("*.ino")]
    stale_paths = [path for path in old_paths if path not in paths and is_unedited(path, _COMMAND)]
    outputs = Outputs(_COMMAND, [*paths, *stale_paths], args.overwrite)
    outputs.check()

    result = None
    if pipeline is not None:
        controller_sources, result = _export_controller(pipeline)
        sources |= controller_sources
    with outputs.stage() as staged_paths:
        for path in paths:
            write_text(staged_paths[path], sources[path.name])

    role = "that runs the controller by itself" if has_controller else "that a PC controls"
    print(f"{args.out / sketch_name}: the sketch for a board {role}, at {rig.control_rate:g} Hz and {baud} baud")
    for path in kept_paths:
        print(f"{path}: kept, because it was edited. To get the default, delete it and run this command again")
    if args.out / sketch.WIRING_NAME in paths:
        print(f"{args.out / sketch.WIRING_NAME}: the default wiring, for a Mega. Make it match yours before you flash")
    for path in stale_paths:
        print(f"{path}: removed, because it belonged to the previous sketch")
    for problem in sketch.list_mega_problems(rig, baud, has_controller):
        print_diagnostic("warning", problem)
    return 0 if result is None else _report_trial(result, args.out / _CONTROLLER_NAMES[0])


def _is_edited(path: Path) -> bool:
    return path.is_file() and not is_unedited(path, _COMMAND)


def _select_baud(requested_baud: int | None, wiring_path: Path) -> int:
    from sb3_pendulum.hardware.protocol import DEFAULT_BAUD
    from sb3_pendulum.hardware.sketch import read_wiring_baud

    wiring_baud = read_wiring_baud(wiring_path)
    if requested_baud not in (None, wiring_baud) and _is_edited(wiring_path):
        raise ValueError(f"{wiring_path} was edited, so it is kept: set its BAUD_RATE to {requested_baud}")
    return requested_baud or wiring_baud or DEFAULT_BAUD


def _load_controller(run_path: Path, rig_path: Path | None) -> ControlPipeline:
    from sb3_pendulum.evaluation.control_policies import create_pipeline
    from sb3_pendulum.runs.run_directory import StoredRun

    stored_run, changed_rig = StoredRun.open_for_controller(run_path, None, rig_path)
    if stored_run.spec.has_goal:
        raise ValueError(
            f"a controller for the {stored_run.spec.task} task needs a goal, which a board that runs alone lacks: "
            "write the sketch with only --rig, and run the controller from the PC"
        )
    return create_pipeline(stored_run.load_policy(), changed_rig)


def _export_controller(pipeline: ControlPipeline) -> tuple[dict[str, str], Result]:
    """Return the text of the controller's C files by name, and the result of that C in the trial."""
    from sb3_pendulum.evaluation.dispatch import evaluate_controller
    from sb3_pendulum.hardware.compiled_controller import CompiledController

    controller = CompiledController(pipeline)
    return controller.sources, evaluate_controller(controller, replace(pipeline.policy.spec, rig=pipeline.rig))


def _report_trial(result: Result, path: Path) -> int:
    print(f"{path}: {str(result).splitlines()[-1]}")
    print_standard_trial(result, f"{path}: ")
    if not result.solved:
        print_diagnostic("error", f"{path} fails the trial: do not run this sketch on a rig")
    return int(not result.solved)
