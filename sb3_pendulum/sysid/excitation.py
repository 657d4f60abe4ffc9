"""Commands that excite the rig for a recording."""

from contextlib import closing
from typing import Any

import numpy as np

from sb3_pendulum.model.domain_randomization import Spread
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.joint_coordinates import to_world_coordinates
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.plant import SimulatedPlant
from sb3_pendulum.sysid.excitation_feedback import Excitation
from sb3_pendulum.sysid.raw_signals import correct_commands, to_raw_commands
from sb3_pendulum.tasks.initial_states import sample_swingup_states
from sb3_pendulum.validation import validate_float

#: The fractions of the base's position limit and speed limit that any sampled rig may reach.
_MAX_POSITION_FRACTION = 0.65
_MAX_SPEED_FRACTION = 0.8
_MAX_ACTION = 0.7
#: The largest angle of a link from hanging. Larger swings are chaotic, and less informative.
_MAX_SWING_ANGLE = 1.9  # rad
_SAMPLED_RIG_COUNT = 24
_SINE_COUNT = 9
#: The amplitude of x falls with one of these powers of the frequency. The first gives high frequencies the larger
#: accelerations, because they need little travel.
_SPECTRUM_EXPONENTS = np.linspace(1.5, 2.5, 6)
#: A burst has the first power with which it reaches this fraction of the position limit. Less travel may be lost in
#: backlash, quantization and dry friction.
_MIN_POSITION_FRACTION = 0.17
_MAX_SCALING_ITERATIONS = 15


def design_excitation(rig: Rig, seconds: float = 60, seed: int = 0) -> Excitation:
    """Commands, their reference motion and feedback gains, for a base that starts at rest at x = 0.

    The commands are multisine bursts, from 0.5 to 10 times the chain's fundamental frequency. Each burst returns to its
    start and is followed by its negative, so that errors in `rig` do not accumulate to a drift. They are scaled down
    until 24 rigs sampled around `rig` all stay within the limits. They are raw commands: they include `motor_sign`
    and the compensation of `dead_band` and `force_bias`, and respect `max_slew_rate` and `max_current`.
    """
    rng = np.random.default_rng(seed)
    step_count = round(validate_float("seconds", seconds, 5, 600) * rig.control_rate)
    dynamics = PendulumDynamics(rig)
    # Pairs of bursts, of about 10 s on the default rig, fill 90% of the time. In the rest the chain swings freely.
    pair_count = max(1, round(0.9 * seconds / (10 * rig.time_scale)))
    bursts = [generate_burst(dynamics, int(0.45 * step_count / pair_count), rng) for _ in range(pair_count)]
    signed_bursts = [sign * burst for burst in bursts for sign in (1, -1)]
    signals = np.hstack([*signed_bursts, np.zeros((2, step_count))])[:, :step_count]
    # These are views, so they scale with `signals`.
    actions, positions = signals
    if rig.max_action_rate:
        signals *= min(1, rig.max_action_rate * rig.period / np.abs(np.diff(actions, prepend=0)).max())
    for _ in range(_MAX_SCALING_ITERATIONS):
        commands = to_raw_commands(actions * rig.max_command, rig)
        if (limit_ratio := _compute_limit_ratio(dynamics, commands, rng)) <= 1:
            return Excitation.from_motion(dynamics, commands, positions)
        signals *= max(0.95 / limit_ratio, 0.7)
    raise ValueError(
        f"no open-loop commands keep the base within {dynamics.base.range_key}: move it by hand, and record x"
    )


def generate_burst(dynamics: PendulumDynamics, step_count: int, rng: np.random.Generator) -> np.ndarray:
    """The feedforward actions for a windowed multisine in x, and that x, as two rows."""
    period = dynamics.rig.period
    frequencies = np.minimum(
        dynamics.fundamental_frequency * np.geomspace(0.5, 10, _SINE_COUNT) * rng.uniform(0.87, 1.15, _SINE_COUNT),
        0.5 * dynamics.rig.control_rate,
    )[:, None]
    phases = frequencies * (np.arange(step_count) * period) + rng.uniform(0, 2 * np.pi, (_SINE_COUNT, 1))
    window = np.sin(np.linspace(0, np.pi, step_count)) ** 2
    for exponent in _SPECTRUM_EXPONENTS:
        burst = _scale_motion(dynamics, window * (np.sin(phases) / frequencies**exponent).sum(axis=0))
        if np.abs(burst[1]).max() >= _MIN_POSITION_FRACTION * dynamics.base.position_limit:
            break
    return burst


def _scale_motion(dynamics: PendulumDynamics, positions: np.ndarray) -> np.ndarray:
    """The feedforward actions and `positions`, as two rows, as large as the limits allow."""
    period = dynamics.rig.period
    positions = np.pad(positions, 1)
    velocities = (positions[2:] - positions[:-2]) / (2 * period)
    accelerations = np.diff(positions, 2) / period**2
    efforts = dynamics.total_inertia * accelerations + dynamics.base_damping * velocities
    actions = (efforts + dynamics.base.stiffness * positions[1:-1]) / dynamics.max_effort
    # The nominal rig stays below the fractions that apply to the sampled rigs.
    return np.array([actions, positions[1:-1]]) * min(
        _MAX_ACTION / np.abs(actions).max(),
        0.45 * dynamics.base.position_limit / np.abs(positions).max(),
        0.7 * dynamics.speed_limit / np.abs(velocities).max(),
    )


def _sample_prior_rigs(dynamics: PendulumDynamics, rng: np.random.Generator) -> RigBatch:
    """Rigs within the uncertainty of one that was only weighed and measured with a tape."""
    base = dynamics.base
    base_widths: dict[str, Any] = {base.inertia_key: 0.3, base.dry_friction_key: 0.9, base.effort_key: 0.15}
    prior_uncertainty = Spread(link_mass=0.1, link_com=0.25, link_inertia=0.4, **base_widths)
    rigs = prior_uncertainty.sample_rigs(RigBatch.from_rigs([dynamics.rig] * _SAMPLED_RIG_COUNT), rng)
    # Rig files often omit dry friction, so every second rig gets up to 12% of the maximum effort.
    rigs[base.dry_friction_key][::2] += rng.uniform(0, 0.12, (len(rigs) // 2, 1)) * rigs[base.effort_key][::2]
    return rigs


def _compute_limit_ratio(dynamics: PendulumDynamics, commands: np.ndarray, rng: np.random.Generator) -> float:
    """The largest ratio of a peak to its limit: of any sampled rig's position, speed and current, and the median swing.

    `commands` are raw.
    """
    rig = dynamics.rig
    rigs = _sample_prior_rigs(dynamics, rng)
    # The simulation runs at about 100 Hz.
    decimation = max(1, round(0.01 / rig.period))
    initial_states = sample_swingup_states(rig.links, len(rigs), rng)
    initial_states[:, [0, 1 + rig.links]] = 0
    rest_state = np.pad(to_world_coordinates(np.zeros((1 + rig.links, 1))), [(0, 1 + rig.links), (0, 0)])
    peaks = np.zeros_like(initial_states.T)
    current_ratio = 0.0
    with closing(SimulatedPlant(rigs, decimation * rig.period)) as plant:
        plant.rng = rng
        plant.reset_states(np.arange(len(rigs)), initial_states)
        blocks = commands[: len(commands) // decimation * decimation].reshape(-1, decimation)
        actions = correct_commands(blocks, rig).mean(axis=1) / rig.max_command
        for action, block in zip(actions, blocks, strict=True):
            if rig.max_current_action and rig.max_speed:
                differences = rig.motor_sign * block / rig.max_command - plant.state.base_velocity.T / rig.max_speed
                current_ratio = max(current_ratio, np.abs(differences).max() / rig.max_current_action)
            plant.apply_action(np.full(len(rigs), action))
            np.maximum(peaks, np.abs(plant.state.to_vectors() - rest_state), out=peaks)
    peak_positions, peak_velocities = np.split(peaks, 2)
    return max(
        peak_positions[0].max() / (_MAX_POSITION_FRACTION * dynamics.base.position_limit),
        peak_velocities[0].max() / (_MAX_SPEED_FRACTION * dynamics.speed_limit),
        np.median(peak_positions[1:].max(axis=0)) / _MAX_SWING_ANGLE,
        current_ratio,
    )
