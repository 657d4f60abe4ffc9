"""Score a policy, and record a video if it has none."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_pendulum.atomic_io import Outputs, format_csv, write_text
from sb3_pendulum.cli import arguments
from sb3_pendulum.cli.output import print_diagnostic, print_standard_trial, print_table

if TYPE_CHECKING:
    from sb3_pendulum.control.predictor import Predictor
    from sb3_pendulum.evaluation.moves import Moves
    from sb3_pendulum.model.rig import Rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_policy_selection(parser)
    parser.add_argument("--video", type=Path, metavar="FILE", help="record a video to this .mp4 or .gif file")
    parser.add_argument(
        "--overlay", nargs="*", metavar="NAME", help="draw any of time, command and trace on the video (no NAME: all)"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the video's episode to this .png, .svg or .pdf")
    parser.add_argument("--seconds", type=float, help="the maximum duration of that episode (default: 15, or the tour)")
    parser.add_argument("--robustness", action="store_true", help="also score it under errors, delay, noise, pushes")
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task
    from sb3_pendulum.evaluation.episode_plot import plot_episode
    from sb3_pendulum.evaluation.moves import Moves
    from sb3_pendulum.evaluation.plots import check_plot_path
    from sb3_pendulum.evaluation.score import Score, evaluate_swingup
    from sb3_pendulum.evaluation.tolerance import diagnose_result
    from sb3_pendulum.evaluation.trial import TrialResult
    from sb3_pendulum.evaluation.video_recording import record_video, validate_seconds
    from sb3_pendulum.recipes.training import is_hardware
    from sb3_pendulum.render.overlay import parse_overlay
    from sb3_pendulum.render.video import check_video_path

    video_options: dict[str, Any] = {}
    if args.overlay is not None:
        video_options["overlay"] = parse_overlay(args.overlay or True)
    if args.seconds is not None:
        video_options["seconds"] = validate_seconds(args.seconds)
    stored_run = arguments.open_selected_run(args)
    has_goal = stored_run.spec.has_goal
    if args.robustness and has_goal:
        raise ValueError("--robustness is for swing-up policies")
    paths = {}
    video_path = args.video or arguments.get_output_path(args, stored_run, "tour.mp4" if has_goal else "video.mp4")
    check_video_path(video_path)
    has_own_video = stored_run.path.is_dir() and not args.pretrained and video_path.exists()
    requests_video = args.video or args.overlay is not None or (args.seconds and not args.plot)
    if requests_video or args.overwrite or not has_own_video:
        paths["video"] = video_path
    if args.plot is not None:
        check_plot_path(args.plot)
        paths["episode"] = args.plot
    if has_goal or args.robustness:
        paths["table"] = arguments.get_output_path(args, stored_run, "moves.csv" if has_goal else "robustness.csv")
        paths["plot"] = paths["table"].with_suffix(".png")
    outputs = Outputs("evaluate", list(paths.values()), args.overwrite)
    outputs.check()

    policy = stored_run.load_policy()
    result = evaluate_policy_on_task(policy)
    # The task's score is also shown for a trial, unless the rig's sensors or drive require the controller.
    score = evaluate_swingup(policy) if isinstance(result, TrialResult) and not is_hardware(stored_run.rig) else result
    if score is not result:
        print(f"on the task, the policy alone {score}")
    print(result)
    print_standard_trial(result)
    if diagnosis := diagnose_result(policy, result):
        print(diagnosis)
    if isinstance(score, Score) and score.force_jump is not None:
        print(
            f"at the top, the command changes by {score.force_jump:.2g} {stored_run.rig.command_unit} "
            "per step on average"
        )
    with outputs.stage() as staged_paths:
        if "video" in paths:
            record_video(policy, staged_paths[video_path], **video_options)
        if "episode" in paths:
            plot_episode(policy, staged_paths[args.plot], seconds=args.seconds)
        if isinstance(result, Moves):
            _report_transitions(result, staged_paths[paths["table"]])
        if args.robustness:
            _report_robustness(policy, stored_run.rig, isinstance(score, TrialResult), staged_paths[paths["table"]])
    for kind, path in paths.items():
        print(f"{kind}: {path}")
    if not result.solved:
        print_diagnostic("error", "this policy does not solve its task")
    return int(not result.solved)


def _report_transitions(moves: Moves, path: Path) -> None:
    from sb3_pendulum.evaluation.plots import plot_moves

    rows = [
        [origin, target, moves.held[row, column], f"{moves.seconds[row, column]:.2f}"]
        for row, origin in enumerate(moves.goals)
        for column, target in enumerate(moves.goals)
        if row != column
    ]
    write_text(path, format_csv([["from", "to", f"held of {moves.starts}", "seconds to settle"], *rows]))
    plot_moves(moves, path.with_suffix(".png"))


def _report_robustness(policy: Predictor, rig: Rig, uses_controller: bool, path: Path) -> None:
    from tqdm import tqdm

    from sb3_pendulum.evaluation.control_policies import create_pipeline
    from sb3_pendulum.evaluation.plots import plot_robustness
    from sb3_pendulum.evaluation.robustness import list_imperfection_levels, list_levels, sweep_controller, sweep_policy

    sweep = sweep_controller(create_pipeline(policy)) if uses_controller else sweep_policy(policy, rig)
    row_count = len(list_levels(rig)) + (len(list_imperfection_levels(rig)) if uses_controller else 0)
    rows = list(tqdm(sweep, total=row_count, leave=False, disable=None))
    header = ["disturbance", "amount", "unit", "held of 50", f"force jump ({rig.command_unit})"]
    table = [
        [name, f"{amount:g}", unit, success_count, "" if change is None else f"{change:.3f}"]
        for name, amount, unit, success_count, change in rows
    ]
    print_table(header, table)
    write_text(path, format_csv([header, *table]))
    plot_robustness(rows, path.with_suffix(".png"))
