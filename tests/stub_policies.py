"""Policies with a known behaviour, for the tests of scores and acceptance checks."""

import numpy as np

from sb3_pendulum import load_pretrained


class ExpiringPolicy:
    """The pretrained one-link policy, with an offset of 1 from `expiry_step`. Its recurrent state counts the steps."""

    def __init__(self, expiry_step):
        self._policy = load_pretrained(1)
        self._expiry_step = expiry_step

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic
        assert episode_start.all() == (state is None)
        step_count = (state or 0) + 1
        offset = 1 if step_count >= self._expiry_step else 0
        return self._policy.predict(observation, deterministic=True)[0] + offset, step_count


class ZeroPolicy:
    """Gives the action 0 for any observation."""

    def predict(self, observation, **_):
        return np.zeros((len(observation), 1)), None
