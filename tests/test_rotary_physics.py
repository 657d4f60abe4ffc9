"""The rotary base: its keys, its physics against the tests' own derivation, and its envs."""

import json
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from lagrange import SLOPE_DIRECTION, Bench, Chain

from sb3_pendulum import ENV_ID, Rig, Spread
from sb3_pendulum.model.base_joint import RevoluteBase
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import Imperfections
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import State
from sb3_pendulum.planning.discrete_dynamics import DiscreteDynamics
from sb3_pendulum.sim.imperfect_plant import ImperfectPlant

FURUTA_ID = "FurutaSwingup-v0"
QUBE = Rig.of(Path(__file__).parent.parent / "examples" / "rigs" / "qube_servo2.toml")
DRIVES = {
    "force": {"arm_inertia": 0.004, "motor_torque": 0.3, "arm_spring": 0.05, "arm_damping": 0.002},
    "voltage": {"arm_inertia": 0.004, "motor_torque": 0.3, "max_voltage": 12, "max_speed": 30},
    "acceleration": {"max_acceleration": 40},
}


def create_rig(link_count, **keys):
    """Return a rig whose links all differ."""
    links = {
        "link_length": [0.2, 0.3, 0.25],
        "link_mass": [0.1, 0.06, 0.08],
        "link_com": [0.12, 0.14, 0.1],
        "link_inertia": [4e-4, 5e-4, 3e-4],
        "tip_mass": [0.02, 0, 0.01],
    }
    return Rig(base="rotary", arm_length=0.15, **{key: values[:link_count] for key, values in links.items()}, **keys)


def sample_states(link_count, count=4):
    return np.random.default_rng(0).uniform(-3, 3, (count, 2 + 2 * link_count))


def simulate_env(rig, states, action, step_count, **settings):
    env = gym.make_vec(FURUTA_ID, len(states), rig=rig, physics_steps=10, autoreset_mode="Disabled", **settings)
    env.reset(seed=0, options={"state": states})
    for _ in range(step_count):
        env.step(np.full((len(states), 1), action))
    return env.state


def test_derivation_matches_closed_form_for_one_link():
    rig = create_rig(1, arm_inertia=0.004).updated(tip_mass=0)
    _, angle, arm_rate, rate = state = np.array([0.3, 1.1, 4.0, -2.5])
    arm_acceleration, acceleration = Chain.of(rig).compute_derivative(state, 0.2)[2:]
    r, moment, inertia = 0.15, 0.1 * 0.12, 4e-4 + 0.1 * 0.12**2
    sin, cos = np.sin(angle), np.cos(angle)
    arm_torque = (0.004 + 0.1 * r**2 + inertia * sin**2) * arm_acceleration + moment * r * cos * acceleration
    arm_torque += 2 * inertia * sin * cos * arm_rate * rate - moment * r * sin * rate**2
    hinge_torque = moment * r * cos * arm_acceleration + inertia * acceleration
    hinge_torque -= inertia * sin * cos * arm_rate**2 + 9.81 * moment * sin
    assert (arm_torque, hinge_torque) == pytest.approx((0.2, 0), abs=1e-12)


@pytest.mark.parametrize("drive", DRIVES)
@pytest.mark.parametrize("link_count", [1, 2, 3])
def test_mujoco_and_equations_match_derivation(link_count, drive):
    rig = create_rig(link_count, drive=drive, hinge_damping=1e-3, link_drag=1e-5, **DRIVES[drive])
    chain, states = Chain.of(rig), sample_states(link_count)
    expected_states = chain.advance(states, 0.6 * rig.max_command, 0.1)
    np.testing.assert_allclose(simulate_env(rig, states, 0.6, 10), expected_states, atol=1e-6)
    accelerations = PendulumDynamics(rig).compute_accelerations(*np.split(states.T, 2), 0.6)
    expected = chain.compute_derivative(states, 0.6 * rig.max_command)[:, 1 + link_count :]
    np.testing.assert_allclose(accelerations.T, expected, atol=1e-6)


def test_dry_friction_matches_derivation():
    rig = QUBE.updated(action_delay=0, hinge_dry_friction=1e-4)
    states = sample_states(1)
    expected = Chain.of(rig).advance(states, 0.3 * rig.max_command, 25 * rig.period, dt=0.0004)
    np.testing.assert_allclose(simulate_env(rig, states, 0.3, 25), expected, atol=0.01)


@pytest.mark.parametrize("link_count", [1, 2, 3])
def test_energy_is_conserved(link_count):
    rig = create_rig(link_count, arm_inertia=0.004, arm_spring=0.05)
    chain, states = Chain.of(rig), sample_states(link_count)
    energies = [list(map(chain.compute_energy, each)) for each in (states, simulate_env(rig, states, 0, 200))]
    np.testing.assert_allclose(*energies, atol=1e-5)


def test_centroidal_speed_is_conserved_without_torque():
    rig = create_rig(2, arm_inertia=0.004)
    dynamics, states = PendulumDynamics(rig), sample_states(2)
    speeds = [
        dynamics.base.compute_centroidal_motion(State.from_vectors(each.T), dynamics.inertia)[1]
        for each in (states, simulate_env(rig, states, 0, 50))
    ]
    np.testing.assert_allclose(*speeds, atol=1e-5)


def test_planner_jacobian_includes_spring():
    rig = create_rig(1, **DRIVES["force"])
    dynamics = PendulumDynamics(rig)
    a, b = dynamics.linearize_dynamics([1])
    jacobian = DiscreteDynamics(dynamics, 1, 1e-4).compute_jacobians(np.zeros((1, 5)))[0]
    assert a[2, 0] < -5
    np.testing.assert_allclose((jacobian - np.eye(4, 5)) / 1e-4, np.hstack([a, b]), atol=0.02)


def test_slope_tilts_axis(monkeypatch):
    rig, states = create_rig(2, arm_inertia=0.004, control_rate=500), sample_states(2)
    monkeypatch.setattr(RevoluteBase, "sample_slope_directions", lambda *_: np.full(4, SLOPE_DIRECTION))
    plant = ImperfectPlant(
        rig, RigBatch.from_rigs([rig] * 4), [Imperfections(slope=0.02)] * 4, np.random.default_rng(0)
    )
    plant.reset_states(np.arange(4), states)
    tilted = Bench(rig, states, exact_errors={"slope": np.arcsin(plant._slope_accelerations / rig.gravity)})
    level = Bench(rig, states)
    for _ in range(50):
        plant.apply_action(np.zeros(4))
        tilted.step(np.zeros(4))
        level.step(np.zeros(4))
    error = np.abs(plant.state.to_vectors().T - tilted.states).max()
    assert error < 0.03 * np.abs(tilted.states - level.states).max()


def test_randomized_arm_is_simulated():
    spread = Spread(arm_length=0.3, arm_inertia=0.3, arm_spring=0.3, motor_torque=0.3, arm_damping=0.01)
    rig, states = create_rig(1, **DRIVES["force"]), sample_states(1)
    env = gym.make_vec(FURUTA_ID, 4, rig=rig, spread=spread, physics_steps=10)
    env.reset(seed=0, options={"state": states})
    env.step(np.ones((4, 1)))
    sampled_rigs = env.simulator.plant.sampled_rigs
    sampled = rig.updated(**{key: sampled_rigs[key][3, 0] for key, width in spread.widths.items() if width})
    assert sampled.arm_length != rig.arm_length
    np.testing.assert_allclose(env.state[3], Chain.of(sampled).advance(states[3], sampled.motor_torque, 0.01))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base": "rotary", "cart_mass": 1}, 'cart_mass does not apply to base = "rotary": use arm_inertia'),
        ({"base": "rotary", "rail_length": 1}, "use arm_range"),
        ({"base": "rotary", "position_resolution": 1e-3}, "use arm_encoder_counts"),
        ({"base": "rotary", "uncertainty": {"motor_force": 1}}, "use motor_torque"),
        ({"arm_damping": 1}, 'use cart_friction, or set base = "rotary"'),
        ({"arm_length": 0.1}, 'remove it, or set base = "rotary"'),
        ({"base": "arm"}, "unknown base 'arm'"),
        ({"base": "rotary", "drive": "acceleration"}, "needs max_acceleration, in rad/s²"),
        ({"base": "rotary", "drive": "acceleration", "max_acceleration": 9, "arm_spring": 1}, "arm_spring does not"),
        ({"base": "rotary", "max_speed": "2 m/s"}, "converts to rad/s"),
    ],
)
def test_invalid_key_is_rejected(keys, message):
    with pytest.raises(ValueError, match=message):
        Rig(**keys)


def test_keys_take_angular_units_and_round_trip():
    rig = Rig(base="rotary", max_speed="60 rpm", force_bias="2 mNm", max_slew_rate="3 N·m/s", position_zero="90 deg")
    assert (rig.max_speed, rig.force_bias, rig.position_zero) == pytest.approx([2 * np.pi, 0.002, np.pi / 2])
    assert (rig.command_unit, rig.cart_mass, rig.arm_range) == ("N·m", None, None)
    assert Rig(**json.loads(json.dumps(asdict(rig)))) == rig
    assert Rig(base="rotary").describe_changes() == "1 link, base=rotary"
    with pytest.raises(ValueError, match="cannot change"):
        rig.updated(base="cart")


def test_arm_range_in_degrees_needs_unit(tmp_path):
    path = tmp_path / "rig.toml"
    path.write_text('base = "rotary"\narm_range = 230')
    with pytest.raises(ValueError, match='write "230 deg"'):
        Rig.of(path)


def test_env_rejects_other_base():
    with pytest.raises(ValueError, match=f"use {FURUTA_ID}"):
        gym.make(ENV_ID, rig=QUBE)
    with pytest.raises(ValueError, match=f"use {ENV_ID}"):
        gym.make_vec(FURUTA_ID, 2, rig=Rig())
    with pytest.raises(ValueError, match="same base"):
        gym.make(FURUTA_ID, actual=Rig())
    with pytest.raises(ValueError, match="use arm_inertia"):
        gym.make(FURUTA_ID, spread={"cart_mass": 0.1}).reset()


@pytest.mark.parametrize("env_id", [FURUTA_ID, "FurutaEquilibria-v0"])
def test_env_passes_checker(env_id):
    check_env(gym.make(env_id, links=2).unwrapped, skip_render_check=True)


def step_from_state(state, **keys):
    env = gym.make(FURUTA_ID, rig=keys)
    env.reset(options={"state": state})
    return env.step(np.zeros(1))[:3]


def test_arm_range_takes_role_of_rail():
    observation, reward, terminated = step_from_state([1, 0, 2, 0], arm_range=4, arm_length=0.1)
    assert observation[:2] == pytest.approx([1.02 / 2, 0.2 / np.sqrt(9.81 * 0.4)])
    assert reward == pytest.approx(0.05 + 0.95 / (1 + (0.2 / 0.5) ** 2 + (1.02 / 1.25) ** 2))
    assert not terminated
    assert step_from_state([1.92, 0, 0, 0], arm_range=4)[2]


def test_free_arm_has_no_limit():
    observation, reward, terminated = step_from_state([1 + 20 * np.pi, 0, 0, 0])
    assert (observation[0], reward, terminated) == (pytest.approx(1 / np.pi), pytest.approx(1), False)
