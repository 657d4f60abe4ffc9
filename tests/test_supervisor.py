"""The transitions between the controller's modes."""

import numpy as np
import pytest

from sb3_pendulum import Rig
from sb3_pendulum.control.supervisor import HardwareStatus, Mode, Supervisor, SupervisorState
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.state import State

RIG = Rig(1)
UPRIGHT_REST = [0, 0, 0, 0]
UPRIGHT_ROTATING = [0, 0, 0, 20]
TILTED = [0, 0.6, 0, 0]
FALLEN = [0, 2, 0, 0]
HANGING_REST = [0, np.pi, 0, 0]
HANGING_ROTATING = [0, np.pi, 0, 3]
HANGING_OFF_CENTER = [1, np.pi, 0, 0]
#: A timer value in seconds that exceeds every timeout.
EXPIRED = 100


def update_supervisor(mode, state, *, timer=1.0, is_first_step=False, is_global=False, goals=None):
    """Return the next mode and timer of one rig. `goals` is the previous goal and the current one."""
    previous_goal, goal = (None, None) if goals is None else np.reshape(goals, (2, 1, 1))
    previous = SupervisorState(np.full((1, 1), float(mode)), np.full((1, 1), timer), previous_goal)
    updated, is_policy_active = Supervisor(PendulumDynamics(RIG), is_global).update_mode(
        previous, State.from_vectors(np.array(state, float)[:, None]), goal, np.full((1, 1), is_first_step)
    )
    next_mode = Mode(updated.mode.item())
    assert is_policy_active.item() == (next_mode is not Mode.DAMP)
    return next_mode, updated.timer.item()


@pytest.mark.parametrize(
    ("mode", "state", "options", "expected"),
    [
        (Mode.DAMP, UPRIGHT_REST, {"is_first_step": True}, Mode.SWING_UP),
        (Mode.DAMP, FALLEN, {"is_first_step": True}, Mode.DAMP),
        (Mode.DAMP, UPRIGHT_REST, {}, Mode.DAMP),
        (Mode.DAMP, HANGING_REST, {}, Mode.SWING_UP),
        (Mode.DAMP, HANGING_ROTATING, {}, Mode.DAMP),
        (Mode.DAMP, HANGING_OFF_CENTER, {}, Mode.DAMP),
        (Mode.DAMP, HANGING_ROTATING, {"timer": EXPIRED}, Mode.SWING_UP),
        (Mode.SWING_UP, FALLEN, {}, Mode.SWING_UP),
        (Mode.SWING_UP, TILTED, {}, Mode.SWING_UP),
        (Mode.SWING_UP, UPRIGHT_ROTATING, {}, Mode.SWING_UP),
        (Mode.SWING_UP, UPRIGHT_REST, {}, Mode.BALANCE),
        (Mode.SWING_UP, FALLEN, {"timer": EXPIRED}, Mode.DAMP),
        (Mode.BALANCE, UPRIGHT_REST, {}, Mode.BALANCE),
        (Mode.BALANCE, TILTED, {}, Mode.BALANCE),
        (Mode.BALANCE, FALLEN, {}, Mode.DAMP),
        (Mode.BALANCE, TILTED, {"timer": EXPIRED}, Mode.DAMP),
    ],
)
def test_update_mode_transitions_for_local_policy(mode, state, options, expected):
    assert update_supervisor(mode, state, **options)[0] is expected


@pytest.mark.parametrize(
    ("mode", "state", "options", "expected"),
    [
        (Mode.DAMP, FALLEN, {"is_first_step": True}, Mode.SWING_UP),
        (Mode.DAMP, FALLEN, {"goals": (1, 1)}, Mode.DAMP),
        (Mode.DAMP, FALLEN, {"goals": (-1, 1)}, Mode.SWING_UP),
        (Mode.DAMP, HANGING_REST, {}, Mode.SWING_UP),
        (Mode.SWING_UP, UPRIGHT_REST, {}, Mode.SWING_UP),
        (Mode.SWING_UP, FALLEN, {"timer": EXPIRED}, Mode.DAMP),
        (Mode.SWING_UP, FALLEN, {"timer": EXPIRED, "goals": (-1, 1)}, Mode.SWING_UP),
    ],
)
def test_update_mode_transitions_for_global_policy(mode, state, options, expected):
    assert update_supervisor(mode, state, is_global=True, **options)[0] is expected


@pytest.mark.parametrize(
    ("mode", "state", "options", "expected"),
    [
        (Mode.SWING_UP, FALLEN, {}, 1 + RIG.period),
        (Mode.DAMP, UPRIGHT_REST, {}, 1 + RIG.period),
        (Mode.BALANCE, UPRIGHT_REST, {}, 1 - RIG.period),
        (Mode.SWING_UP, HANGING_REST, {"is_global": True, "goals": (-1, -1)}, 1 - RIG.period),
        (Mode.BALANCE, UPRIGHT_REST, {"timer": 0.0}, 0),
        (Mode.DAMP, HANGING_REST, {}, 0),
        (Mode.BALANCE, FALLEN, {}, 0),
    ],
)
def test_update_mode_timer_decreases_near_goal_and_resets_on_switch(mode, state, options, expected):
    assert update_supervisor(mode, state, **options)[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("encoder_counts", "goal", "state", "expected"),
    [
        (4096, None, [0, 1, 0, 0], Mode.TEST),
        (4096, None, UPRIGHT_REST, Mode.SWING_UP),
        (4096, np.ones((1, 1)), [0, 1, 0, 0], Mode.SWING_UP),
        (None, None, [0, 1, 0, 0], Mode.SWING_UP),
        (None, None, HANGING_REST, Mode.TEST),
    ],
)
def test_global_swingup_with_imperfections_starts_with_test_move(encoder_counts, goal, state, expected):
    supervisor = Supervisor(PendulumDynamics(RIG.updated(encoder_counts=encoder_counts)), is_global=True)
    zero, false = np.zeros((1, 1)), np.zeros((1, 1), bool)
    previous = SupervisorState(zero, zero, goal, zero)
    state = State.from_vectors(np.array(state, float)[:, None])
    updated, _ = supervisor.update_mode(previous, state, goal, ~false, HardwareStatus(false, false))
    assert updated.mode.item() == expected
