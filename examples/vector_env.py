"""The vector env by itself, under random actions. This imports no torch."""

import time

import gymnasium as gym

envs = gym.make_vec("sb3_pendulum:CartPoleSwingup-v0", num_envs=1024, links=3, threads=2)
envs.reset(seed=0)
steps, ended, began = 300, 0, time.perf_counter()
for _ in range(steps):
    observations, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
    ended += (terminated | truncated).sum()
print(f"{steps * envs.num_envs / (time.perf_counter() - began):,.0f} steps a second; {ended} episodes ended")
envs.close()
