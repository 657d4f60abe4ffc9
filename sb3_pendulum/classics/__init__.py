"""Five classic CartPole methods as SB3 algorithms. They do not depend on the swing-up task."""

from sb3_pendulum.classics.linear import HillClimbing, RandomSearch
from sb3_pendulum.classics.policies import LinearPolicy, TabularPolicy
from sb3_pendulum.classics.tabular import Fade
from sb3_pendulum.classics.tabular_rules import MonteCarlo, QLearning, Sarsa

__all__ = ["Fade", "HillClimbing", "LinearPolicy", "MonteCarlo", "QLearning", "RandomSearch", "Sarsa", "TabularPolicy"]
