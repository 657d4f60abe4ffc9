"""One policy for every move between equilibria, and the table of those moves.

python examples/equilibria.py [LINKS]
"""

import sys

from sb3_pendulum import evaluate_equilibria, train_equilibria

model = train_equilibria(links=int(sys.argv[1]) if len(sys.argv) > 1 else 3, seed=0)
print(evaluate_equilibria(model))
