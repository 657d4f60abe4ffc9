"""Score a saved model or, without one, the three-link policy that ships with the package.

python examples/score_saved.py [runs/links_3/seed_0/policy.zip]
"""

import sys

from sb3_pendulum import SeparateClipPPO, evaluate_swingup, load_pretrained

model = SeparateClipPPO.load(sys.argv[1]) if len(sys.argv) > 1 else load_pretrained(links=3)
print(evaluate_swingup(model))
