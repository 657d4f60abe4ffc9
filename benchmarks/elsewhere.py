"""SeparateClipPPO on Gymnasium's tasks: both of its recipes and stock PPO, each with its defaults."""

from functools import partial

import numpy as np
import torch
from common import format_column, group_rows, parse_options, print_table, run_missing_cases, time_call
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pendulum import SeparateClipPPO

STEP_COUNTS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 300_000,
    "InvertedDoublePendulum-v5": 200_000,
    "Hopper-v5": 200_000,
}
ALGORITHMS = {
    "default": SeparateClipPPO,
    "reference": partial(SeparateClipPPO, recipe="reference"),
    "PPO": PPO,
}


def measure_return(task, algorithm, seed):
    torch.set_num_threads(1)
    model = ALGORITHMS[algorithm]("MlpPolicy", make_vec_env(task, 8, seed), seed=seed, device="cpu")
    seconds = time_call(lambda: model.learn(STEP_COUNTS[task]))[1]
    mean = evaluate_policy(model, make_vec_env(task, 20, seed=1000), 20)[0]
    return {"mean_return": round(float(mean)), "seconds": round(seconds, 1)}


if __name__ == "__main__":
    args = parse_options(__doc__, seeds=list(range(3)), tasks=list(STEP_COUNTS), algorithms=["default", "reference"])
    cases = [
        {"task": task, "algorithm": algorithm, "seed": seed}
        for task in args.tasks
        for seed in args.seeds
        for algorithm in args.algorithms
    ]
    results = run_missing_cases(measure_return, cases, args.results / "elsewhere.jsonl", args.jobs)
    rows = [
        [
            *key,
            format_column(runs, "mean_return"),
            round(np.mean([run["mean_return"] for run in runs])),
            f"{np.median([run['seconds'] for run in runs]):.1f}",
        ]
        for key, runs in sorted(group_rows(results, "task", "algorithm").items())
    ]
    print_table(["task", "algorithm", "mean return of 20 episodes", "mean of the seeds", "median seconds"], rows)
