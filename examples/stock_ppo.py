"""Stock SB3 PPO on one link, through as_vec_env.

python examples/stock_ppo.py [STEPS]
"""

import sys

import gymnasium as gym
from stable_baselines3 import PPO

from sb3_pendulum import as_vec_env, evaluate_swingup

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000

env = as_vec_env(gym.make_vec("CartPoleSwingup-v0", num_envs=32, links=1))
model = PPO("MlpPolicy", env, n_steps=256, batch_size=512, gamma=0.995, ent_coef=0.01, seed=0, device="cpu")
print(evaluate_swingup(model.learn(steps, progress_bar=True), links=1))
