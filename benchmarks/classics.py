"""The five classics on CartPole-v0: reliability after 200k and 1M steps, their plain rules, and their speed."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import format_column, group_rows, parse_options, print_table, run_missing_cases, time_call
from sb3_contrib import ARS
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pendulum.runs.classic_runs import CLASSICS, WINDOW_EPISODE_COUNT, ClassicJob, make_classic_env

CLASSICS_BY_NAME = {algorithm.__name__: algorithm for algorithm in CLASSICS}
BASELINES = {"PPO": (PPO, "MlpPolicy"), "DQN": (DQN, "MlpPolicy"), "ARS": (ARS, "LinearPolicy")}
MAX_SOLVE_STEPS = 200_000
SPEED_STEPS = 32_000
GOAL = 195
PLAIN_STEPS = 200_000
make_cartpole_env = partial(make_classic_env, "CartPole-v0")


class TaskSolved(Exception):
    """Stops training. ARS ignores a callback that returns False."""


class StopWhenSolved(BaseCallback):
    def __init__(self, monitor):
        super().__init__()
        self.returns = monitor.episode_returns
        self.episode_count = 0

    def _on_step(self):
        if len(self.returns) > self.episode_count:
            self.episode_count = len(self.returns)
            if sum(self.returns[-WINDOW_EPISODE_COUNT:]) >= GOAL * WINDOW_EPISODE_COUNT:
                raise TaskSolved
        return True


def create_model(name, env, seed):
    algorithm, policy = BASELINES.get(name) or (
        CLASSICS_BY_NAME[name],
        next(iter(CLASSICS_BY_NAME[name].policy_aliases)),
    )
    return algorithm(policy, env, seed=seed, device="cpu")


def measure_reliability(algorithm, steps, seed, plain=False):
    with TemporaryDirectory() as directory:
        result = ClassicJob(CLASSICS_BY_NAME[algorithm], "CartPole-v0", seed, steps, Path(directory), plain).run()
    return {"episodes": result.episodes_to_solve, "final_mean": round(result.final_mean_return, 1)}


def measure_time_to_solve(algorithm, seed):
    """Return the seconds until 100 consecutive training episodes average 195, with default settings."""
    torch.set_num_threads(1)
    env = make_cartpole_env()
    model = create_model(algorithm, env, seed)

    def train_until_solved():
        try:
            model.learn(MAX_SOLVE_STEPS, StopWhenSolved(env))
        except TaskSolved:
            return True
        return False

    solved, seconds = time_call(train_until_solved)
    return {"solved": solved, "seconds": round(seconds, 2)}


def measure_relative_speed(algorithm, env_count):
    """Return the steps per second of training, divided by those of random actions on the same envs."""
    env = DummyVecEnv([make_cartpole_env] * env_count)
    rng = np.random.default_rng(0)

    def run_random_actions():
        for _ in range(SPEED_STEPS // env_count):
            env.step(rng.integers(2, size=env_count))

    # Random episodes are short and reset often, so only the first steps of training are comparable with them.
    random_seconds = []
    training_seconds = []
    for seed in range(3):
        env.reset()
        random_seconds.append(time_call(run_random_actions)[1])
        training_seconds.append(time_call(lambda seed=seed: create_model(algorithm, env, seed).learn(SPEED_STEPS))[1])
    return min(random_seconds) / min(training_seconds)


if __name__ == "__main__":
    args = parse_options(
        __doc__, parts=["reliability", "plain", "overhead", "race"], steps=[200_000, 1_000_000], seeds=list(range(20))
    )
    if "reliability" in args.parts:
        cases = [
            {"algorithm": name, "steps": steps, "seed": seed}
            for steps in args.steps
            for seed in args.seeds
            for name in CLASSICS_BY_NAME
        ]
        results = run_missing_cases(measure_reliability, cases, args.results / "classics.jsonl", args.jobs)
        rows = [
            [
                name,
                f"{steps:,}",
                f"{sum(run['final_mean'] >= GOAL for run in runs)} of {len(runs)}",
                min(run["final_mean"] for run in runs),
                np.median([run["episodes"] or np.inf for run in runs]),
            ]
            for (name, steps), runs in sorted(group_rows(results, "algorithm", "steps").items())
        ]
        print_table(["algorithm", "steps", "seeds at 195", "lowest mean", "median episodes to 195"], rows)
    if "plain" in args.parts:
        cases = [
            {"algorithm": name, "steps": PLAIN_STEPS, "seed": seed, "plain": True}
            for seed in args.seeds
            for name in CLASSICS_BY_NAME
        ]
        results = run_missing_cases(measure_reliability, cases, args.results / "classics_plain.jsonl", args.jobs)
        rows = [[name, format_column(runs, "final_mean")] for (name,), runs in group_rows(results, "algorithm").items()]
        print_table(["plain algorithm", "mean of 100 new episodes"], rows)
    if "overhead" in args.parts:
        rows = [
            [name, *(f"{measure_relative_speed(name, count):.0%}" for count in (1, 64))] for name in CLASSICS_BY_NAME
        ]
        print_table(["algorithm", "1 env (at least 50%)", "64 envs (at least 80%)"], rows)
    if "race" in args.parts:
        cases = [{"algorithm": name, "seed": seed} for seed in range(3) for name in [*CLASSICS_BY_NAME, *BASELINES]]
        groups = group_rows(
            run_missing_cases(measure_time_to_solve, cases, args.results / "classics_race.jsonl", args.jobs),
            "algorithm",
        )
        rows = [
            [name, format_column(runs, "seconds"), format_column(runs, "solved")] for (name,), runs in groups.items()
        ]
        print_table(["algorithm", "seconds", f"solved within {MAX_SOLVE_STEPS:,} steps"], rows)
