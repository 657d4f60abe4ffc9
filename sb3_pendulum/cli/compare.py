"""Compare groups of runs: a table with bootstrap intervals, and their learning curves."""

import argparse
from pathlib import Path

from sb3_pendulum.atomic_io import Outputs
from sb3_pendulum.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "groups",
        nargs="+",
        metavar="[NAME=]PATH",
        help="a run directory, a directory above some, or a glob. Runs without a NAME are grouped by their directory",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("comparison.png"), help="a .png, .svg or .pdf (default: comparison.png)"
    )
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_pendulum.evaluation.plots import check_plot_path
    from sb3_pendulum.runs.comparison import compare_runs

    check_plot_path(args.out)
    outputs = Outputs("compare", [args.out], args.overwrite)
    outputs.check()
    comparison = compare_runs(args.groups)
    print(comparison, flush=True)
    with outputs.stage() as staged_paths:
        comparison.plot(staged_paths[args.out])
    print(f"plot: {args.out}")
    return 0
