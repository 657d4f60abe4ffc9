"""The prediction error of a fitted rig on held-out stretches, on the simulator that training uses."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.imperfections import Imperfections
from sb3_pendulum.model.rig import CONTROLLER_KEYS, Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.imperfect_plant import ImperfectPlant
from sb3_pendulum.sysid.equations import WINDOW_STRIDE, RecordedMotion
from sb3_pendulum.sysid.parameters import FitModel
from sb3_pendulum.sysid.resampling import MARGIN_POINTS

#: The grid points in one simulated period, each of which is one integrator step.
_DECIMATION = 2
#: The periods of commands that pass through the delay and the lag before a stretch starts.
_HISTORY_PERIODS = MARGIN_POINTS // _DECIMATION - 1
#: A stretch ends where it has amplified an error in its initial state this many times.
_MAX_AMPLIFICATION = 20
_MIN_SCORED_POINTS = 12
_STATE_ITERATIONS = 3
_FINITE_DIFFERENCE_STEP = 1e-5
#: A step of the initial state is scaled down to this change of an angle, within which the linearization holds.
_MAX_ANGLE_STEP = 0.2  # rad
#: The tolerance of an RMS error is this fraction of the motion's standard deviation, plus a multiple of the noise's.
_MOTION_TOLERANCE = 0.1
_NOISE_TOLERANCE = 8
#: The tolerance of a driven x has these two further terms, and that of an angle on a driven base the third.
_X_MOTION_TOLERANCE = 0.1
_X_ABSOLUTE_TOLERANCE = 2e-3  # m
_DRIVEN_ANGLE_TOLERANCE = 0.02  # rad


class Stretch(NamedTuple):
    """A held-out part of a recording, after the fitted calibration.

    Attributes:
        log_index: The recording's index, from 0.
        times: The seconds since its first sample.
        positions: `[x, θ…]`, with one column for each of `times`.
        is_driven: Whether the base is simulated from its commands. Otherwise it replays its recorded motion.
    """

    log_index: int
    times: np.ndarray
    positions: np.ndarray
    is_driven: bool


class Validation(NamedTuple):
    """The model on held-out stretches. Each is simulated open loop, from a state fitted on its first third.

    Unstable motion, such as balancing, is scored only until it has amplified an error in that state 20 times.

    Attributes:
        angle_error: The RMS error of all angles, in rad.
        x_error: The RMS error of the base's position where it was driven, in its SI unit. It is 0 if it never was.
        seconds: The duration of the longest stretch.
        explained: Whether the errors are small relative to the motion and the noise.
        stretches: The held-out stretches.
        simulated: The simulated counterpart of each one's `positions`.
    """

    angle_error: float
    x_error: float
    seconds: float
    explained: bool
    stretches: list[Stretch]
    simulated: list[np.ndarray]


def validate_model(
    motion: RecordedMotion, model: FitModel, held_out: Sequence[np.ndarray], has_commands: np.ndarray
) -> Validation:
    """`held_out` has the windows of each stretch, and all have equally many.

    The base is simulated in the windows of the mask `has_commands`, and otherwise replays its recorded motion.
    """
    kinematics = motion.compute_kinematics(model)
    positions = np.vstack([kinematics.motor[0], kinematics.positions[1:]])
    velocities = np.vstack([kinematics.motor[1], kinematics.velocities[1:]])
    period = _DECIMATION * motion.step * model.clock_scale
    offsets = np.arange(0, WINDOW_STRIDE * (len(held_out[0]) - 1) + 1, _DECIMATION)
    stretches, simulated = [], []
    for is_driven in (False, True):
        windows = [stretch[0] for stretch in held_out if has_commands[stretch[0]] == is_driven]
        if not windows:
            continue
        points = motion.centres[windows, None] + offsets
        action_points = points[:, :1] + _DECIMATION * np.arange(-_HISTORY_PERIODS, len(offsets) - 1)
        rig = _create_simulated_rig(model.rig, period, is_driven)
        if is_driven:
            # With this delay, each action is the mean over the grid step that starts at its point.
            grid_actions = motion.compute_actions(model, delay=-motion.step * model.clock_scale / 2)
            actions = grid_actions[action_points[..., None] + np.arange(_DECIMATION)].mean(axis=-1)
        else:
            speed_changes = velocities[0, action_points + _DECIMATION] - velocities[0, action_points]
            actions = speed_changes / period / rig.max_command
        recorded = positions[:, points].swapaxes(0, 1)
        states = np.vstack([positions[:, points[:, 0]], velocities[:, points[:, 0]]]).T
        rollouts = _predict_positions(rig, actions, states, recorded)
        for window, expected, rollout in zip(windows, recorded, rollouts, strict=True):
            point_count = rollout.shape[1]
            times = motion.times[window] + motion.step * offsets[:point_count]
            stretches.append(Stretch(int(motion.log_indices[window]), times, expected[:, :point_count], is_driven))
            simulated.append(rollout)
    errors = [rollout - stretch.positions for stretch, rollout in zip(stretches, simulated, strict=True)]
    x_errors = [error[0] for error, stretch in zip(errors, stretches, strict=True) if stretch.is_driven]
    return Validation(
        angle_error=float(_compute_rms(np.hstack(errors)[1:])),
        x_error=float(_compute_rms(np.hstack(x_errors))) if x_errors else 0.0,
        seconds=max(float(np.ptp(stretch.times)) for stretch in stretches),
        explained=_is_within_tolerance(stretches, errors, create_base_joint(model.rig).lever_arm),
        stretches=stretches,
        simulated=simulated,
    )


def _create_simulated_rig(rig: Rig, period: float, is_driven: bool) -> Rig:
    """`rig` for corrected signals. A base that is not driven gets an ideal drive, which replays its motion."""
    changes = dict.fromkeys([key for key in CONTROLLER_KEYS if key != "backlash"]) | {"control_rate": 1 / period}
    if not is_driven:
        ideal_drive = {"drive": "acceleration", "max_acceleration": rig.get_limits("max_acceleration")[1]}
        changes |= ideal_drive | dict.fromkeys(["max_speed", "drive_lag", "action_delay"])
    return rig.updated(**changes)


def _predict_positions(rig: Rig, actions: np.ndarray, states: np.ndarray, recorded: np.ndarray) -> list[np.ndarray]:
    """Fit each row of `states` to the first third of its horizon, and simulate that horizon."""
    coordinate_count, point_count = recorded.shape[1:]
    rollouts, sensitivities = _linearize_rollouts(rig, actions, states, point_count)
    amplifications = np.abs(sensitivities[:, 1:, :, 1:coordinate_count]).max(axis=(1, 3))
    is_scored = np.logical_and.accumulate(amplifications < _MAX_AMPLIFICATION, axis=1)
    horizons = np.maximum(is_scored.sum(axis=1), _MIN_SCORED_POINTS)
    prefix_length = horizons.max() // 3
    # An error of x counts as the angle that it subtends on a link.
    coordinate_weights = np.r_[1 / create_base_joint(rig).length_scale, np.ones(rig.links)][:, None]
    weights = (np.arange(prefix_length) < horizons[:, None, None] // 3) * coordinate_weights
    for iteration in range(_STATE_ITERATIONS):
        if iteration:
            rollouts, sensitivities = _linearize_rollouts(rig, actions, states, prefix_length)
        errors = weights * (rollouts[..., :prefix_length] - recorded[..., :prefix_length])
        jacobians = (weights[..., None] * sensitivities[:, :, :prefix_length]).reshape(len(states), -1, states.shape[1])
        steps = (np.linalg.pinv(jacobians, rcond=1e-4) @ errors.reshape(len(states), -1, 1))[..., 0]
        angle_steps = np.abs(steps[:, 1:coordinate_count]).max(axis=1, keepdims=True)
        states = states - steps / np.maximum(angle_steps / _MAX_ANGLE_STEP, 1)
    rollouts = _simulate_positions(rig, actions, states, point_count)
    return [rollout[:, :horizon] for rollout, horizon in zip(rollouts, horizons, strict=True)]


def _linearize_rollouts(
    rig: Rig, actions: np.ndarray, states: np.ndarray, point_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rollouts, and along a further axis their derivatives with respect to `states`."""
    size = states.shape[1]
    perturbed = states + _FINITE_DIFFERENCE_STEP * np.eye(size + 1, size, -1)[:, None]
    rollouts = _simulate_positions(rig, np.tile(actions, (size + 1, 1)), perturbed.reshape(-1, size), point_count)
    rollouts = rollouts.reshape(size + 1, len(states), *rollouts.shape[1:])
    return rollouts[0], np.moveaxis(rollouts[1:] - rollouts[0], 0, -1) / _FINITE_DIFFERENCE_STEP


def _simulate_positions(rig: Rig, actions: np.ndarray, states: np.ndarray, point_count: int) -> np.ndarray:
    """`[x, θ…]` for each row of `states` and of `actions`, shaped `(rows, 1 + links, point_count)`."""
    count = len(states)
    rigs = RigBatch.from_rigs([rig] * count)
    with closing(ImperfectPlant(rig, rigs, [Imperfections()] * count, np.random.default_rng(0), _DECIMATION)) as plant:
        plant.reset_states(np.arange(count), states)
        plant.fill_action_history(actions.T[:_HISTORY_PERIODS])
        positions = [plant.state.positions]
        for column in actions.T[_HISTORY_PERIODS : _HISTORY_PERIODS + point_count - 1]:
            plant.apply_action(column)
            positions.append(plant.state.positions)
    return np.transpose(positions)


def _is_within_tolerance(stretches: list[Stretch], errors: list[np.ndarray], lever_arm: float) -> bool:
    """Test the median over the stretches, because chaos can make one diverge even with an exact model."""
    is_driven = np.array([stretch.is_driven for stretch in stretches])
    # The fourth difference removes smooth motion, and multiplies the variance of white noise by 70.
    noise_stds = [_compute_rms(np.diff(stretch.positions, 4), axis=1) / np.sqrt(70) for stretch in stretches]
    motion_stds = np.array([stretch.positions.std(axis=1) for stretch in stretches])
    tolerances = _MOTION_TOLERANCE * motion_stds + _NOISE_TOLERANCE * np.median(noise_stds, axis=0)
    tolerances[:, 0] += _X_MOTION_TOLERANCE * motion_stds[:, 0] + _X_ABSOLUTE_TOLERANCE / lever_arm
    tolerances[is_driven, 1:] += _DRIVEN_ANGLE_TOLERANCE
    ratios = np.array([_compute_rms(error, axis=1) for error in errors]) / tolerances
    x_ratio = np.median(ratios[is_driven, 0]) if is_driven.any() else 0.0
    return bool(max(np.median(ratios[:, 1:], axis=0).max(), x_ratio) < 1)


def _compute_rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=axis))
