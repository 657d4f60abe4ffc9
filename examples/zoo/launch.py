"""RL Baselines3 Zoo with SeparateClipPPO and the swing-up env. It needs: pip install rl_zoo3

python examples/zoo/launch.py train --algo separate_clip_ppo --env CartPoleSwingup-v0 -conf examples/zoo/swingup.yml
python examples/zoo/launch.py enjoy --algo separate_clip_ppo --env CartPoleSwingup-v0 -f logs --no-render -n 3000
"""

import sys

import rl_zoo3
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

from sb3_pendulum import SeparateClipPPO

rl_zoo3.ALGOS["separate_clip_ppo"] = SeparateClipPPO

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("train", "enjoy"):
        sys.exit(__doc__)
    {"train": train, "enjoy": enjoy}[sys.argv.pop(1)]()
