"""`train --rig` on the five example rigs and random ones, evaluated as `controller.onnx` on the tests' derivation."""

import time

import numpy as np
from common import (
    EXAMPLE_RIGS,
    format_column,
    get_peak_megabytes,
    group_rows,
    list_example_rigs,
    parse_options,
    print_table,
    run_missing_cases,
)
from independent import passes_trial, run_imperfect_trial, sample_rig

from sb3_pendulum import Rig, train_swingup
from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task
from sb3_pendulum.evaluation.model_inspection import require_policy_spec
from sb3_pendulum.tasks.policy_spec import Method

RANDOM_RIG_COUNT = 30
#: A random rig's name is this prefix and its index.
RANDOM_PREFIX = "random "


def load_rig(name, sample_random_rig):
    if name.startswith(RANDOM_PREFIX):
        return sample_random_rig(int(name.removeprefix(RANDOM_PREFIX)))
    return Rig.of(EXAMPLE_RIGS / f"{name}.toml")


def describe_rig(rig):
    return {"links": rig.links, "drive": rig.drive}


def train_and_evaluate(rig, seed):
    """Return the model and its row, in which "independent" is the trial on the tests' derivation.

    The package's own trial runs only if that one fails, to check its verdict. Times are CPU seconds.
    """
    start_time = time.process_time()
    model = train_swingup(rig=rig, seed=seed, trial=True)
    row = {
        **describe_rig(rig),
        "seconds": round(time.process_time() - start_time, 1),
        "method": require_policy_spec(model).method,
        "independent": run_imperfect_trial(model, rig, seed),
    }
    row["called_solved"] = None if passes_trial(row) else evaluate_policy_on_task(model).solved
    return model, row


def measure_training(rig, seed):
    nominal_rig = load_rig(rig, sample_rig)
    try:
        row = train_and_evaluate(nominal_rig, seed)[1]
    except ValueError as error:
        refusal = {"refused": str(error), "called_solved": False, "independent": [0, 0, 0, 0], "seconds": 0}
        return describe_rig(nominal_rig) | refusal
    return {**row, "megabytes": get_peak_megabytes()}


def print_example_results(results):
    rows = []
    for (rig,), runs in sorted(group_rows(results, "rig").items()):
        trials = [run["independent"] for run in runs]
        swingup_counts, recovery_counts, off_rail_counts, fault_counts = zip(*trials, strict=True)
        seconds = [run["seconds"] for run in runs]
        duration = f"{np.median(seconds):.0f} ({min(seconds):.0f}–{max(seconds):.0f})"
        rows.append([rig, swingup_counts, recovery_counts, sum(off_rail_counts), sum(fault_counts), duration])
    print_table(["rig", "swung up of 50", "recovered of 100", "left the rail", "false faults", "seconds"], rows)


def print_random_results(results):
    rows = [
        [
            links,
            f"{sum(map(passes_trial, runs))} of {len(runs)}",
            sum(not passes_trial(run) and run["called_solved"] for run in runs),
            sum(run["independent"][3] for run in runs),
            format_column(runs, "seconds", ".0f"),
        ]
        for (links,), runs in sorted(group_rows(results, "links").items())
    ]
    print_table(["links of the random rigs", "solved", "reported as solved, but not", "false faults", "seconds"], rows)


if __name__ == "__main__":
    example_names = list_example_rigs("cart")
    args = parse_options(__doc__, seeds=list(range(8)), rigs=example_names, random=RANDOM_RIG_COUNT)
    cases = [{"rig": rig, "seed": seed} for seed in args.seeds for rig in args.rigs]
    cases += [{"rig": f"{RANDOM_PREFIX}{index}", "seed": 0} for index in range(args.random)]
    runs = run_missing_cases(measure_training, cases, args.results / "real_rigs.jsonl", args.jobs)
    print_example_results([run for run in runs if not run["rig"].startswith(RANDOM_PREFIX)])
    print_random_results([run for run in runs if run["rig"].startswith(RANDOM_PREFIX)])
    planned_runs = [run for run in runs if run.get("method", Method.LEARNED) != Method.LEARNED]
    print("planned:", [(run["rig"], run["seed"]) for run in planned_runs])
    print("peak memory:", max(run.get("megabytes", 0) for run in runs), "MB (at most 1000)")
