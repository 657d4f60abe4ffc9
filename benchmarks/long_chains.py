"""The task's score of `plan_swingup` on 1 to 10 links, and of `train_swingup` on 6 to 8."""

import warnings
from functools import partial

import numpy as np
from common import (
    format_column,
    get_peak_megabytes,
    group_rows,
    parse_options,
    print_table,
    run_missing_cases,
    time_call,
)

from sb3_pendulum import evaluate_swingup, plan_swingup, train_swingup

#: The function that each value of "method" in the stored rows stands for.
FUNCTIONS = {"planned": plan_swingup, "taught": train_swingup}
#: The number of seeds for each link count.
SEED_COUNTS = {plan_swingup: {**dict.fromkeys(range(1, 9), 3), 9: 1, 10: 1}, train_swingup: {6: 8, 7: 4, 8: 4}}
STEP_BUDGET = 12_000_000


def measure_planning(method, links, seed):
    is_clocked = FUNCTIONS[method] is plan_swingup
    create_policy = plan_swingup if is_clocked else partial(train_swingup, steps=STEP_BUDGET)

    def try_planning():
        try:
            return create_policy(links, seed)
        except (RuntimeError, ValueError) as error:
            return error

    with warnings.catch_warnings(action="ignore"):
        outcome, seconds = time_call(try_planning)
    result = {"seconds": round(seconds, 1), "megabytes": get_peak_megabytes()}
    if isinstance(outcome, Exception):
        return {"held": 0, "error": str(outcome), **result}
    if is_clocked:
        result["gain"] = round(np.abs(outcome.trajectory.gains).max())
    return {"held": evaluate_swingup(outcome).held, **result}


if __name__ == "__main__":
    args = parse_options(__doc__)
    cases = [
        {"method": method, "links": links, "seed": seed}
        for method, function in FUNCTIONS.items()
        for links, seed_count in SEED_COUNTS[function].items()
        for seed in range(seed_count)
    ]
    results = run_missing_cases(measure_planning, cases, args.results / "long_chains.jsonl", args.jobs)
    rows = [
        [
            FUNCTIONS[method].__name__,
            links,
            format_column(runs, "held"),
            format_column(runs, "seconds"),
            runs[0].get("gain", ""),
            max(run["megabytes"] for run in runs),
        ]
        for (method, links), runs in sorted(group_rows(results, "method", "links").items())
    ]
    print_table(["function", "links", "held of 50 (at least 45)", "seconds", "largest gain", "MB"], rows)
