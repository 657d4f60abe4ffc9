"""Train a policy into a run directory, or resume its training."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pendulum import ENV_IDS
from sb3_pendulum.atomic_io import Outputs, is_unedited
from sb3_pendulum.cli import arguments
from sb3_pendulum.cli.output import print_diagnostic, print_table
from sb3_pendulum.model.base_keys import BASE_KEYS
from sb3_pendulum.model.rig import Rig

if TYPE_CHECKING:
    from sb3_pendulum.runs.training_job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", choices=ENV_IDS, default="swingup", help="(default: swingup)")
    add("--links", type=arguments.parse_link_count, help="number of links (default: the rig's, or 3)")
    rig_options = parser.add_mutually_exclusive_group()
    rig_options.add_argument("--rig", type=Path, help="a TOML file that describes your rig")
    rig_options.add_argument("--base", choices=BASE_KEYS, help="train for the default rig of this base (default: cart)")
    add(
        "--trial", action=argparse.BooleanOptionalAction, help="train for a real rig's controller (default: with --rig)"
    )
    add("--robust", action="store_true", help="also withstand large errors in the rig, more delay and more noise")
    add("--recipe", choices=["fast", "reference"], default="fast", help="(default: fast)")
    add("--steps", type=arguments.parse_count, help="10 ms steps: the reference recipe's length, the fast one's budget")
    seed_options = parser.add_mutually_exclusive_group()
    seed_options.add_argument("--seed", type=arguments.parse_seed, help="(default: 0)")
    seed_options.add_argument("--seeds", type=arguments.parse_seeds, help="seeds in parallel, such as 0-7 or 1,4,9")
    add("--out", type=Path, default=Path("runs"), help="parent of the run directories (default: runs)")
    add("--overwrite", action="store_true", help="replace a finished run, one with other settings, and edited outputs")
    worker_options = parser.add_mutually_exclusive_group()
    worker_options.add_argument(
        "--jobs",
        type=arguments.create_integer_parser(1, arguments.MAX_SEED_COUNT),
        help="number of worker processes (default: one per core)",
    )
    worker_options.add_argument("--scheduler", metavar="ADDRESS", help="run the seeds on this Dask cluster")


def run(args: argparse.Namespace) -> int:
    rig = Rig.asked_for(args.rig, args.links)
    if args.base is not None:
        rig = Rig(rig.links, base=args.base)
    is_reference = args.recipe == "reference"
    if is_reference and (args.robust or args.trial or args.task != "swingup"):
        raise ValueError("--robust, --trial and --task equilibria work with --recipe fast only")
    from sb3_pendulum.recipes.reference import ReferenceRecipe
    from sb3_pendulum.recipes.training import select_recipe
    from sb3_pendulum.runs.training_job import Job

    is_trial = (args.rig is not None and not is_reference) if args.trial is None else args.trial
    recipe = (
        ReferenceRecipe.for_rig(rig, args.steps)
        if is_reference
        else select_recipe(args.task, rig, args.steps, args.robust, is_trial)
    )
    options = {"reference": is_reference, "robust": args.robust, "trial": is_trial, "steps": args.steps}
    uses_workers = args.seeds is not None or args.scheduler is not None
    output_directory = args.out.absolute() if uses_workers else args.out
    jobs = [Job(recipe, seed, output_directory, args.overwrite, options) for seed in args.seeds or [args.seed or 0]]
    # A conflict in any run directory raises here, before any training starts.
    existing_runs = [job.find_existing_run() for job in jobs]
    for job, existing_run in zip(jobs, existing_runs, strict=True):
        if existing_run is not None and existing_run.is_finished:
            print(f"{job.run_directory} is already finished and is kept; --overwrite trains it again")
        elif existing_run is not None:
            print(f"{job.run_directory} resumes from its last checkpoint")
    print(f"rig: {rig.describe_changes()}")
    if (warning := recipe.get_warning()) is not None:
        print_diagnostic("note", warning)
    return _train_in_workers(jobs, args.jobs, args.scheduler) if uses_workers else _train_in_process(jobs[0])


def _train_in_process(job: Job) -> int:
    from sb3_pendulum.recipes.progress_bar import open_progress_bar
    from sb3_pendulum.runs.workers import start_render_worker

    with start_render_worker() as render_executor, open_progress_bar(job.recipe) as show_progress:
        result = job.run(show_progress, render_executor).record["result"]
    print(f"{result['summary']}, after {result['steps']:,} steps and {result['seconds']:.1f} s")
    print(f"{result['method']}, and saved in {job.run_directory}")
    if result.get("diagnosis"):
        print(result["diagnosis"])
    if result["failed"]:
        reason = f" The best policy {result['missing']}." if result["missing"] else ""
        print_diagnostic(
            "error",
            f"seed {job.seed} was not reliably solved.{reason} Try more --steps with --overwrite, or another --seed",
        )
    return int(result["failed"])


def _train_in_workers(jobs: list[Job], worker_count: int | None, scheduler: str | None) -> int:
    from tqdm import tqdm

    from sb3_pendulum.runs.media_artifacts import plot_runs
    from sb3_pendulum.runs.parallel import run_seeds

    plot_path = jobs[0].run_directory.parent / "seeds.png"
    # --overwrite would also train the finished seeds again, so a plot that is the user's must not block the command.
    if plot_path.exists() and not jobs[0].overwrite and not is_unedited(plot_path, "train"):
        plot_path = plot_path.with_suffix(".new.png")
    outputs = Outputs("train", [plot_path], jobs[0].overwrite)
    outputs.check()
    seed_results = sorted(tqdm(run_seeds(jobs, worker_count, scheduler), total=len(jobs), unit=" seeds", disable=None))
    rows = []
    for seed, stored_run, messages in seed_results:
        for message in messages:
            print_diagnostic(f"seed {seed}", message)
        if stored_run is None:
            rows.append([seed, "error", "", ""])
            continue
        result = stored_run.record["result"]
        rows.append([seed, result["summary"], f"{result['steps']:,}", f"{result['seconds']:.1f}"])
        if result["missing"]:
            print_diagnostic(f"seed {seed}", f"the best policy {result['missing']}")
        if result.get("diagnosis"):
            print_diagnostic(f"seed {seed}", result["diagnosis"])
    print_table(["seed", "result", "steps", "seconds"], rows)
    runs = [each.run for each in seed_results if each.run is not None]
    print(f"{sum(each.record['result']['solved'] for each in runs)} of {len(jobs)} seeds solved it")
    if runs:
        with outputs.stage() as staged_paths:
            plot_runs(runs, staged_paths[plot_path])
        print(f"plot: {plot_path}")
    failed_seeds = [each.seed for each in seed_results if each.run is None or each.run.record["result"]["failed"]]
    if failed_seeds:
        print_diagnostic("error", f"these seeds failed: {', '.join(map(str, failed_seeds))}")
    return int(bool(failed_seeds))
