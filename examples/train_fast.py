"""Train with the fast recipe, then use the result as any SB3 model on the plain env.

python examples/train_fast.py [LINKS]
"""

import sys

import gymnasium as gym

from sb3_pendulum import train_swingup

links = int(sys.argv[1]) if len(sys.argv) > 1 else 3
model = train_swingup(links=links, seed=0)

env = gym.make("CartPoleSwingup-v0", links=links, upright_starts=0)
observation, _ = env.reset(seed=0)
total, done = 0.0, False
while not done:
    action, _ = model.predict(observation, deterministic=True)
    observation, reward, terminated, truncated, _ = env.step(action)
    total, done = total + reward, terminated or truncated
print(f"trained in {model.num_timesteps:,} steps; one episode's return: {total:.0f} of 1500")
