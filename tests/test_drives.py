"""Drives, dry friction and encoders, against the independent derivation and closed-form results."""

import gymnasium as gym
import numpy as np
import pytest
from lagrange import Bench

from sb3_pendulum import ENV_ID, Rig, Spread
from sb3_pendulum.model.actuator import limit_effort
from sb3_pendulum.model.base_keys import BASE_KEYS
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.actuator import Actuators

LINKS = {"link_length": [0.3, 0.4], "link_com": [0.2, 0.15], "tip_mass": 0.04, "link_drag": 2e-4, "hinge_damping": 1e-3}
STEPPER = {"drive": "acceleration", "max_acceleration": 8, "max_speed": 0.8}
MOTOR = {"drive": "voltage", "max_voltage": 6, "max_speed": 1.3}
HANGING_STATE = [0, np.pi, 0, 0]


def simulate_final_state(state, actions, physics_steps=5, **settings):
    env = gym.make(ENV_ID, physics_steps=physics_steps, **settings).unwrapped
    env.reset(options={"state": state})
    for action in actions:
        env.step(np.array([action]))
    return env.state


def integrate_actuator(actions, period, delay, lag, dt):
    """Return the actuator's output in each interval of `dt`, with the lag integrated by the implicit Euler method."""
    samples = np.repeat(np.clip(actions, -1, 1), round(period / dt))
    delayed_samples = np.r_[np.zeros(round(delay / dt)), samples][: len(samples)]
    outputs = [0.0]
    for sample in delayed_samples.tolist():
        outputs.append((lag * outputs[-1] + dt * sample) / (lag + dt))
    return np.array(outputs[1:])


@pytest.mark.parametrize(
    ("delay", "lag", "tolerance"),
    [
        (0, 0, 1e-9),
        (0.004, 0, 1e-9),
        (0.0133, 0, 1e-9),
        (0, 0.001, 1e-3),
        (0.014, 0.02, 1e-4),
        # This delay ends within a substep, and the lag then filters the mean input of that substep.
        (0.0133, 0.02, 0.025),
    ],
)
def test_actuators_match_finely_integrated_reference(delay, lag, tolerance):
    rig = Rig(action_delay=delay, drive_lag=lag)
    substep_count = 5
    actions = np.random.default_rng(0).uniform(-1.3, 1.3, 8)
    actuators = Actuators(RigBatch.from_rigs([rig]), rig.period, substep_count, max_delay=delay)
    efforts = np.zeros((len(actions), substep_count, 1))
    for action, period_efforts in zip(actions, efforts, strict=True):
        actuators.compute_efforts(np.array([action]), np.zeros(1), out=period_efforts)
    expected = integrate_actuator(actions, rig.period, delay, lag, dt=1e-6).reshape(efforts.size, -1).mean(axis=1)
    np.testing.assert_allclose(efforts.ravel() / rig.motor_force, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("effort", "bounds", "expected"),
    [(1, (-3, 2), 1), (5, (-3, 2), 2), (-5, (-3, 2), -3), (5, (-3, -1), 0), (-2, (-3, -1), -2), (-5, (1, 3), 0)],
)
def test_limit_effort_clips_without_braking(effort, bounds, expected):
    assert limit_effort(effort, *bounds) == expected


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"drive_lag": 0.02, "action_delay": 0.007}, 1e-5),
        ({**STEPPER, "control_rate": 250, "drive_lag": 0.01}, 1e-5),
        ({**MOTOR, "control_rate": 40, "cart_friction": 2, "drive_lag": 0.005}, 1e-5),
        ({"max_speed": 0.5, "cart_mass": 2}, 1e-1),
        ({**MOTOR, "cart_dry_friction": 2}, 1e-2),
        ({**STEPPER, "hinge_dry_friction": [0.01, 0.004]}, 1e-2),
    ],
)
def test_drive_matches_lagrangian(keys, tolerance):
    rig = Rig(**LINKS, **keys)
    state = [0, 2, 3.5, 0, 1, -2]
    actions = 1.3 * np.sin(np.arange(0, 0.8, rig.period) * 9)
    bench = Bench(rig, [state])
    for action in actions:
        bench.step(np.array([action * rig.max_command]))
    final_state = simulate_final_state(state, actions, bench.substeps, rig=rig)
    assert final_state == pytest.approx(bench.states[0], abs=tolerance)


def test_acceleration_drive_is_independent_of_link_load():
    final_state = simulate_final_state([0, 1, 0, 9], [1] * 5, link_mass=20, **STEPPER)
    assert final_state[[0, 2]] == pytest.approx([0.01, 0.4], abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "actions", "expected_speed"),
    [
        (STEPPER, [1] * 30, pytest.approx(0.8, abs=1e-6)),
        ({"link_mass": 0.001, "max_speed": 0.8}, [1] * 30, pytest.approx(0.8, abs=1e-3)),
        ({"link_mass": 0.001, **MOTOR}, [0.5] * 90, pytest.approx(0.65, abs=1e-3)),
        ({"drive_lag": 0.02, **STEPPER}, [1] * 2, pytest.approx(8 * 0.02 * np.exp(-1), rel=1e-5)),
    ],
)
def test_drive_speed_matches_closed_form(keys, actions, expected_speed):
    assert simulate_final_state(HANGING_STATE, actions, **keys)[2] == expected_speed


@pytest.mark.parametrize("physics_steps", [1, 5])
def test_cart_dry_friction_sticks_and_slips(physics_steps):
    settings = {"link_mass": 0.001, "cart_mass": 0.999, "cart_dry_friction": 1, "physics_steps": physics_steps}
    assert abs(simulate_final_state(HANGING_STATE, [0.095] * 500, **settings)[0]) < 1e-5
    assert simulate_final_state(HANGING_STATE, [0.3] * 50, **settings)[2] == pytest.approx(1, abs=2e-3)
    assert simulate_final_state([0, np.pi, 1, 0], [0] * 150, **settings)[[0, 2]] == pytest.approx([0.5, 0], abs=2e-3)


@pytest.mark.parametrize("physics_steps", [1, 5])
def test_hinge_dry_friction_sticks_and_slips(physics_steps):
    # The gravitational torque in this state is 0.0196 N·m.
    state = [0, np.pi + 0.1, 0, 0]
    stuck_state = simulate_final_state(state, [0] * 300, physics_steps, hinge_dry_friction=0.021, **STEPPER)
    assert stuck_state[1] == pytest.approx(state[1], abs=1e-4)
    slipped_state = simulate_final_state(state, [0] * 300, physics_steps, hinge_dry_friction=0.015, **STEPPER)
    assert slipped_state[1] < np.pi + 0.07


def test_encoders_quantize_positions_and_estimate_velocities():
    env = gym.make(ENV_ID, links=2, encoder_counts=[360, 36], position_resolution=0.01, control_rate=500)
    observation, _ = env.reset(options={"state": [0.124, np.radians(200.4), np.radians(214), 1, 3, 3]})
    assert observation[0] * 2.4 == pytest.approx(0.12)
    assert not observation[[1, 6, 7]].any()
    assert np.degrees(np.arctan2(observation[4:6], observation[2:4])) % 360 == pytest.approx([200, 210])
    speeds = [env.step(np.zeros(1))[0][1] * np.sqrt(9.81 * 0.4) for _ in range(100)]
    assert np.mean(speeds) == pytest.approx((env.unwrapped.state[0] - 0.124) / 0.2, abs=0.1)
    assert np.std(speeds) > 0.1


def test_partial_reset_preserves_measurements_of_other_envs():
    env = gym.make_vec(ENV_ID, 2, angle_noise=0.05, autoreset_mode="Disabled")
    env.reset(seed=0)
    step_observations, *_ = env.step(np.zeros((2, 1)))
    reset_observations, _ = env.reset(options={"reset_mask": np.array([True, False])})
    assert np.array_equal(reset_observations[1], step_observations[1])


def test_spread_scales_com_inertia_and_tip_mass_with_link():
    nominal_rigs = RigBatch.from_rigs([Rig(link_com=0.3, link_inertia=0.002, tip_mass=0.05)] * 50)
    rigs = Spread(link_mass=0.2, link_length=0.2).sample_rigs(nominal_rigs, np.random.default_rng(0))
    mass_ratios = rigs["link_mass"] / 0.1
    length_ratios = rigs["link_length"] / 0.4
    assert np.ptp(mass_ratios) > 0.3
    assert np.ptp(length_ratios) > 0.3
    np.testing.assert_allclose(rigs["link_com"], 0.3 * length_ratios)
    np.testing.assert_allclose(rigs["link_inertia"], 0.002 * mass_ratios * length_ratios**2)
    np.testing.assert_allclose(rigs["tip_mass"], 0.05 * mass_ratios)


@pytest.mark.parametrize("name", [name for name in Spread().widths if name not in BASE_KEYS["rotary"]])
def test_spread_field_affects_observations(name):
    drive = STEPPER if name == "max_acceleration" else {**MOTOR, "cart_dry_friction": 1}
    rig = {**LINKS, **drive, "hinge_dry_friction": 0.002, "drive_lag": 0.02}
    env = gym.make_vec(ENV_ID, 4, rig=rig, spread={name: 0.05})
    env.reset(seed=0, options={"state": [0, 2, 3, 0, 5, -5]})
    for _ in range(8):
        observations, *_ = env.step(np.ones((4, 1)))
    assert np.ptp(observations, axis=0).max() > 1e-5
