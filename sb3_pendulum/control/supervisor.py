"""The controller's modes, and the transitions between them."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.modal_analysis import ModalAnalysis, compute_capturability
from sb3_pendulum.model.state import Array, State

#: The cosine of 14°. A chain is near its goal if every link is within that angle of it.
NEAR_GOAL_COS = 0.97
#: The cosine of 60°. A balanced chain has fallen if a link is beyond that angle.
_FALLEN_COS = 0.5
_MIN_BALANCE_CAPTURABILITY = 0.7
#: The timeout of a swing on the default rig, and its factor for a global policy.
_SWINGUP_TIMEOUT_SECONDS = 7.0
_GLOBAL_TIMEOUT_FACTOR = 3
#: A single link with imperfections is swung up again at once after a fall, which uses this fraction of the timeout.
_FALL_TIMEOUT_FRACTION = 0.2
#: The bounds of hanging rest: x as a fraction of its limit, sin θ, v in units of sqrt(g L), and ω of sqrt(g / L).
_REST_POSITION = 0.08
_REST_SIN = 0.12
_REST_VELOCITY = 0.05
_REST_RATE = 0.12
#: A longer chain's swing is more sensitive, so the bound on ω is at most this over the number of links.
_REST_TOTAL_RATE = 0.18
#: Those bounds widen quadratically with the time spent damping, by this fraction at the timeout.
_REST_RELAXATION = 0.72
#: The test move accelerates the base with this many g, beyond any friction and dead band, but at most with this action.
_TEST_ACCELERATION_G = 0.3
_MAX_TEST_ACTION = 0.8
#: Each quarter of the move lasts this many radians of the chain's slowest oscillation.
_TEST_QUARTER_PHASE = 0.5
#: It gives up after this many timeouts away from the goal. Time near the goal counts back this many times as fast.
_GIVE_UP_TIMEOUT_COUNT = 8
_SUCCESS_WEIGHT = 5


class Mode(IntEnum):
    """Which law gives the action. The values are ordered, and are stored as floats."""

    #: A small open-loop move, in which `ResponseMonitor` finds a part that is reversed or does not respond.
    TEST = -1
    #: The damper brings the chain to hanging rest.
    DAMP = 0
    #: The policy moves the chain towards the goal.
    SWING_UP = 1
    #: The policy has reached the goal, so leaving it counts as a fall. A global policy never enters this mode.
    BALANCE = 2


class SupervisorState(NamedTuple):
    """The supervisor's memory.

    Attributes:
        mode: A `Mode`.
        timer: The seconds in the present attempt, or since the last one.
        goal: That of the previous step, or None for a policy without goals.
        failure_time: For hardware, the seconds away from the goal that success has not made up for.
    """

    mode: Array
    timer: Array
    goal: Array | None
    failure_time: Array = None


class HardwareStatus(NamedTuple):
    """Whether the zeros are known well enough for a swing, and whether the monitor requests the test move."""

    is_calibrated: Array
    needs_test: Array


class Supervisor:
    """Switches between the policy and the damper.

    | from | to | when |
    | --- | --- | --- |
    | any | SWING_UP | the first step, if near the goal. For a global policy: the first step, or a new goal |
    | DAMP | SWING_UP | the chain hangs at rest |
    | SWING_UP | BALANCE | the chain is near the goal and capturable |
    | BALANCE | DAMP | the chain has fallen. A single link with imperfections returns to SWING_UP instead |
    | SWING_UP, BALANCE | DAMP | the timer passes the timeout |

    With a `HardwareStatus`, a swing also waits for the calibration, and there are two more:

    | from | to | when |
    | --- | --- | --- |
    | any | TEST | the monitor requests it. The first step, unless the policy can act at once |
    | TEST | DAMP | the move has ended |

    The transitions are masks and not branches, so that they can be traced.

    Args:
        dynamics: Of the rig.
        is_global: Whether the policy reaches its goal from any state.
        min_timeout: A lower bound on the timeout of a swing, in seconds.
    """

    def __init__(self, dynamics: PendulumDynamics, is_global: bool, min_timeout: float = 0.0) -> None:
        rig, base = dynamics.rig, dynamics.base
        self._modes = ModalAnalysis(rig)
        self._period = rig.period
        self._is_global = is_global
        self._has_imperfections = bool(get_standard_imperfections(rig))
        self._retries_after_fall = rig.links == 1 and self._has_imperfections
        timeout = _SWINGUP_TIMEOUT_SECONDS * rig.time_scale * dynamics.swingup_duration_factor**2
        self._timeout = max(timeout, min_timeout)
        if is_global:
            self._timeout *= _GLOBAL_TIMEOUT_FACTOR
        quarter_steps = max(1, round(_TEST_QUARTER_PHASE / (dynamics.fundamental_frequency * rig.period)))
        self._test_quarter = quarter_steps * rig.period
        test_effort = _TEST_ACCELERATION_G * base.gravity * dynamics.total_inertia + dynamics.base_dry_friction
        test_action = test_effort / dynamics.max_effort + get_standard_imperfections(rig).dead_band
        self._test_action = min(test_action, _MAX_TEST_ACTION)
        frequency = self._modes.frequency_scale
        rest_bounds = [
            _REST_POSITION * base.position_limit,
            _REST_SIN,
            _REST_VELOCITY * frequency * base.length_scale,
            min(_REST_RATE, _REST_TOTAL_RATE / rig.links) * frequency,
        ]
        self._rest_scale = 1 / np.repeat(rest_bounds, [1, rig.links] * 2)[:, None]

    def update_mode(
        self,
        previous: SupervisorState,
        state: State,
        goal: Array | None,
        is_first_step: Array,
        hardware: HardwareStatus | None = None,
    ) -> tuple[SupervisorState, Array]:
        """The supervisor's next state, and where the policy gives the action."""
        was_active = previous.mode > Mode.DAMP + 0.5
        min_cos = (state.cos if goal is None else state.cos * goal).min(0)[None]
        is_near_goal = min_cos > NEAR_GOAL_COS
        # The timer runs backwards near the goal, so a chain that only passes through the goal still times out.
        timer = np.maximum(previous.timer + np.where(was_active & is_near_goal, -self._period, self._period), 0.0)
        has_failed = timer > self._timeout

        if self._is_global:
            restarts = is_first_step
            if goal is not None:
                restarts = restarts | (abs(goal - previous.goal).max(0)[None] > 0.5)
            active_mode = float(Mode.SWING_UP)
        else:
            restarts = is_first_step & is_near_goal
            is_capturable = (
                compute_capturability(min_cos, self._modes.project_state(state)) > _MIN_BALANCE_CAPTURABILITY
            )
            is_balancing = (previous.mode > Mode.SWING_UP + 0.5) | (is_near_goal & is_capturable)
            has_fallen = is_balancing & (min_cos < _FALLEN_COS)
            if self._retries_after_fall:
                timer = timer + _FALL_TIMEOUT_FRACTION * self._timeout * has_fallen
                is_balancing = is_balancing & ~has_fallen
            else:
                has_failed = has_failed | has_fallen
            active_mode = np.where(is_balancing & was_active, float(Mode.BALANCE), float(Mode.SWING_UP))

        is_ready = ~was_active & self._is_at_rest(state, timer)
        activates = restarts | (is_ready if hardware is None else is_ready & hardware.is_calibrated)
        is_active = activates | (was_active & ~has_failed)
        mode = np.where(is_active, active_mode, float(Mode.DAMP))
        timer = np.where(activates | (was_active & has_failed), 0.0, timer)
        if hardware is None:
            return SupervisorState(mode, timer, goal), is_active

        continues_test = (previous.mode < Mode.TEST + 0.5) & (
            previous.timer < 4 * self._test_quarter - 1.5 * self._period
        )
        tests_first = ~is_near_goal
        # With imperfections, a swing-up fails repeatedly without the zeros, so it always starts from hanging rest.
        if self._is_global and (goal is not None or not self._has_imperfections):
            # The policy acts at once in any pose but the hanging one, which gives the zeros.
            tests_first = tests_first & (state.cos.max(0)[None] < 0)
        is_testing = continues_test | hardware.needs_test | (is_first_step & tests_first)
        failure_change = np.where(is_near_goal, -_SUCCESS_WEIGHT * self._period, self._period)
        return SupervisorState(
            np.where(is_testing, float(Mode.TEST), mode),
            np.where(is_testing, (previous.timer + self._period) * continues_test, timer),
            goal,
            np.maximum(previous.failure_time + failure_change, 0.0),
        ), is_active & ~is_testing

    def insert_test_move(self, action: Array, state: SupervisorState) -> Array:
        """`action`, or in the mode TEST one whose quarters have the signs +, -, -, +. That leaves the base at rest."""
        is_middle = abs(state.timer + self._period / 2 - 2 * self._test_quarter) < self._test_quarter
        return np.where(state.mode < Mode.TEST + 0.5, np.where(is_middle, -1.0, 1.0) * self._test_action, action)

    def has_given_up(self, state: SupervisorState) -> Array:
        return state.failure_time > _GIVE_UP_TIMEOUT_COUNT * self._timeout

    def _is_at_rest(self, state: State, timer: Array) -> Array:
        values = np.concatenate([state.base_position, state.sin, state.base_velocity, state.angular_velocities])
        threshold = 1 + timer**2 * (_REST_RELAXATION / self._timeout**2)
        return ((abs(values) * self._rest_scale).max(0)[None] < threshold) & (state.cos.max(0)[None] < 0)
