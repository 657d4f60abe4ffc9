"""Train three links with SeparateClipPPO's defaults, then score and record the policy. This takes about four minutes.

python examples/train_reference.py [STEPS]
"""

import sys

import gymnasium as gym

from sb3_pendulum import SeparateClipPPO, evaluate_swingup, record_video

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000_000

env = gym.make("CartPoleSwingup-v0", links=3)
model = SeparateClipPPO("MlpPolicy", env, seed=0).learn(steps, progress_bar=True)
model.save("three_links.zip")
print(evaluate_swingup(model))
print(record_video(model, "three_links.mp4"))
