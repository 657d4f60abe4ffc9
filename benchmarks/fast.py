"""The fast recipe's time on every seed, and the time that stock PPO needs for the reference recipe's step count."""

import numpy as np
from baseline import create_baseline_envs, create_stock_ppo, measure_throughput
from common import (
    count_solved,
    format_column,
    get_peak_megabytes,
    group_rows,
    parse_options,
    print_table,
    run_missing_cases,
    time_call,
)

from sb3_pendulum import evaluate_swingup, train_swingup
from sb3_pendulum.recipes.reference import STEPS as REFERENCE_STEPS

TARGET_SPEEDUPS = {1: "40×", 2: "60×", 3: "60×", 4: "5×"}
#: The baseline is measured again after every this many seeds, so that drift in the machine's speed affects both sides.
BASELINE_SEED_INTERVAL = 4


def train_and_score(links, seed, **arguments):
    """Time the whole call of `train_swingup`, and return the model and its result row."""
    model, seconds = time_call(lambda: train_swingup(links, seed, **arguments))
    score = evaluate_swingup(model)
    result = {"held": score.held, "mean_return": round(score.mean_return), "steps": model.num_timesteps}
    return model, {**result, "seconds": round(seconds, 2)}


def measure_training(links, seed):
    """The row's key "yardstick" is stock PPO's time in seconds."""
    _, result = train_and_score(links, seed)
    result["megabytes"] = get_peak_megabytes()
    if seed % BASELINE_SEED_INTERVAL == 0:
        baseline_links = min(links, max(REFERENCE_STEPS))
        model = create_stock_ppo(create_baseline_envs(32, baseline_links))
        result["yardstick"] = round(REFERENCE_STEPS[baseline_links] / measure_throughput(model, 2))
    return result


def print_results(results):
    rows = []
    for (links,), runs in group_rows(results, "links").items():
        seconds = [run["seconds"] for run in runs]
        returns = [run["mean_return"] for run in runs]
        baseline_seconds = np.median([run["yardstick"] for run in runs if "yardstick" in run])
        rows.append(
            [
                links,
                f"{count_solved(runs)} of {len(runs)}",
                sum(run["held"] == 50 for run in runs),
                f"{min(returns)}–{max(returns)}",
                f"{np.median([run['steps'] for run in runs]) / 1e6:.1f}M",
                f"{np.median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f})",
                f"{baseline_seconds:.0f}",
                f"{baseline_seconds / np.median(seconds):.0f}× ({TARGET_SPEEDUPS.get(links, 'no target')})",
                max(run["megabytes"] for run in runs),
            ]
        )
        print(links, "links, held:", format_column(runs, "held"))
    header = [
        "links",
        "solved",
        "held all 50",
        "mean return",
        "steps",
        "seconds",
        "stock PPO",
        "speedup (at least)",
        "MB",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    args = parse_options(__doc__, links=[1, 2, 3, 4, 5])
    cases = [{"links": links, "seed": seed} for links in args.links for seed in range(8 if links == 5 else 16)]
    print_results(run_missing_cases(measure_training, cases, args.results / "fast.jsonl", args.jobs))
