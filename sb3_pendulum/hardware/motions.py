"""The agents that move a homed rig without a trained controller: an excitation's player, and a pump for the chain."""

from dataclasses import replace

import numpy as np

from sb3_pendulum.control.drive_limiter import DriveLimiter
from sb3_pendulum.hardware.serial_plant import SerialPlant
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.state import State
from sb3_pendulum.sysid.excitation_feedback import Excitation, compute_feedback_gains

#: Homing has verified the feedback's sign, and has left the chain swinging. So the error limit starts at this fraction
#: of the position limit.
_MIN_ERROR_FRACTION = 0.15
#: The pump uses this fraction of the acceleration that the rig allows at the chain's fundamental frequency.
_PUMP_ACCELERATION_FRACTION = 0.4
#: The pump saturates at this rate of the links, in multiples of that frequency.
_SATURATION_RATE = 0.1
#: The natural frequency at which the reference returns to the middle, in multiples of the chain's.
_CENTERING_FREQUENCY = 0.4
#: The reference brakes so as to stay within this fraction of the position limit.
_MAX_REFERENCE_FRACTION = 0.55


class ExcitationPlayer:
    """An `Agent` that plays `excitation` on `plant`, which has just homed."""

    def __init__(self, excitation: Excitation, plant: SerialPlant) -> None:
        rig = excitation.rig
        min_limit = _MIN_ERROR_FRACTION * PendulumDynamics(rig).base.position_limit / abs(rig.position_scale)
        self._excitation = replace(excitation, error_limits=np.maximum(excitation.error_limits, min_limit))
        self._plant = plant
        self._step = 0
        self._position = plant.read_sensors()[0, 0]
        self._command = 0.0

    def compute_action(self, inputs: np.ndarray) -> np.ndarray:
        speed = (inputs[0, 0] - self._position) / self._plant.measured_period
        self._position = inputs[0, 0]
        self._command = self._excitation.compute_command(self._step, self._position, speed, self._command)
        self._step += 1
        return np.array([self._command / self._excitation.rig.max_command])


class SwingPump:
    """An `Agent` that changes the energy of the chain on `plant`, and keeps the base near the middle.

    The base follows a reference whose acceleration is in phase with the links' motion, so the rig's masses and friction
    need to be known only roughly.

    Attributes:
        direction: 1 to add energy, -1 to remove it, and 0 to hold the base still.
        energy: The links' energy at the latest step, from 0 at hanging rest to 2 upright.
    """

    def __init__(self, plant: SerialPlant) -> None:
        self._plant = plant
        self._dynamics = dynamics = PendulumDynamics(plant.rig)
        self._modes = ModalAnalysis(plant.rig, goal=-np.ones(plant.rig.links))
        self._gains = compute_feedback_gains(dynamics)
        self._limiter = DriveLimiter(dynamics)
        self._max_acceleration = _PUMP_ACCELERATION_FRACTION * min(dynamics.acceleration_limits.values())
        self._position = self._speed = self._action = self._phase = 0.0
        self.direction = 1
        self.energy = 0.0

    def compute_action(self, inputs: np.ndarray) -> np.ndarray:
        rig, state = self._plant.rig, self._plant.state
        self.energy = self._modes.compute_excess_energy(state).item()
        # An acceleration a of the base changes the energy in proportion to -a times this.
        rate = (self._modes.potential @ (state.cos * state.angular_velocities)).item()
        acceleration = self._advance_reference(rate)
        speed = state.base_velocity.item()
        feedback = self._gains.position * (self._position - state.base_position.item())
        feedback += self._gains.speed * (self._speed - speed)
        action = np.clip(self._compute_feedforward(state, acceleration) + feedback / rig.max_command, -1, 1)
        self._action = self._limiter.limit_command(action, speed, self._action, 1.0)
        return np.array([rig.motor_sign * self._action])

    def _compute_feedforward(self, state: State, acceleration: float) -> float:
        """The action for this `acceleration` of the reference. The links' reaction would move a light base off it."""
        positions, velocities = np.split(np.repeat(state.to_vectors(), 2, axis=1), 2)
        positions[0] = self._position
        velocities[0] = self._speed
        unpowered, full = self._dynamics.compute_accelerations(positions, velocities, np.array([[0.0, 1.0]]))[0]
        return float((acceleration - unpowered) / (full - unpowered))

    def _advance_reference(self, rate: float) -> float:
        """Advance the reference by one period, and return its acceleration."""
        frequency = self._dynamics.fundamental_frequency
        centering_frequency = _CENTERING_FREQUENCY * frequency
        self._phase += frequency * self._plant.period
        # Dry friction may hold the chain at rest, where `rate` is 0. So the first oscillation is open loop.
        demand = np.cos(self._phase) if self._phase < 2 * np.pi else np.tanh(rate / (_SATURATION_RATE * frequency))
        acceleration = -self.direction * self._max_acceleration * demand
        stop_position = self._position + self._speed * abs(self._speed) / (2 * self._max_acceleration)
        if abs(stop_position) > _MAX_REFERENCE_FRACTION * self._dynamics.base.position_limit:
            acceleration = -np.sign(stop_position) * self._max_acceleration
        acceleration -= centering_frequency * (centering_frequency * self._position + 2 * self._speed)
        self._speed += acceleration * self._plant.period
        self._position += self._speed * self._plant.period
        return float(acceleration)
