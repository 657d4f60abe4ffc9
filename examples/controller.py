"""The loop that a real rig runs, with the env in place of the hardware. It starts in the middle of a fall."""

import gymnasium as gym
import numpy as np

from sb3_pendulum import Controller, load_pretrained

controller = Controller(load_pretrained(links=2))
rig = gym.make("CartPoleSwingup-v0", rig=controller.rig, physics_steps=5).unwrapped
rig.reset(options={"state": [0.5, 1.0, -2.0, 0, 3, -3]})
for _ in range(round(20 * controller.rig.control_rate)):
    x, *angles = rig.state[:3]
    # Encoders give each hinge's own angle, and 0 when the chain hangs.
    command = controller.step([x, *np.diff(angles, prepend=np.pi)])
    rig.step([command / controller.rig.max_command])
print("upright after 20 s:", bool(np.cos(rig.state[1:3]).min() > 0.99))
