"""`run_closed_loop`, on a plant and an agent that use none of the package's simulation."""

import numpy as np
import pytest

from sb3_pendulum.evaluation.closed_loop import run_closed_loop
from sb3_pendulum.model.state import State


class IntegratorPlant:
    """A `Plant` whose position, initially 1, changes by each action."""

    def __init__(self, period=0.1):
        self.period = period
        self.position = 1.0
        self.actions = []

    @property
    def state(self):
        return State(np.array([[self.position], [0.0]]), np.zeros((2, 1)))

    def read_sensors(self):
        return np.array([[self.position]])

    def apply_action(self, actions):
        self.actions.append(actions.item())
        self.position += actions.item()


class ProportionalAgent:
    """An `Agent` that halves the position of an `IntegratorPlant` in each step."""

    def compute_action(self, inputs):
        return -0.5 * inputs[0]


def test_run_closed_loop_observes_state_after_each_action():
    plant = IntegratorPlant()
    samples = []

    def record_sample(time, observed_plant):
        samples.append((time, observed_plant.state.base_position.item()))

    run_closed_loop(ProportionalAgent(), plant, [record_sample], timeout=0.3)
    assert plant.actions == [-0.5, -0.25, -0.125]
    np.testing.assert_allclose(samples, [(0.1, 0.5), (0.2, 0.25), (0.3, 0.125)])


# In floating point, 3 × 0.3 is less than 0.9 and 3 × 0.1 is greater than 0.3.
@pytest.mark.parametrize(
    ("period", "timeout", "expected_step_count"), [(0.3, 0.9, 3), (0.1, 0.3, 3), (0.1, 0.31, 4), (0.01, 15, 1500)]
)
def test_run_closed_loop_stops_at_timeout(period, timeout, expected_step_count):
    plant = IntegratorPlant(period)
    run_closed_loop(ProportionalAgent(), plant, [], timeout)
    assert len(plant.actions) == expected_step_count


def test_run_closed_loop_stops_when_observer_returns_true():
    plant = IntegratorPlant()
    run_closed_loop(ProportionalAgent(), plant, [lambda _, observed: observed.position < 0.1], timeout=10)
    assert plant.position == 1 / 16


def test_run_closed_loop_calls_all_observers_in_order_including_last_step():
    calls = []

    def create_observer(name, stop_time=np.inf):
        def record_call(time, _):
            calls.append((name, time))
            return time >= stop_time

        return record_call

    observers = [create_observer("first", stop_time=2), create_observer("second")]
    run_closed_loop(ProportionalAgent(), IntegratorPlant(period=1), observers, timeout=10)
    assert calls == [("first", 1), ("second", 1), ("first", 2), ("second", 2)]
