"""Train the five classics, or some of them, on a Gymnasium env."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pendulum.atomic_io import Outputs
from sb3_pendulum.cli import arguments
from sb3_pendulum.cli.output import print_diagnostic, print_table

if TYPE_CHECKING:
    from sb3_pendulum.runs.classic_runs import ClassicJob

METHOD_NAMES = ("RandomSearch", "HillClimbing", "QLearning", "Sarsa", "MonteCarlo")
_MAX_BIN_COUNT = 1000


def _normalize_method_name(text: str) -> str:
    """Return the class name for a spelling such as `q-learning`, or else `text`."""
    key = text.lower().replace("-", "").replace("_", "")
    return next((name for name in METHOD_NAMES if name.lower() == key), text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", default="CartPole-v0", help="a Gymnasium id (default: CartPole-v0)")
    add(
        "--methods",
        nargs="+",
        type=_normalize_method_name,
        choices=METHOD_NAMES,
        metavar="NAME",
        help=f"any of {', '.join(METHOD_NAMES)} (default: all that support the env)",
    )
    add("--plain", action="store_true", help="use each method's plain textbook rule")
    seed_options = parser.add_mutually_exclusive_group()
    seed_options.add_argument("--seed", type=arguments.parse_seed, help="(default: 0)")
    seed_options.add_argument("--seeds", type=arguments.parse_seeds, help="several seeds, such as 0-7 or 1,4,9")
    add("--steps", type=arguments.parse_count, default=200_000, help="steps per run (default: 200000)")
    add(
        "--bins",
        type=arguments.create_integer_parser(2, _MAX_BIN_COUNT),
        help="for a table: bins per dimension of a bounded observation (default: up to 20)",
    )
    add("--picture", action="store_true", help="save each run's weights, or its values and greedy actions")
    add("--video", action="store_true", help='save one episode of each run (needs the "classics" extra)')
    add("--out", type=Path, default=Path("runs"), help="directory for classics.png and classics/ (default: runs)")
    add(
        "--jobs",
        type=arguments.create_integer_parser(1, arguments.MAX_SEED_COUNT),
        help="number of worker processes (default: one per core)",
    )
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    path = args.out / "classics.png"
    outputs = Outputs("classics", [path], args.overwrite)
    outputs.check()
    from joblib import Parallel, cpu_count, delayed
    from tqdm import tqdm

    from sb3_pendulum.runs.classic_runs import make_classic_env
    from sb3_pendulum.runs.comparison import compare_runs

    jobs = [replace(job, seed=seed) for job in _select_methods(args) for seed in args.seeds or [args.seed or 0]]
    for job in jobs:
        job.outputs.check()
    results = Parallel(min(len(jobs), args.jobs or cpu_count()), return_as="generator")(
        delayed(job.run)() for job in jobs
    )
    results = list(tqdm(results, total=len(jobs), unit=" runs", leave=False, disable=None))
    directories: dict[str, list[Path]] = {}
    for job in jobs:
        directories.setdefault(job.method_name, []).append(job.run_directory)
    comparison = compare_runs(directories)
    if len(jobs) > len(directories):
        print(comparison)
    else:
        with make_classic_env(args.env) as env:
            threshold = getattr(env.spec, "reward_threshold", None)
        rows = [
            ["algorithm", f"episodes to {threshold or 0:g}", "mean of new episodes", "seconds"],
            *(
                [job.method_name, episode_count or "not reached", f"{mean_return:.5g}", f"{seconds:.1f}"]
                for job, (episode_count, mean_return, seconds) in zip(jobs, results, strict=True)
            ),
        ]
        if threshold is None:
            rows = [[row[0], *row[2:]] for row in rows]
        print_table(list(map(str, rows[0])), rows[1:])
    with outputs.stage() as staged_paths:
        comparison.plot(staged_paths[path])
    print(f"runs: {jobs[0].run_directory.parent.parent}")
    print(f"plot: {path}")
    return 0


def _select_methods(args: argparse.Namespace) -> list[ClassicJob]:
    """Return a job with seed 0 for each method. Raise if a method that was named, or the video, cannot work."""
    from sb3_pendulum.runs.classic_runs import CLASSICS, PICTURE_NAME, VIDEO_NAME, ClassicJob, make_classic_env
    from sb3_pendulum.runs.classic_video import render_frame

    media_names = tuple(name for name, is_set in ((PICTURE_NAME, args.picture), (VIDEO_NAME, args.video)) if is_set)
    jobs = []
    names_by_reason: dict[str, list[str]] = {}
    with make_classic_env(args.env) as env:
        for algorithm in CLASSICS:
            if algorithm.__name__ not in (args.methods or METHOD_NAMES):
                continue
            job = ClassicJob(
                algorithm,
                args.env,
                0,
                args.steps,
                args.out.absolute(),
                args.plain,
                args.bins,
                media_names,
                args.overwrite,
            )
            try:
                job.create_model(env)
                jobs.append(job)
            except (ValueError, NotImplementedError) as error:
                names_by_reason.setdefault(str(error), []).append(algorithm.__name__)
    reasons = [f"{', '.join(names)} cannot learn {args.env}: {reason}" for reason, names in names_by_reason.items()]
    if reasons and (args.methods or not jobs):
        raise ValueError(". ".join(reasons))
    if args.video:
        with make_classic_env(args.env, render_mode="rgb_array") as env:
            env.reset()
            render_frame(env)
    for reason in reasons:
        print_diagnostic("skipped", reason)
    return jobs
