"""The time to a solved policy, against other learners. Needs `sbx-rl`, `rltools`, a C++ compiler and a system BLAS.

Each peer gets the parts of the fast recipe that it supports: long training steps, shaped rewards, features and
schedules. It is scored repeatedly while it learns. Its time includes neither those scores nor compilation. Three sets
of settings run on `TUNING_SEED` for each peer and link count, and the fastest is reported on seeds from 0.
"""

import math
import os
import time
from itertools import product

import gymnasium as gym
import mujoco
import numpy as np
import torch
from baseline import BaselineEnv
from common import MIN_HELD_COUNT, format_column, group_rows, parse_options, print_table, run_missing_cases, time_call
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_pendulum import FastRecipe, Rig, evaluate_swingup, train_swingup
from sb3_pendulum.evaluation.score import SwingupEvaluation, create_swingup_scenario

#: For each link count: a peer's timeout, and the training steps over which its noise and learning rate decay.
TIMEOUT_SECONDS = {1: 10, 2: 15, 3: 25}
SCHEDULE_STEPS = {1: 150_000, 2: 500_000, 3: 1_200_000}
TUNING_SEED = 100
#: The step budget of a peer. The timer ends its training before that.
MAX_STEP_COUNT = 10**9

SB3_SETTINGS = [
    {"num_envs": 256, "batch_size": 512, "n_epochs": 3, "width": 48, "learning_rate": 4e-3, "schedule_factor": 1.0},
    {"num_envs": 128, "batch_size": 512, "n_epochs": 4, "width": 32, "learning_rate": 6e-3, "schedule_factor": 0.6},
    {"num_envs": 256, "batch_size": 1024, "n_epochs": 6, "width": 64, "learning_rate": 5e-3, "schedule_factor": 0.6},
]
_SMALL_TANH = {
    f"{network}_{name}": value
    for network in ("ACTOR", "CRITIC")
    for name, value in {"HIDDEN_DIM": 32, "ACTIVATION_FUNCTION": "TANH"}.items()
}
RLTOOLS_SETTINGS = [
    {},
    _SMALL_TANH | {"OPTIMIZER_ALPHA": 4e-3, "ACTION_ENTROPY_COEFFICIENT": 0.0},
    {"N_EPOCHS": 8, "GAMMA": 0.96, "ACTION_ENTROPY_COEFFICIENT": 0.0, "ON_POLICY_RUNNER_STEPS_PER_ENV": 64},
]


class LearningTimer:
    """Times a learner, and scores it whenever its time has grown by a sixth. The time excludes the scores."""

    def __init__(self, links, compute_actions):
        self.links = links
        self.compute_actions = compute_actions
        self.start_time = time.perf_counter()
        self.next_score_seconds = 0.05
        self.result = None

    def predict(self, observations, **_):
        return self.compute_actions(observations), None

    def should_continue(self):
        seconds = time.perf_counter() - self.start_time
        if seconds > self.next_score_seconds:
            timeout = TIMEOUT_SECONDS[self.links]
            has_timed_out = seconds > timeout
            held = evaluate_swingup(self, self.links).held if has_timed_out or self._passes_precheck() else 0
            if held >= MIN_HELD_COUNT or has_timed_out:
                self.result = {"held": held, "seconds": round(seconds, 2)}
            self.start_time = time.perf_counter() - seconds
            self.next_score_seconds = min(seconds * 7 / 6, timeout)
        return self.result is None

    def _passes_precheck(self):
        """Return whether the policy holds 3 of 4 starts with coarse physics, which is faster than the score."""
        scenario = create_swingup_scenario(Rig(self.links), 4, seed=1, physics_steps=1)
        return SwingupEvaluation(scenario).compute_score(self).held >= 3


class FeatureWrapper(VecEnvWrapper):
    """The recipe's env, with the recipe's features as observations."""

    def __init__(self, recipe):
        self._extractor = recipe.make_model(0).policy.features_extractor
        super().__init__(recipe.make_env(), gym.spaces.Box(-np.inf, np.inf, (self._extractor.features_dim,)))

    def compute_features(self, observations):
        return self._extractor.compute_numpy_features(observations.T.copy()).T

    def reset(self):
        return self.compute_features(self.venv.reset())

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        terminal_infos = [infos[i] for i in dones.nonzero()[0]]
        terminal_observations = [info["terminal_observation"] for info in terminal_infos]
        features = self.compute_features(np.vstack([observations, *terminal_observations]))
        for info, terminal_features in zip(terminal_infos, features[self.num_envs :], strict=True):
            info["terminal_observation"] = terminal_features
        return features[: self.num_envs], rewards, dones, infos


class PeerCallback(BaseCallback):
    """Applies the recipe's noise schedule to a peer, and times it."""

    def __init__(self, recipe, env, set_noise):
        super().__init__()
        self.recipe = recipe
        self.env = env
        self.set_noise = set_noise
        self.timer = None
        self.is_running = True

    def _on_rollout_start(self):
        recipe = self.recipe
        fraction = min(self.num_timesteps / recipe.schedule, 1)
        self.set_noise(self.model, math.log(recipe.noise * (recipe.final_noise / recipe.noise) ** fraction))
        # The timer starts after the first update, which includes compilation.
        if self.num_timesteps:
            self.timer = self.timer or LearningTimer(recipe.rig.links, self._compute_actions)
            self.is_running = self.timer.should_continue()

    def _compute_actions(self, observations):
        return self.model.predict(self.env.compute_features(observations), deterministic=True)[0]

    def _on_step(self):
        return self.is_running


def time_sb3_algorithm(algorithm, set_noise, links, seed, variant):
    settings = SB3_SETTINGS[variant]
    recipe = FastRecipe.for_rig(
        Rig(links),
        schedule=round(settings["schedule_factor"] * SCHEDULE_STEPS[links]),
        num_envs=settings["num_envs"],
        noise=0.5,
        final_noise=0.08,
        task_share=0.3,
        upright_spread=0.6,
    )
    env = FeatureWrapper(recipe)

    def compute_learning_rate(progress_remaining):
        return settings["learning_rate"] * max(1 - (1 - progress_remaining) * MAX_STEP_COUNT / recipe.schedule, 1 / 8)

    model = algorithm(
        "MlpPolicy",
        env,
        compute_learning_rate,
        n_steps=16,
        batch_size=settings["batch_size"],
        n_epochs=settings["n_epochs"],
        gamma=recipe.gamma,
        gae_lambda=recipe.gae_lambda,
        policy_kwargs={"net_arch": [settings["width"]] * 2, "ortho_init": True},
        seed=seed,
    )
    callback = PeerCallback(recipe, env, set_noise)
    model.learn(MAX_STEP_COUNT, callback, log_interval=None)
    return callback.timer.result


def time_stock_ppo(*case):
    return time_sb3_algorithm(PPO, lambda model, log_std: model.policy.log_std.data.fill_(log_std), *case)


def time_sbx(*case):
    import jax.numpy as jnp
    import sbx

    def set_noise(model, log_std):
        model.policy.actor_state.params["params"]["log_std"] = jnp.full(1, log_std, jnp.float32)

    return time_sb3_algorithm(sbx.PPO, set_noise, *case)


class ShapedBaselineEnv(BaselineEnv):
    """The baseline env with 50 ms steps and the shaped reward's main terms, for RLtools, which has no vector env."""

    def __init__(self, links):
        super().__init__(links, 1)
        self.model.opt.timestep = 0.05
        self.model.opt.enableflags = mujoco.mjtEnableBit.mjENBL_ENERGY
        self.spec = gym.envs.registration.EnvSpec("ShapedBaseline-v0", max_episode_steps=120)
        self.upright_energy = 9.81 * 0.1 * 0.4 * links**2 / 2

    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        x, v, *cos = observation[: 2 + self.links].tolist()
        max_rate = max(map(abs, observation[2 + 2 * self.links : 2 + 3 * self.links].tolist()))
        energy_error = (
            sum(self.data.energy.tolist()) - (0.5 + 0.1 * self.links) * 1.962 * v * v
        ) / self.upright_energy - 1
        height = 0.5 + 0.3 * min(cos) + 0.2 * sum(cos) / self.links
        rest_term = 0.63 / (1 + (max_rate / 0.95) ** 2) / (1 + (x / 0.65) ** 2)
        shaped = height * (rest_term + 0.37 / (1 + 9 * energy_error**2))
        return observation, 0.2 * (0.3 * reward + 0.7 * shaped), terminated or max_rate > 6, False, info


def time_rltools(links, seed, variant):
    os.environ["RL_TOOLS_DISABLE_MKL"] = "1"
    from rltools import PPO

    rng = np.random.default_rng(seed)

    def make_env():
        env = ShapedBaselineEnv(links)
        env.reset(seed=int(rng.integers(2**31)))
        return env

    settings = {"GAMMA": 0.97, "LAMBDA": 0.85, "N_EPOCHS": 4, "BATCH_SIZE": 256, "OPTIMIZER_ALPHA": 2e-3}
    settings |= {"N_ENVIRONMENTS": 64, "ON_POLICY_RUNNER_STEPS_PER_ENV": 32}
    settings |= {"TOTAL_STEP_LIMIT": MAX_STEP_COUNT, "ACTION_ENTROPY_COEFFICIENT": 0.003} | RLTOOLS_SETTINGS[variant]
    name = f"links_{links}_{variant}"
    state = PPO(make_env, enable_evaluation=False, interface_name=name, **settings).State(seed)
    timer = LearningTimer(links, lambda observations: np.array([state.action(row) for row in observations]))
    while timer.should_continue():
        state.step()
    return timer.result


class TimerCallback(BaseCallback):
    """Times `train_swingup` like a peer, but including its setup and its own acceptance checks."""

    reads_steps = False

    def __init__(self, links):
        super().__init__()
        self.timer = LearningTimer(links, lambda observations: self.model.predict(observations, deterministic=True)[0])
        self.is_running = True

    def _on_rollout_end(self):
        self.is_running = self.timer.should_continue()

    def _on_step(self):
        return self.is_running


def time_fast_recipe(links, seed, variant):
    callback = TimerCallback(links)
    model = train_swingup(links, seed, callback=callback)
    seconds = round(time.perf_counter() - callback.timer.start_time, 2)
    return callback.timer.result or {"held": evaluate_swingup(model).held, "seconds": seconds}


def time_whole_call(links, seed, variant):
    model, seconds = time_call(lambda: train_swingup(links, seed))
    return {"held": evaluate_swingup(model).held, "seconds": round(seconds, 2)}


PEERS = {"SBX": time_sbx, "RLtools": time_rltools, "SB3": time_stock_ppo}
OWN_LEARNERS = {"ours": time_fast_recipe, "ours, the whole call": time_whole_call}


def time_learner(learner, links, seed, variant):
    torch.set_num_threads(1)
    return (OWN_LEARNERS | PEERS)[learner](links, seed, variant)


def select_variants(link_counts, peers, path, job_count):
    """Return the index of the best settings for each link count and peer: solved first, and then fastest."""
    cases = [
        {"learner": peer, "links": links, "seed": TUNING_SEED, "variant": variant}
        for links, peer, variant in product(link_counts, peers, range(len(SB3_SETTINGS)))
    ]
    results = [run for run in run_missing_cases(time_learner, cases, path, job_count) if run["seed"] == TUNING_SEED]
    return {
        key: min(runs, key=lambda run: (-min(run["held"], MIN_HELD_COUNT), run["seconds"]))["variant"]
        for key, runs in group_rows(results, "links", "learner").items()
    }


if __name__ == "__main__":
    args = parse_options(__doc__, links=[1, 2, 3], seeds=list(range(8)), peers=list(PEERS))
    path = args.results / "peers.jsonl"
    variants = select_variants(args.links, args.peers, path, args.jobs)
    cases = [
        {"learner": name, "links": links, "seed": seed, "variant": variants[links, name] if name in PEERS else 0}
        for seed, links, name in product(args.seeds, args.links, [*OWN_LEARNERS, *args.peers])
    ]
    results = [run for run in run_missing_cases(time_learner, cases, path, args.jobs) if run["seed"] < TUNING_SEED]
    groups = group_rows(results, "links", "learner")
    medians = {key: np.median([run["seconds"] for run in runs]) for key, runs in groups.items()}
    rows = [
        [
            *key,
            format_column(runs, "held"),
            format_column(runs, "seconds", ".2f"),
            f"{medians[key] / medians[key[0], 'ours']:.1f}×",
        ]
        for key, runs in groups.items()
    ]
    print_table(["links", "learner", "held of 50", "seconds", "the median against ours (at least 2×)"], rows)
