"""Q-learning on CartPole with its defaults and with its plain rule, and SARSA against Q-learning on the cliff.

python examples/classics.py [STEPS]
"""

import sys

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pendulum import QLearning, Sarsa

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000

for plain in (False, True):
    model = QLearning("TabularPolicy", "CartPole-v0", plain=plain, seed=0).learn(steps)
    print(f"CartPole-v0, {plain=}: {evaluate_policy(model, model.get_env(), n_eval_episodes=100)[0]:.1f} of 200")

for algorithm in (QLearning, Sarsa):
    cliff = gym.make("CliffWalking-v1", max_episode_steps=200)
    model = algorithm("TabularPolicy", cliff, epsilon=0.1, gamma=1.0, seed=0).learn(steps // 10)
    print(f"CliffWalking, {algorithm.__name__}: its path earns {evaluate_policy(model, model.get_env(), 1)[0]:.0f}")
