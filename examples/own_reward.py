"""Train for a reward of your own: a swing that needs less energy.

python examples/own_reward.py [LINKS] [SEED] [REWARD_SCHEDULES]
"""

import sys

import gymnasium as gym
import numpy as np

from sb3_pendulum import evaluate_swingup, train_swingup

links = int(sys.argv[1]) if len(sys.argv) > 1 else 2
seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
reward_schedules = float(sys.argv[3]) if len(sys.argv) > 3 else 1.5


def compute_reward(state, action):
    return state.task_reward - 20 * action**2


def compute_step_energy(state, action):
    """F² dt in N² s, to which the heat in a motor's winding is proportional."""
    return (10 * action) ** 2 * 0.01


def measure_energy(model):
    """The mean energy of 20 episodes from hanging. The envs take a reward too, so they can add it up."""
    envs = gym.make_vec("CartPoleSwingup-v0", 20, links=links, upright_starts=0, reward=compute_step_energy)
    observations, _ = envs.reset(seed=0)
    energies = np.zeros(envs.num_envs)
    for _ in range(envs.max_episode_steps):
        observations, step_energies, *_ = envs.step(model.predict(observations, deterministic=True)[0])
        energies += step_energies
    return energies.mean()


energies = {}
own_settings = {"reward": compute_reward, "reward_schedules": reward_schedules}
for name, settings in (("default", {}), ("own reward", own_settings)):
    model = train_swingup(links=links, seed=seed, **settings)
    energies[name] = measure_energy(model)
    print(f"{name}: {energies[name]:.1f} N² s, {evaluate_swingup(model).summary()}")
print(f"the own reward needs {energies['own reward'] / energies['default']:.0%} of the energy")
