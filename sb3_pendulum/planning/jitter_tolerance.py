"""Feedback gains that tolerate the jitter of a real control loop, and the choice of a trajectory that tolerates it.

Jitter makes all estimated velocities wrong by one random factor. In the fastest part of a swing, the LQR's gains
amplify that error until the drive saturates. The gains here minimize the same cost, but for the estimated state.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.estimator import Estimator
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.planning.discrete_dynamics import DiscreteDynamics
from sb3_pendulum.planning.tvlqr import Trajectory, compute_weights
from sb3_pendulum.sim.plant import count_fine_substeps

#: Planning takes far less time than a check, so only the best of this many trajectories is checked.
CANDIDATE_COUNT = 5
#: White noise stands for the errors of the model, and keeps the gains from ignoring a real deviation. These are the
#: variances of the action, of the velocities' change and of the first state, relative to the inverse LQR weights.
_ACTION_VARIANCE = 1e-3
_VELOCITY_VARIANCE = 1e-5
_INITIAL_VARIANCE = 3e-5
_ITERATION_COUNT = 6
#: Each iteration moves the gains by this fraction of the way to their optimum for the previous covariances.
_STEP_FRACTION = 0.5


class TunedTrajectory(NamedTuple):
    """`saturation_risk` is the RMS of the action's standard deviation, as a fraction of the drive's reserve."""

    trajectory: Trajectory
    saturation_risk: float


def select_jitter_tolerant(rig: Rig, attempts: Iterator[Trajectory | None]) -> Iterator[Trajectory | None]:
    """Of each `CANDIDATE_COUNT` attempts, the tuned one of least risk, or None if all have failed."""
    dynamics = PendulumDynamics(rig)
    for candidates in batched(attempts, CANDIDATE_COUNT, strict=False):
        tuned = [tune_gains(dynamics, trajectory) for trajectory in candidates if trajectory is not None]
        yield min(tuned, key=lambda each: each.saturation_risk).trajectory if tuned else None


def tune_gains(dynamics: PendulumDynamics, trajectory: Trajectory) -> TunedTrajectory:
    """`trajectory` with gains for the rig's standard jitter. Its cost matrices and its last gains stay the LQR's."""
    model = _ErrorModel(dynamics, trajectory)
    gains = trajectory.gains
    for _ in range(_ITERATION_COUNT):
        gains = model.improve_gains(gains)
    relative_stds = model.compute_action_stds(gains) / (1 - abs(trajectory.actions))
    return TunedTrajectory(replace(trajectory, gains=gains), float(np.sqrt(np.mean(relative_stds**2))))


class _ErrorModel:
    """The linear dynamics of z, which is the deviation from `trajectory` and the estimated velocities' relative error.

    At node k, the next z is `a[k] z + b[k] u` plus noise, and the action's deviation u is `-gains[k] c[k] z`.
    """

    def __init__(self, dynamics: PendulumDynamics, trajectory: Trajectory) -> None:
        rig, period, states = dynamics.rig, trajectory.period, trajectory.states
        node_count, size = states.shape
        discrete = DiscreteDynamics(dynamics, node_count, period, count_fine_substeps(period))
        jacobians = discrete.compute_jacobians(np.column_stack([states, trajectory.actions]))
        # The estimator passes the error of each period through a low-pass filter.
        pole = np.exp(-Estimator(dynamics).bandwidth[1:].mean() * period)
        is_velocity = np.arange(size) >= size // 2
        self._a = np.pad(jacobians[..., :-1], [(0, 0), (0, 1), (0, 1)])
        self._a[:, -1, -1] = pole
        self._b = np.pad(jacobians[..., -1], [(0, 0), (0, 1)])
        self._c = np.dstack([np.tile(np.eye(size), (node_count, 1, 1)), states * is_velocity])

        q, self._r = compute_weights(dynamics, period)
        self._q = np.pad(q, (0, 1))
        self._final_value = np.pad(trajectory.values[-1], (0, 1))
        duration = self._r * dynamics.action_scale**2
        scales = np.r_[duration / np.diag(q), 0]
        # An error in the time between two nodes also moves the state along the trajectory.
        timing_effects = np.column_stack([np.diff(states, axis=0, append=states[-1:]), np.full(node_count, 1 - pole)])
        timing_variance = get_standard_imperfections(rig).jitter ** 2 / 3 * rig.period / period
        self._noise = (
            timing_variance * _compute_outer_products(timing_effects)
            + _ACTION_VARIANCE / self._r * _compute_outer_products(self._b)
            + _VELOCITY_VARIANCE * duration * np.diag(scales * np.r_[is_velocity, 0])
        )
        self._initial_covariance = _INITIAL_VARIANCE * np.diag(scales)

    def compute_action_stds(self, gains: np.ndarray) -> np.ndarray:
        feedback = np.vecmat(gains, self._c)
        return np.sqrt(np.vecdot(feedback, np.matvec(self._compute_covariances(gains), feedback)))

    def improve_gains(self, gains: np.ndarray) -> np.ndarray:
        """One backward pass. A node's optimum applies the optimal feedback of z to the regression of z on `c z`."""
        cross_covariances = self._c @ self._compute_covariances(gains)
        regressions = np.linalg.solve(cross_covariances @ self._c.mT, cross_covariances)
        gains = gains.copy()
        p = self._final_value
        for k in reversed(range(len(gains) - 1)):
            pb = p @ self._b[k]
            optimum = regressions[k] @ (pb @ self._a[k]) / (self._r + self._b[k] @ pb)
            gains[k] += _STEP_FRACTION * (optimum - gains[k])
            feedback = gains[k] @ self._c[k]
            closed_loop = self._a[k] - np.outer(self._b[k], feedback)
            p = self._q + self._r * np.outer(feedback, feedback) + closed_loop.T @ p @ closed_loop
        return gains

    def _compute_covariances(self, gains: np.ndarray) -> np.ndarray:
        """The covariance of z at each node."""
        closed_loops = self._a - self._b[:, :, None] * np.vecmat(gains, self._c)[:, None]
        covariances = [self._initial_covariance]
        for closed_loop, noise in zip(closed_loops[:-1], self._noise[:-1], strict=True):
            covariances.append(closed_loop @ covariances[-1] @ closed_loop.T + noise)
        return np.array(covariances)


def _compute_outer_products(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, :, None] * vectors[:, None]
