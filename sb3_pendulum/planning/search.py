"""Trajectories between two equilibria, from random initial guesses. Only some of them can be tracked."""

from collections.abc import Iterator

import numpy as np
import scipy  # its subpackages load on first use, and most trainings do not plan

from sb3_pendulum.model.actuator import count_steps
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import State
from sb3_pendulum.planning.multiple_shooting import MultipleShooting
from sb3_pendulum.planning.tvlqr import Trajectory, compute_tvlqr
from sb3_pendulum.tasks.base import TERMINAL_POSITION_FRACTION
from sb3_pendulum.tasks.swingup import ROTATION_BUDGET

#: The largest cumulative rotation of a trajectory for the plain swing-up task, in rad.
MAX_SWINGUP_ROTATION = 0.95 * ROTATION_BUDGET
#: The optimizer aims for this fraction of the largest rotation.
_ROTATION_MARGIN = 0.95
#: The fractions of the drive's limits and of the task's position limit that a trajectory may use.
_MAX_DRIVE_FRACTION = 0.97
_MAX_POSITION_FRACTION = 0.9

#: On the default rig, a trajectory lasts 1 s and this long per link, up to the longest that the score allows.
_SECONDS_PER_LINK = 0.8
_MAX_SECONDS = 7.5
#: Each failed attempt lengthens the next by this factor. A short chain may exceed `_MAX_SECONDS`, up to the second.
_DURATION_GROWTH = 1.06
_MAX_DURATION_FACTOR = 1.6
#: The optimizer's step on the default rig. From `_LONG_CHAIN_LINK_COUNT` links, faster modes need a shorter one.
_LONG_CHAIN_LINK_COUNT = 6
_STEP_SECONDS = 0.02
_LONG_CHAIN_STEP_SECONDS = 0.015
_MAX_STEP_FACTOR = 1.5

#: The ranges of a guess: when the links start and stop turning, as fractions of the duration, and the oscillation
#: before that, as a multiple of the fundamental frequency and in rad.
_TURN_START_RANGE = (0.45, 0.7)
_TURN_END_RANGE = (0.85, 1.0)
_FREQUENCY_RANGE = (0.7, 1.1)
_AMPLITUDE_RANGE = (0.5, 1.5)
#: The probability that each link turns in a direction of its own, for a goal with a link down.
_MIXED_DIRECTION_PROBABILITY = 0.3
_ZERO_TOLERANCE = 1e-6


def generate_trajectories(
    rig: Rig,
    origin: np.ndarray,
    goal: np.ndarray,
    period: float,
    rng: np.random.Generator,
    max_rotation: float = np.inf,
) -> Iterator[Trajectory | None]:
    """An infinite sequence of attempts: a trajectory within the rig's limits, or None where an attempt fails.

    Args:
        rig: The rig.
        origin: The first equilibrium: +1 for each link that points up, and -1 for each that points down.
        goal: The last equilibrium.
        period: The seconds from one node of the result to the next.
        rng: The source of the initial guesses.
        max_rotation: The largest cumulative rotation of a link.
    """
    dynamics = PendulumDynamics(rig)
    duration = min(1 + _SECONDS_PER_LINK * rig.links, _MAX_SECONDS) * rig.time_scale
    duration *= dynamics.swingup_duration_factor**2
    max_duration = _MAX_SECONDS * rig.time_scale
    step = _LONG_CHAIN_STEP_SECONDS
    if rig.links < _LONG_CHAIN_LINK_COUNT:
        max_duration = max(max_duration, _MAX_DURATION_FACTOR * duration)
        step = _STEP_SECONDS
    step *= min(rig.time_scale, _MAX_STEP_FACTOR)
    while True:
        step_count = round(min(duration, max_duration) / step)
        optimizer = MultipleShooting(dynamics, step_count, step, _ROTATION_MARGIN * max_rotation)
        nodes = optimizer.optimize_nodes(_sample_guess(dynamics, origin, goal, step_count, step, rng))
        trajectory = None if nodes is None else compute_tvlqr(dynamics, _resample_nodes(nodes, step, period), period)
        if trajectory is not None and trajectory.travel <= max_rotation and _is_within_limits(dynamics, trajectory):
            yield trajectory
        else:
            duration *= _DURATION_GROWTH
            yield None


def create_balance_trajectory(rig: Rig, goal: np.ndarray, period: float) -> Trajectory | None:
    """The trajectory of one node, at the equilibrium `goal`."""
    return compute_tvlqr(PendulumDynamics(rig), np.r_[0, np.pi * (goal < 0), np.zeros(rig.links + 2)][None], period)


def _sample_guess(
    dynamics: PendulumDynamics,
    origin: np.ndarray,
    goal: np.ndarray,
    step_count: int,
    step: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The hanging links oscillate together with increasing amplitude, and then each link turns smoothly to its goal."""
    n = len(origin)
    fractions = np.linspace(0, 1, step_count + 1)[:, None]
    turn_start = rng.uniform(*_TURN_START_RANGE)
    turn = np.clip((fractions - turn_start) / (rng.uniform(*_TURN_END_RANGE) - turn_start), 0, 1)
    turn = turn**2 * (3 - 2 * turn)
    directions = np.full(n, rng.choice([-1, 1]))
    if rng.random() < _MIXED_DIRECTION_PROBABILITY and (goal < 0).any():
        directions *= rng.choice([-1, 1], n)
    frequency = dynamics.fundamental_frequency * rng.uniform(*_FREQUENCY_RANGE)
    phases = frequency * step * step_count * (fractions - turn_start)
    envelope = rng.uniform(*_AMPLITUDE_RANGE) * np.minimum(fractions / turn_start, 1) * (1 - turn)
    oscillation = envelope * np.sin(phases) * (origin < 0)
    angles = np.pi * (origin < 0) + directions * (np.pi * turn * (origin != goal) + oscillation)
    nodes = np.zeros((step_count + 1, 2 * n + 3))
    nodes[:, 1 : 1 + n] = angles
    nodes[1:-1, 2 + n : -1] = (angles[2:] - angles[:-2]) / (2 * step)
    return nodes


def _resample_nodes(nodes: np.ndarray, step: float, period: float) -> np.ndarray:
    """The same motion with nodes that are `period` apart."""
    times = step * np.arange(len(nodes))
    new_times = period * np.arange(count_steps(times[-1], period) + 1)
    states = scipy.interpolate.CubicSpline(times, nodes[:, :-1])(np.minimum(new_times, times[-1]))
    # An action is located at the middle of its step.
    actions = np.interp(new_times + period / 2, times[:-1] + step / 2, nodes[:-1, -1])
    states[-1] = np.where(np.abs(nodes[-1, :-1]) < _ZERO_TOLERANCE, 0, nodes[-1, :-1])
    actions[-1] = 0
    return np.column_stack([states, actions])


def _is_within_limits(dynamics: PendulumDynamics, trajectory: Trajectory) -> bool:
    state = State.from_vectors(trajectory.states.T)
    max_position = _MAX_POSITION_FRACTION * TERMINAL_POSITION_FRACTION * dynamics.base.position_limit
    return bool(
        np.abs(trajectory.actions).max() < _MAX_DRIVE_FRACTION
        and np.abs(state.base_position).max() < max_position
        and np.abs(state.base_velocity).max() < _MAX_DRIVE_FRACTION * dynamics.speed_limit
    )
