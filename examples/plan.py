"""Plan a swing-up and track it: the classical baseline. Nothing is learned.

python examples/plan.py [LINKS]
"""

import sys

from sb3_pendulum import evaluate_swingup, plan_swingup

plan = plan_swingup(links=int(sys.argv[1]) if len(sys.argv) > 1 else 8)
print(evaluate_swingup(plan))
