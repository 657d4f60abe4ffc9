"""sb3-contrib's TQC on one link, through as_vec_env.

python examples/tqc.py [STEPS]
"""

import sys

import gymnasium as gym
import torch
from sb3_contrib import TQC

from sb3_pendulum import as_vec_env, evaluate_swingup

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 240_000
torch.set_num_threads(1)

# Holding each action for 40 ms makes the swing easier to find. The score is still taken at 100 Hz.
env = as_vec_env(gym.make_vec("CartPoleSwingup-v0", num_envs=16, links=1, period=0.04, max_episode_steps=200))
networks = {"net_arch": [64, 64], "n_quantiles": 10}
model = TQC(
    "MlpPolicy",
    env,
    learning_rate=2e-3,
    gamma=0.98,
    tau=0.02,
    learning_starts=2000,
    top_quantiles_to_drop_per_net=1,
    policy_kwargs=networks,
    seed=0,
    device="cpu",
)
print(evaluate_swingup(model.learn(steps, progress_bar=True), links=1))
