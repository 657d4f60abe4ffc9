"""The residuals of the equations of motion on recorded segments, averaged over short windows.

A residual is a recorded acceleration minus the model's. No motion is simulated, so balancing is as usable as a swing.
The links' equations take the base's motion as recorded, so an error of the drive does not reach them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.ndimage import maximum_filter1d, minimum_filter1d
from scipy.signal import lfilter
from scipy.signal.windows import hann

from sb3_pendulum.model.actuator import LagFilter
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import to_joint_coordinates, to_world_coordinates
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.parameters import FitModel
from sb3_pendulum.sysid.raw_signals import apply_backlash, correct_angles, correct_commands
from sb3_pendulum.sysid.resampling import MARGIN_POINTS, Segment, differentiate_signals, to_world_increments

#: The grid points between the centres of two windows.
WINDOW_STRIDE = 12
#: The grid points on each side of a window's centre. The drive's are fewer, so that its lag shows.
_LINK_HALF_WIDTH = 24
_DRIVE_HALF_WIDTH = 12
#: A window has motion if a reading changes by this much among this many neighbouring windows.
_MIN_ANGLE_CHANGE = 0.004  # rad
_MIN_POSITION_CHANGE = 5e-4  # m
_MOTION_WINDOW_COUNT = 5
#: A hinge's dry friction changes its sign over this range of speed.
_HINGE_STICTION_SPEED = 0.05  # rad/s
#: A base that is slower than its dry friction could stop within this time may be stuck.
_STOPPING_SECONDS = 0.005
#: The drive's equation does not hold above this fraction of its speed limit.
_MAX_SPEED_FRACTION = 0.97


class Kinematics(NamedTuple):
    """The corrected motion, with one column per grid point.

    Attributes:
        positions: `[x, θ…]`, with x at the first hinge.
        velocities: Their first derivative.
        accelerations: Their second derivative.
        motor: The position, velocity and acceleration of the motor's side of the backlash.
    """

    positions: np.ndarray
    velocities: np.ndarray
    accelerations: np.ndarray
    motor: np.ndarray


class RecordedMotion:
    """`segments` end to end, and their windows. Residuals have a row for the drive and then one for each hinge.

    Attributes:
        centres: The grid point in the middle of each window.
        segment_indices: The segment of each window.
        log_indices: Its log.
        times: The time of its centre in that log.
        is_driven: Whether it has commands.
        is_base_moving: Whether x changes in it.
        is_moving: Whether any reading does.
    """

    def __init__(self, segments: list[Segment], rig: Rig) -> None:
        self.segments = segments
        self.step = segments[0].step
        self._readings = np.hstack([segment.readings for segment in segments])
        lengths = [len(segment) for segment in segments]
        starts = np.cumsum([0, *lengths[:-1]])
        log_indices = np.array([segment.log_index for segment in segments])
        self._point_log_indices = log_indices.repeat(lengths)
        self._commands = np.concatenate([segment.commands for segment in segments])
        command_times = [
            start * self.step + np.minimum(segment.command_times, len(segment) * self.step)
            for start, segment in zip(starts, segments, strict=True)
        ]
        self._command_times = np.concatenate([*command_times, [sum(lengths) * self.step]])
        grid_times = self.step * np.arange(sum(lengths))
        self._raw_actions = np.interp(grid_times, self._command_times[:-1], self._commands) / rig.max_command

        offsets = [np.arange(MARGIN_POINTS, length - MARGIN_POINTS, WINDOW_STRIDE) for length in lengths]
        self.segment_indices = indices = np.arange(len(segments)).repeat(list(map(len, offsets)))
        self.centres = starts[indices] + np.concatenate(offsets)
        self.log_indices = log_indices[indices]
        self.times = np.array([segment.start_time for segment in segments])[indices]
        self.times += self.step * np.concatenate(offsets)
        self.is_driven = np.array([segment.is_driven for segment in segments])[indices]
        self._link_windows = self._create_windows(_LINK_HALF_WIDTH)
        self._drive_windows = self._create_windows(_DRIVE_HALF_WIDTH)
        self.is_base_moving, self.is_moving = self._find_motion(rig)
        # A finite difference changes one parameter at a time, so most stages repeat.
        self._get_joint_motion = lru_cache(4 * rig.links)(self._compute_joint_motion)
        self._get_base_motion = lru_cache(8)(self._compute_base_motion)

    def clear_caches(self) -> None:
        self._get_joint_motion.cache_clear()
        self._get_base_motion.cache_clear()

    def _create_windows(self, half_width: int) -> sparse.csr_array:
        kernel = hann(2 * half_width + 1) / half_width
        columns = self.centres[:, None] + np.arange(-half_width, half_width + 1)
        row_starts = len(kernel) * np.arange(len(columns) + 1)
        shape = len(columns), self._readings.shape[1]
        return sparse.csr_array((np.tile(kernel, len(columns)), columns.ravel(), row_starts), shape)

    def _find_motion(self, rig: Rig) -> tuple[np.ndarray, np.ndarray]:
        means = np.abs([rig.position_scale, *rig.angle_scale])[:, None] * self.average_windows(self._readings)
        parts = np.split(means, 1 + np.flatnonzero(np.diff(self.segment_indices)), axis=1)
        size = _MOTION_WINDOW_COUNT
        changes = np.hstack([maximum_filter1d(part, size) - minimum_filter1d(part, size) for part in parts])
        is_base_moving = changes[0] > _MIN_POSITION_CHANGE / create_base_joint(rig).lever_arm
        return is_base_moving, is_base_moving | (changes[1:] > _MIN_ANGLE_CHANGE).any(axis=0)

    def average_windows(self, signals: np.ndarray) -> np.ndarray:
        """The mean of each row of `signals` in each window of the links."""
        return np.array([self._link_windows @ row for row in signals])

    def measure_commanded_acceleration(self, rig: Rig) -> float:
        """The RMS acceleration, in raw units, that the commands would give the base without friction."""
        actions = self._raw_actions[self.centres[self.is_driven & self.is_base_moving]]
        dynamics = PendulumDynamics(rig)
        rms_action = np.linalg.norm(actions) / np.sqrt(max(len(actions), 1))
        return float(rms_action * dynamics.max_effort / dynamics.total_inertia / abs(rig.position_scale))

    def compute_kinematics(self, model: FitModel) -> Kinematics:
        rig = model.rig
        step = self.step * model.clock_scale
        play = rig.backlash / create_base_joint(rig).lever_arm
        joints = [
            self._get_joint_motion(i, rig.angle_scale[i], rig.angle_eccentricity[i], zeros.tobytes(), step)
            for i, zeros in enumerate(model.raw_zeros.T)
        ]
        base_arguments = rig.position_scale, rig.position_zero, rig.motor_sign * model.belt_give, model.belt_width, step
        hinge = self._get_base_motion(*base_arguments, play)
        readings, rates, accelerations = np.stack([hinge, *joints], axis=1)
        return Kinematics(
            to_world_coordinates(readings),
            to_world_increments(rates),
            to_world_increments(accelerations),
            self._get_base_motion(*base_arguments, 0.0),
        )

    def _compute_joint_motion(
        self, link: int, scale: float, eccentricity: float, zero_bytes: bytes, step: float
    ) -> np.ndarray:
        raw_angles = self._readings[1 + link] - np.frombuffer(zero_bytes)[self._point_log_indices]
        return _stack_derivatives(correct_angles(scale * raw_angles, eccentricity), step)

    def _compute_base_motion(
        self, scale: float, zero: float, give: float, give_width: float, step: float, play: float
    ) -> np.ndarray:
        positions = scale * (self._readings[0] - zero) - give * np.tanh(self._raw_actions / give_width)
        return _stack_derivatives(apply_backlash(positions, play), step)

    def compute_actions(self, model: FitModel, delay: float = 0.0) -> np.ndarray:
        """The mean effective action over the grid step around each point, as it is `delay` seconds later."""
        actions = correct_commands(self._commands, model.rig) / model.rig.max_command
        integrals = np.r_[0, np.cumsum(actions * np.diff(self._command_times))]
        edges = self.step * (np.arange(self._readings.shape[1] + 1) - 0.5) - delay / model.clock_scale
        return np.diff(np.interp(edges, self._command_times, integrals)) / self.step

    def compute_link_terms(self, model: FitModel, motion: Kinematics) -> tuple[np.ndarray, np.ndarray]:
        """The hinges' residuals in raw units, and at each grid point the effort that the links take from the base."""
        rig = model.rig
        accelerations, reactions = _solve_link_equations(PendulumDynamics(rig), motion)
        residuals = to_joint_coordinates(self.average_windows(motion.accelerations - accelerations))[1:]
        return residuals * model.clock_scale**2 / np.abs(rig.angle_scale)[:, None], reactions

    def compute_drive_residuals(self, model: FitModel, motion: Kinematics, reactions: np.ndarray) -> np.ndarray:
        """The base's residuals in raw units. They are meaningful only in the windows of `select_drive_windows`."""
        rig = model.rig
        dynamics = PendulumDynamics(rig)
        actions = self.compute_actions(model, rig.action_delay)
        if rig.drive_lag:
            lag = LagFilter.from_time_constant(rig.drive_lag, self.step * model.clock_scale)
            _, actions = lag.filter_action(lfilter([0, 1 - lag.decay], [1, -lag.decay], actions), actions)
        efforts = dynamics.max_effort * actions
        gain = np.exp(model.effort_gain)
        # Friction and inertia are fitted relative to the given effort, so only the links' share shows the gain.
        efforts = gain * efforts if rig.drive == "acceleration" else efforts - reactions / gain
        # Dividing by the inertia that ẍ meets keeps the noise of ẍ from favouring any parameters.
        inertia = dynamics.base_inertia + _compute_link_share(dynamics) / gain
        positions, velocities, accelerations = motion.motor
        efforts -= dynamics.base_damping * velocities + dynamics.base_inertia * accelerations
        if stiffness := dynamics.base.stiffness:
            efforts -= stiffness * positions
        if friction := dynamics.base_dry_friction:
            efforts -= np.clip(efforts + inertia / _STOPPING_SECONDS * velocities, -friction, friction)
        return self._drive_windows @ efforts * -(model.clock_scale**2 / inertia / abs(rig.position_scale))

    def compute_residuals(self, model: FitModel) -> np.ndarray:
        motion = self.compute_kinematics(model)
        link_residuals, reactions = self.compute_link_terms(model, motion)
        return np.vstack([self.compute_drive_residuals(model, motion, reactions), link_residuals])

    def select_drive_windows(self, model: FitModel) -> np.ndarray:
        """A mask of the windows that have commands, and in which the drive is not at its speed limit."""
        speeds = np.abs(self.compute_kinematics(model).motor[1])
        is_saturated = speeds > _MAX_SPEED_FRACTION * PendulumDynamics(model.rig).speed_limit
        return self.is_driven & (self._drive_windows @ is_saturated == 0)


def _stack_derivatives(values: np.ndarray, step: float) -> np.ndarray:
    return np.array([values, differentiate_signals(values, 1, step), differentiate_signals(values, 2, step)])


def _compute_link_share(dynamics: PendulumDynamics) -> float:
    """The inertia that freely hanging links add to the base."""
    couplings = dynamics.inertia[0, 1:]
    link_inertia = dynamics.total_inertia - dynamics.base_inertia
    return link_inertia - couplings @ np.linalg.solve(dynamics.inertia[1:, 1:], couplings)


def _solve_link_equations(dynamics: PendulumDynamics, motion: Kinematics) -> tuple[np.ndarray, np.ndarray]:
    """`[ẍ, θ̈…]` under the recorded ẍ, and the effort on the base that accelerates the links so."""
    rig = dynamics.rig
    velocities = motion.velocities
    weights = rig.gravity * np.r_[0, dynamics.moments][:, None]
    inertia = dynamics.inertia.copy()
    inertia[0, 0] -= dynamics.base_inertia
    mass_matrix, forces = dynamics.base.compute_rigid_body_terms(inertia, motion.positions, velocities, weights)
    hinge_rates = to_joint_coordinates(velocities)[1:]
    damping, dry_friction, drag = np.array([rig.hinge_damping, rig.hinge_dry_friction, rig.link_drag])[..., None]
    torques = damping * hinge_rates + dry_friction * np.clip(hinge_rates / _HINGE_STICTION_SPEED, -1, 1)
    torques[:-1] -= torques[1:].copy()
    torques += drag * velocities[1:] * np.abs(velocities[1:])
    base_accelerations = motion.accelerations[0]
    link_forces = forces[1:] - torques - mass_matrix[1:, 0] * base_accelerations
    accelerations = np.vstack([base_accelerations, _solve_in_place(mass_matrix[1:, 1:], link_forces)])
    reactions = (mass_matrix[0] * accelerations).sum(axis=0) - forces[0]
    # `forces` includes the base's spring, which belongs to the drive's equation.
    return accelerations, reactions - dynamics.base.stiffness * motion.positions[0]


def _solve_in_place(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Gaussian elimination of the positive definite systems along the last axis. LAPACK takes ten times as long."""
    size = len(vectors)
    for i in range(size - 1):
        factors = matrices[i + 1 :, i] / matrices[i, i]
        matrices[i + 1 :, i + 1 :] -= factors[:, None] * matrices[i, i + 1 :]
        vectors[i + 1 :] -= factors * vectors[i]
    for i in reversed(range(size)):
        vectors[i] /= matrices[i, i]
        vectors[:i] -= matrices[:i, i] * vectors[i]
    return vectors
