"""Learning rate schedules that restart with each call of `learn`."""

from stable_baselines3.common.utils import LinearSchedule


class FallingRate(LinearSchedule):
    """A learning rate that decays linearly over each call of `learn`, from the initial rate in every call."""


class SettlingRate(FallingRate):
    """A `FallingRate` multiplied by sqrt(steps of this call / total steps of the model, including this call).

    A short call on a trained model therefore has a low learning rate, and a first call starts at the full rate.
    """
