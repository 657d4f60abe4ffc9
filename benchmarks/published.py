"""Rerun the published tables: the reference recipe on 1 to 3 links, and joint against separate clipping."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import (
    MIN_HELD_COUNT,
    count_solved,
    format_column,
    group_rows,
    parse_options,
    print_table,
    run_missing_cases,
)
from scipy.stats import binomtest, fisher_exact
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pendulum import SeparateClipPPO, evaluate_swingup
from sb3_pendulum.evaluation.plots import create_figure
from sb3_pendulum.recipes.reference import STEPS as REFERENCE_STEPS

UPDATES_PER_SCORE = 100
FIGURE_PATH = Path(__file__).parent.parent / "docs" / "clipping.png"


class ScoreCallback(BaseCallback):
    """Adds a row every `UPDATES_PER_SCORE`: steps, starts held, and each gradient norm's median since the last row."""

    def __init__(self):
        super().__init__()
        self.rows = []
        self.norms = []

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        if self.num_timesteps:
            self.norms.append([self.logger.name_to_value[f"train/{side}_grad_norm"] for side in ("policy", "value")])
        if len(self.norms) == UPDATES_PER_SCORE:
            norms = [float(f"{norm:.3g}") for norm in np.median(self.norms, axis=0)]
            self.rows.append([self.num_timesteps, evaluate_swingup(self.model).held, *norms])
            self.norms = []


def train_and_score(links, seed, separate_clip):
    callback = ScoreCallback()
    start_time = time.process_time()
    model = SeparateClipPPO(
        "MlpPolicy",
        gym.make_vec("CartPoleSwingup-v0", 32, links=links),
        recipe="reference",
        seed=seed,
        separate_clip=separate_clip,
    )
    score = evaluate_swingup(model.learn(REFERENCE_STEPS[links], callback))
    seconds = round(time.process_time() - start_time)
    return {"held": score.held, "mean_return": round(score.mean_return), "cpu_seconds": seconds, "tests": callback.rows}


def format_solved(runs):
    """The seeds that solve the task, with Wilson's 95% interval."""
    interval = binomtest(count_solved(runs), len(runs)).proportion_ci(method="wilson")
    return f"{count_solved(runs)} of {len(runs)} ({interval.low:.0%}–{interval.high:.0%})"


def print_reference_results(groups):
    rows = [
        [
            links,
            format_solved(runs),
            format_column(runs, "held"),
            format_column(runs, "mean_return"),
            np.median([run["cpu_seconds"] for run in runs]),
        ]
        for (links, separate), runs in sorted(groups.items())
        if separate
    ]
    print_table(["links", "solved", "held of 50", "mean return", "median CPU seconds"], rows)


def compare_clipping(groups):
    rows = []
    resampled = []
    rng = np.random.default_rng(0)
    with create_figure(FIGURE_PATH, "Three links", 1, 3, (13, 3.8)) as axes:
        for i, (name, runs) in enumerate({"together": groups[3, False], "separately": groups[3, True]}.items()):
            scores = np.array([run["tests"] for run in runs])
            steps = scores[0, :, 0]
            # Scores of one seed are not independent, so the interval comes from resampling whole seeds.
            solved_fractions = (scores[:, steps > 10e6, 1] >= MIN_HELD_COUNT).mean(axis=1)
            resampled.append(rng.choice(solved_fractions, (10_000, len(solved_fractions))).mean(axis=1))
            low, high = np.percentile(resampled[-1], [2.5, 97.5])
            rows.append(
                [
                    name,
                    format_solved(runs),
                    format_column(runs, "held"),
                    f"{solved_fractions.mean():.0%} ({low:.0%}–{high:.0%})",
                ]
            )
            axes[0].plot(steps / 1e6, scores[..., 1].mean(axis=0), label=f"clipped {name}")
            for axis, norms in zip(axes[1:], (scores[..., 2], scores[..., 3]), strict=True):
                axis.semilogy(steps / 1e6, norms.T, f"C{i}", alpha=0.6, linewidth=0.8)
        labels = [
            "starts held of 50, mean of the seeds",
            "policy gradient norm, each seed",
            "value gradient norm, each seed",
        ]
        for axis, label in zip(axes, labels, strict=True):
            axis.set(xlabel="million steps", ylabel=label)
        axes[0].legend()
    print_table(["clipping", "solved", "held of 50", "scores after 10M steps that hold 45 (95% interval)"], rows)
    low, high = np.percentile(resampled[1] - resampled[0], [2.5, 97.5])
    print(f"separately less together, 95% interval: {low:+.0%} to {high:+.0%}")
    outcomes = [[count_solved(runs), len(runs) - count_solved(runs)] for runs in (groups[3, True], groups[3, False])]
    print(f"Fisher's exact test on the seeds that solve it: p = {fisher_exact(outcomes).pvalue:.2f}")


if __name__ == "__main__":
    args = parse_options(__doc__, seeds=list(range(8)), clipping_seeds=list(range(16)))
    cases = [{"links": links, "seed": seed, "separate_clip": True} for seed in args.seeds for links in (1, 2)]
    cases += [
        {"links": 3, "seed": seed, "separate_clip": separate}
        for seed in args.clipping_seeds
        for separate in (False, True)
    ]
    results = run_missing_cases(train_and_score, cases, args.results / "published.jsonl", args.jobs)
    groups = group_rows(results, "links", "separate_clip")
    print_reference_results(groups)
    compare_clipping(groups)
