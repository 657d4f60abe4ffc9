"""Robust training: its time, and the starts that it holds under each required disturbance."""

import numpy as np
from common import format_column, group_rows, parse_options, print_table, run_missing_cases
from fast import train_and_score

from sb3_pendulum import Rig
from sb3_pendulum.evaluation.disturbances import list_required_disturbances
from sb3_pendulum.evaluation.robustness import score_disturbance


def measure_robustness(links, seed):
    model, result = train_and_score(links, seed, robust=True)
    rig = Rig(links)
    held_counts = [score_disturbance(model, rig, *level).held for level in list_required_disturbances(rig)]
    return {**result, "disturbed": held_counts, "worst": min(result["held"], *held_counts)}


if __name__ == "__main__":
    args = parse_options(__doc__, links=[1, 2, 3, 4, 5], seeds=[0, 1, 2])
    cases = [{"links": links, "seed": seed} for links in args.links for seed in args.seeds]
    results = run_missing_cases(measure_robustness, cases, args.results / "robust.jsonl", args.jobs)
    rows = [
        [*key, format_column(runs, "worst"), f"{np.median([run['seconds'] for run in runs]):.1f}"]
        for key, runs in sorted(group_rows(results, "links").items())
    ]
    print_table(["links", "held of 50 under the worst disturbance", "median seconds"], rows)
