"""The speed baseline: a conventional env, with one `mj_step` call per env, and stock PPO on it."""

import math

import gymnasium as gym
import mujoco
import numpy as np
import torch
from common import time_call
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

#: The reference recipe, in the arguments that both stock PPO and SBX's PPO take.
REFERENCE_ARGUMENTS = {
    "n_steps": 256,
    "batch_size": 512,
    "n_epochs": 10,
    "gamma": 0.999,
    "gae_lambda": 0.98,
    "ent_coef": 0.01,
}
#: The steps in one rollout of 32 envs.
ROLLOUT_SIZE = 8192


class BaselineEnv(gym.Env):
    """The task in plain Python floats, for speed: a slow baseline would inflate every ratio."""

    def __init__(self, links=3, physics_steps=5):
        link = '<joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 .4" size=".025" mass=".1"/>'
        self.model = mujoco.MjModel.from_xml_string(f"""
            <mujoco>
              <option timestep="{0.01 / physics_steps}" integrator="RK4">
                <flag contact="disable" constraint="disable"/>
              </option>
              <worldbody><body>
                <joint name="rail" type="slide" axis="1 0 0"/><geom size=".1" mass=".5"/>
                <body>{link}{f'<body pos="0 0 .4">{link}' * (links - 1)}{"</body>" * links}
              </body></worldbody>
              <actuator><motor joint="rail" gear="10" ctrlrange="-1 1"/></actuator>
            </mujoco>""")
        self.data = mujoco.MjData(self.model)
        self.links = links
        self.physics_steps = physics_steps
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2 + 4 * links,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        if rng.random() < 0.25:
            angles = np.radians(rng.uniform(-2, 2, self.links))
            rates = rng.uniform(-0.2, 0.2, self.links)
        else:
            angles = np.radians(180 + rng.uniform(-5, 5) + rng.uniform(-1, 1, self.links))
            rates = rng.normal(0, 0.01, self.links)
        self.data.qpos[:] = [rng.normal(0, 0.01), *np.diff(angles, prepend=0)]
        self.data.qvel[:] = [rng.normal(0, 0.01), *np.diff(rates, prepend=0)]
        self.angles = angles.tolist()
        self.rotations = [0.0] * self.links
        self.step_count = 0
        return self._read_state()[0], {}

    def step(self, action):
        self.data.ctrl[0] = action[0]
        mujoco.mj_step(self.model, self.data, self.physics_steps)
        self.step_count += 1
        observation, x, v, min_cos, max_rate = self._read_state()
        error = (math.acos(min_cos) / math.radians(10)) ** 4 + 4 * max_rate**2 + 4 * v**2 + (x / 1.5) ** 2
        is_off_rail = abs(x) >= 2.3
        reward = 0.025 * (1 + min_cos) + 0.95 / (1 + error) - is_off_rail
        return observation, reward, is_off_rail or max(self.rotations) >= 4 * math.pi, self.step_count >= 1500, {}

    def _read_state(self):
        x, *hinge_angles = self.data.qpos.tolist()
        v, *hinge_rates = self.data.qvel.tolist()
        angle = rate = 0.0
        cos = []
        sin = []
        rates = []
        budgets = []
        for i in range(self.links):
            angle += hinge_angles[i]
            rate += hinge_rates[i]
            self.rotations[i] += abs(angle - self.angles[i])
            self.angles[i] = angle
            cos.append(math.cos(angle))
            sin.append(math.sin(angle))
            rates.append(rate / 4.952272)
            budgets.append(max(0.0, 1 - self.rotations[i] / (4 * math.pi)))
        observation = np.array([x / 2.4, v / 1.980909, *cos, *sin, *rates, *budgets], np.float32)
        return observation, x, v, min(cos), max(map(abs, rates)) * 4.952272


def create_baseline_envs(count, links=3, physics_steps=5):
    return DummyVecEnv([lambda: BaselineEnv(links, physics_steps)] * count)


def create_stock_ppo(env, algorithm=PPO, **arguments):
    torch.set_num_threads(1)
    return algorithm(
        "MlpPolicy", env, policy_kwargs={"net_arch": [128, 128]}, device="cpu", **REFERENCE_ARGUMENTS, **arguments
    )


def measure_throughput(model, update_count=5):
    """Return the training steps per second, after one update as a warm-up."""
    model.learn(ROLLOUT_SIZE)
    step_count = update_count * ROLLOUT_SIZE
    return step_count / time_call(lambda: model.learn(step_count, reset_num_timesteps=False))[1]
