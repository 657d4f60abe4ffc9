"""Training steps per second on Gymnasium's envs, against stock PPO and SBX. Run it on one idle core.

All learners get the same settings, with no KL stop, so that they take the same number of gradient steps. They alternate
in each round, after a warm-up that includes compilation. SBX needs `sbx-rl`, and has no policy for Dict observations.
"""

import time
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from common import parse_options, print_table, run_missing_cases
from gymnasium.wrappers import DiscretizeAction, TimeAwareObservation, TransformAction
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pendulum import SeparateClipPPO

#: SB3's defaults, which `SeparateClipPPO` does not share.
COMMON_ARGUMENTS = {"learning_rate": 3e-4, "n_epochs": 10, "gamma": 0.99, "gae_lambda": 0.95}
COMMON_ARGUMENTS |= {"ent_coef": 0.0, "target_kl": None, "seed": 0, "device": "cpu"}
#: The steps of one rollout, summed over all envs.
ROLLOUT_SIZE = 2048
#: The number of envs and the batch size.
SETTINGS = {"defaults": (1, 64), "eight envs": (8, 128)}
#: The name of each activation in flax, for SBX.
FLAX_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "silu", "GELU": "gelu"}


def wrap_binary_actions(env):
    """Each component of an action is at its lower or its upper bound."""
    return TransformAction(env, lambda bits: 2 * bits - 1, gym.spaces.MultiBinary(env.action_space.shape[0]))


@dataclass(frozen=True)
class Task:
    env_id: str
    activation: str = "Tanh"
    net_arch: tuple[int, ...] = (64, 64)
    wrapper: object = None
    normalize: bool = False

    def create_env(self, env_count):
        env = make_vec_env(self.env_id, env_count, seed=0, wrapper_class=self.wrapper)
        return VecNormalize(env) if self.normalize else env


#: The code was profiled on the first two only.
TASKS = {
    "CartPole-v1": Task("CartPole-v1"),
    "Pendulum-v1": Task("Pendulum-v1"),
    "MountainCar-v0": Task("MountainCar-v0"),
    "Acrobot-v1": Task("Acrobot-v1"),
    "FrozenLake-v1": Task("FrozenLake-v1"),
    "Taxi-v4": Task("Taxi-v4"),
    "CliffWalking-v1, ReLU": Task("CliffWalking-v1", "ReLU"),
    "MountainCarContinuous-v0, ReLU": Task("MountainCarContinuous-v0", "ReLU"),
    "InvertedPendulum-v5, three layers, ELU": Task("InvertedPendulum-v5", "ELU", (64, 64, 64)),
    "Reacher-v5, MultiDiscrete": Task("Reacher-v5", wrapper=partial(DiscretizeAction, bins=5, multidiscrete=True)),
    "Swimmer-v5, MultiBinary": Task("Swimmer-v5", wrapper=wrap_binary_actions),
    "Hopper-v5, VecNormalize": Task("Hopper-v5", normalize=True),
    "InvertedDoublePendulum-v5, Dict": Task(
        "InvertedDoublePendulum-v5", wrapper=partial(TimeAwareObservation, flatten=False)
    ),
}


def create_learners(task, settings):
    import flax.linen
    import sbx

    env_count, batch_size = SETTINGS[settings]
    is_dict = isinstance(task.create_env(1).observation_space, gym.spaces.Dict)

    def create_model(algorithm, activation):
        return algorithm(
            "MultiInputPolicy" if is_dict else "MlpPolicy",
            task.create_env(env_count),
            n_steps=ROLLOUT_SIZE // env_count,
            batch_size=batch_size,
            policy_kwargs={"net_arch": list(task.net_arch), "activation_fn": activation},
            **COMMON_ARGUMENTS,
        )

    activation = getattr(torch.nn, task.activation)
    learners = {
        "ours": create_model(partial(SeparateClipPPO, recipe="reference"), activation),
        "PPO": create_model(PPO, activation),
    }
    if not is_dict:
        learners["SBX"] = create_model(sbx.PPO, getattr(flax.linen, FLAX_ACTIVATIONS[task.activation]))
    return learners


def measure_rate(model):
    """Return the steps per CPU second of one rollout and its update."""
    start_time = time.process_time()
    model.learn(ROLLOUT_SIZE, reset_num_timesteps=False)
    return ROLLOUT_SIZE / (time.process_time() - start_time)


def measure_env_fraction(model):
    """Return the fraction of the CPU time of one rollout and its update that the `VecEnv`'s steps take."""
    step_env = model.env.step
    durations = []

    def time_step(actions):
        start_time = time.process_time()
        result = step_env(actions)
        durations.append(time.process_time() - start_time)
        return result

    model.env.step = time_step
    rate = measure_rate(model)
    del model.env.step
    return sum(durations) * rate / ROLLOUT_SIZE


def measure_task(task, settings, round_count):
    torch.set_num_threads(1)
    learners = create_learners(TASKS[task], settings)
    for model in learners.values():
        measure_rate(model)
    rounds = [{name: measure_rate(model) for name, model in learners.items()} for _ in range(round_count)]
    rates = {name: round(np.median([each[name] for each in rounds])) for name in learners}
    return {**rates, "env_fraction": round(measure_env_fraction(learners["ours"]), 2)}


def format_cells(row):
    ratios = [f"{row['ours'] / row[peer]:.1f}×" if peer in row else "" for peer in ("PPO", "SBX")]
    return [f"{row['ours']:,}", *ratios, f"{row['env_fraction']:.0%}"]


if __name__ == "__main__":
    args = parse_options(__doc__, tasks=list(TASKS), settings=list(SETTINGS), rounds=3)
    cases = [{"task": task, "settings": settings} for settings in args.settings for task in args.tasks]
    results = run_missing_cases(
        partial(measure_task, round_count=args.rounds), cases, args.results / "throughput.jsonl"
    )
    for settings in args.settings:
        rows = [[row["task"], *format_cells(row)] for row in results if row["settings"] == settings]
        print_table([settings, "steps per second", "PPO (at least 4×)", "SBX (at least 2×)", "time in the env"], rows)
