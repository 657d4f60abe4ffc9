"""Detection of a stall that x does not show, because it is a step count."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import compute_reading_stds
from sb3_pendulum.model.state import Array

#: The rate of both stages of the filter, in units of the fundamental frequency. Its response to a step peaks at 1/e.
_FILTER_RATE = 6
#: The threshold for its output is the root of a sum of squares. Two are for backlash and errors of the model: a
#: constant, and a fraction of the links' centripetal acceleration.
_MIN_SPEED_ERROR = 0.1  # m/s
_CENTRIPETAL_FRACTION = 0.2
#: The others are for jitter, as a fraction of the speeds, and for the readings' noise.
_JITTER_FRACTION = 0.45
_NOISE_STDS = 10
#: A step is too large for a stall beyond these multiples of the base's speed and of the threshold, added in squares.
_MAX_STEP_SPEEDS = 1.5
_MAX_STEP_THRESHOLDS = 4
#: The rig is at rest while the threshold is within this factor of its least value.
_REST_FACTOR = 1.02
#: No stall is reported for this many time constants of the filter after rest, or after a step that is too large.
_HOLDOFF_TIME_CONSTANTS = 5


class StallState(NamedTuple):
    """The two stages of the filter, and the seconds for which no stall is reported."""

    first_stage: Array
    second_stage: Array
    holdoff_time: Array


class StallDetector:
    """Finds a step in the first link's rate that x does not explain, but that a sudden stop of the base would.

    A stall has such a step at its start and at its end. So has a knock, but that finds the rig at rest, and so has a
    slip, but that is larger. All speeds are the rates that they cause in the first link.

    Args:
        dynamics: Of the rig.
        max_coupling: The magnitude of that rate per speed of the base, when the chain hangs.
    """

    row_counts = StallState(1, 1, 1)

    def __init__(self, dynamics: PendulumDynamics, max_coupling: float) -> None:
        rig = dynamics.rig
        filter_rate = _FILTER_RATE * dynamics.fundamental_frequency
        self._period = rig.period
        self._gain = -np.expm1(-filter_rate * rig.period)
        self._holdoff_time = _HOLDOFF_TIME_CONSTANTS / filter_rate
        self._centripetal_weight = (_CENTRIPETAL_FRACTION / filter_rate) ** 2
        position_std, angle_std = compute_reading_stds(rig)[:2]
        noise = _NOISE_STDS * np.hypot(max_coupling * position_std, angle_std) * self._gain / rig.period
        self._min_squared_threshold = (_MIN_SPEED_ERROR / dynamics.base.lever_arm * max_coupling) ** 2 + noise**2

    def detect_stall(
        self, previous: StallState, rate_step: Array, base_speed: Array, squared_rates: Array
    ) -> tuple[StallState, Array]:
        """The next state, and whether the base has stalled. `squared_rates` is the sum over the links."""
        first_stage = (1 - self._gain) * previous.first_stage + rate_step
        second_stage = (1 - self._gain) * previous.second_stage + self._gain * first_stage
        squared_speed = base_speed**2
        jitter = (_JITTER_FRACTION**2 * self._gain) * (squared_rates + squared_speed)
        squared_threshold = self._min_squared_threshold + jitter + self._centripetal_weight * squared_rates**2
        is_at_rest = squared_threshold < _REST_FACTOR**2 * self._min_squared_threshold
        is_too_large = rate_step**2 > _MAX_STEP_SPEEDS**2 * squared_speed + _MAX_STEP_THRESHOLDS**2 * squared_threshold
        holdoff_time = np.where(is_at_rest | is_too_large, self._holdoff_time, previous.holdoff_time - self._period)
        has_step = np.minimum(second_stage**2, squared_speed) > squared_threshold
        return StallState(first_stage, second_stage, holdoff_time), has_step & (holdoff_time < 0)
