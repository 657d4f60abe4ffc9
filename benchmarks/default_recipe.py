"""SeparateClipPPO with its defaults on the unmodified task, and with each part of its default recipe removed."""

import math
import time

import gymnasium as gym
import numpy as np
from common import count_solved, format_column, group_rows, parse_options, print_table, run_missing_cases

from sb3_pendulum import SeparateClipPPO, evaluate_swingup
from sb3_pendulum.ppo.presets import PRESETS

DEFAULT = PRESETS["default"]
#: With another optimizer the constructor selects the reference preset, so this repeats the default's settings.
WITH_ADAM = {**vars(DEFAULT), "policy_kwargs": {"net_arch": DEFAULT.policy_kwargs["net_arch"], "symlog_values": True}}
ABLATIONS = {
    "default": {},
    "no value_threshold": {"value_threshold": math.inf},
    "no min_std_ratio": {"min_std_ratio": 0},
    "no symlog_values": {"policy_kwargs": {"symlog_values": False}},
    "Adam": {**WITH_ADAM, "recipe": "reference", "learning_rate": lambda remaining: 1e-3 * remaining},
}
#: The link count, step count and seed count of each target.
TARGETS = [(3, 20_000_000, 24), (3, 10_000_000, 8), (2, 8_000_000, 8), (1, 2_000_000, 8)]
ABLATION_STEP_COUNT = 5_000_000
#: After its ablation run, the default makes further calls of `learn` with these step counts, each followed by a score.
CONTINUATION_STEP_COUNTS = [8192, 30_000, 100_000, 300_000]


def train_and_score(variant, links, steps, seed):
    start_time = time.process_time()
    model = SeparateClipPPO("MlpPolicy", gym.make("CartPoleSwingup-v0", links=links), seed=seed, **ABLATIONS[variant])
    model.learn(steps)
    cpu_seconds = round(time.process_time() - start_time)
    score = evaluate_swingup(model)
    result = {"held": score.held, "mean_return": round(score.mean_return), "cpu_seconds": cpu_seconds}
    if (variant, steps) == ("default", ABLATION_STEP_COUNT):
        result["held_after_continuation"] = [
            evaluate_swingup(model.learn(count)).held for count in CONTINUATION_STEP_COUNTS
        ]
    return result


def print_results(results):
    rows = [
        [
            *key,
            f"{count_solved(runs)} of {len(runs)}",
            format_column(runs, "held"),
            f"{min(run['mean_return'] for run in runs)}–{max(run['mean_return'] for run in runs)}",
            round(np.median([run["cpu_seconds"] for run in runs])),
            format_column([run for run in runs if "held_after_continuation" in run], "held_after_continuation"),
        ]
        for key, runs in sorted(group_rows(results, "variant", "links", "steps").items())
    ]
    print_table(
        ["variant", "links", "steps", "solved", "held of 50", "mean return", "CPU seconds", "held after more"], rows
    )


if __name__ == "__main__":
    args = parse_options(__doc__, ablation_seeds=list(range(3)), variants=list(ABLATIONS))
    cases = [
        {"variant": "default", "links": links, "steps": steps, "seed": seed}
        for links, steps, seed_count in TARGETS
        for seed in range(seed_count)
    ]
    cases += [
        {"variant": variant, "links": 3, "steps": ABLATION_STEP_COUNT, "seed": seed}
        for seed in args.ablation_seeds
        for variant in args.variants
    ]
    print_results(run_missing_cases(train_and_score, cases, args.results / "default_recipe.jsonl", args.jobs))
