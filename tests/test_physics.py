"""The simulator and the analytic dynamics, against the independent derivation."""

import copy

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from lagrange import Chain

from sb3_pendulum import ENV_ID, Rig, Spread
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.modal_analysis import ModalAnalysis
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.model.state import State
from sb3_pendulum.sim.mjcf import DERIVED_ARRAYS
from sb3_pendulum.sim.physics import Physics

HANGING_STATE = [0, np.pi, 0, 0]
GOALS = [(1, 1, 1), (1, -1, 1), (-1, 1, -1), (-1, -1, -1)]


def run_actions(state, actions, **settings):
    """Return an env that has applied `actions` from `state`, and the result of its last step."""
    env = gym.make(ENV_ID, **{"physics_steps": 5, **settings}).unwrapped
    env.reset(options={"state": state})
    return env, [env.step(np.array([action])) for action in actions][-1]


def sample_uniform_link_rig(link_count, rng):
    return {
        "cart_mass": rng.uniform(0.2, 2),
        "link_mass": rng.uniform(0.05, 0.3, link_count),
        "link_length": rng.uniform(0.2, 0.6, link_count),
        "cart_friction": rng.uniform(0, 1),
        "hinge_damping": rng.uniform(0, 0.005, link_count),
    }


def sample_general_rig(link_count, rng):
    rig = sample_uniform_link_rig(link_count, rng)
    return {
        **rig,
        "link_com": rig["link_length"] * rng.uniform(0.2, 0.9, link_count),
        "link_inertia": rig["link_mass"] * rig["link_length"] ** 2 * rng.uniform(0.02, 0.2, link_count),
        "tip_mass": rng.uniform(0, 0.2, link_count),
        "gravity": rng.uniform(2, 20),
        "link_drag": rng.uniform(0, 1e-3, link_count),
    }


def create_equilibrium_state(goal):
    return np.r_[0, np.pi * (np.array(goal) < 0), np.zeros(1 + len(goal))]


def compute_state_jacobian(chain, state, step=1e-7):
    derivatives = chain.compute_derivative(state + step * np.eye(len(state)), 0)
    return (derivatives - chain.compute_derivative(state, 0)).T / step


def test_step_matches_reference_values():
    _, (observation, reward, *_) = run_actions([0.1, 0.05, 0.2, -0.3], [0.5])
    assert observation == pytest.approx([0.04270, 0.14840, 0.99897, 0.04539, -0.12506, 0.99963], abs=6e-6)
    assert reward == pytest.approx(0.378773, abs=6e-7)
    _, (observation, reward, *_) = run_actions([0, 3, 2.5, -2, 0.5, 1, -2, 3], [-0.7] * 20, links=3)
    expected = [-0.05833, -0.84895, -0.71470, -0.90962, -0.55773, 0.69943, 0.41543, -0.83002, -0.98865, 0.44159]
    assert observation == pytest.approx([*expected, -1.57405, 0.94797, 0.97385, 0.95752], abs=6e-6)
    assert reward == pytest.approx(0.002276, abs=6e-7)


@pytest.mark.parametrize("links", [1, 2, 3, 5, 10])
@pytest.mark.parametrize("sample_rig", [sample_uniform_link_rig, sample_general_rig])
def test_simulator_matches_lagrangian(links, sample_rig):
    rng = np.random.default_rng(links)
    rig = sample_rig(links, rng)
    state = rng.uniform(-2, 2, 2 + 2 * links)
    env, _ = run_actions(state, [0.6] * 10, motor_force=7, physics_steps=10, **rig)
    assert env.state == pytest.approx(Chain(**rig).advance(state, 0.6 * 7, 0.1), abs=1e-6)


@pytest.mark.parametrize(("physics_steps", "max_drift"), [(5, 1e-4), (1, 2e-2)])
def test_simulator_conserves_energy_with_zero_action(physics_steps, max_drift):
    chain = Chain(0.5, [0.1] * 3, [0.4] * 3)
    state = np.array([0, 2, 2.2, 1.8, 0, 0, 0, 0])
    env, _ = run_actions(state, [0] * 1500, links=3, physics_steps=physics_steps)
    assert abs(chain.compute_energy(env.state) - chain.compute_energy(state)) < max_drift


@pytest.mark.parametrize("delay", [0.004, 0.01, 0.026])
def test_action_delay_shifts_force_and_clears_on_reset(delay):
    chain = Chain(0.5, [0.1], [0.4])
    state = np.array([0, 3.0, 0, 0])
    actions = [1, -0.5, 0.25, 0.7, -1]
    env, _ = run_actions(state, actions, action_delay=delay)
    for millisecond in range(50):
        action_index = (millisecond - round(delay * 1000)) // 10
        state = chain.advance(state, 10 * actions[action_index] if action_index >= 0 else 0, 0.001)
    assert env.state == pytest.approx(state, abs=1e-6)
    env.reset(options={"state": HANGING_STATE})
    env.step(np.zeros(1))
    assert abs(env.state[2]) < 1e-12


def test_simulator_is_stable_with_strong_friction():
    rig = {
        "cart_mass": 0.1,
        "link_mass": [0.02] * 2,
        "link_length": [0.2] * 2,
        "cart_friction": 50,
        "hinge_damping": 0.03,
    }
    state = np.array([0, 1, 2, 0.5, 3, -3])
    env, _ = run_actions(state, [1] * 20, physics_steps=1, **rig)
    assert env.state == pytest.approx(Chain(**rig).advance(state, 10, 0.2, dt=2e-4), abs=1e-4)


def test_physics_simulates_distinct_rigs_within_pack():
    rng = np.random.default_rng(0)
    rig_count = 131
    nominal_rigs = RigBatch.from_rigs([Rig(2, tip_mass=0.05)] * rig_count)
    rigs = Spread(0.3, 0.3, 0.3, 0, 1.0, 0.01).sample_rigs(nominal_rigs, rng)
    states = rng.uniform(-2, 2, (rig_count, 6))
    physics = Physics(RigBatch.from_rigs([Rig(2)] * rig_count), 0.01, 10, threads=2)
    physics.set_rigs(np.arange(rig_count), rigs)
    physics.reset_states(np.arange(rig_count), states)
    physics.efforts[:] = 3
    physics.step()
    for index in (0, 32, 33, 130):
        links = {name: rigs[name][index] for name in ("link_mass", "link_length", "hinge_damping", "tip_mass")}
        chain = Chain(rigs["cart_mass"][index, 0], cart_friction=rigs["cart_friction"][index, 0], **links)
        assert physics.coordinates[..., index].ravel() == pytest.approx(chain.advance(states[index], 3, 0.01), abs=1e-8)
    for model in physics._models:
        recomputed_model = copy.copy(model)
        mujoco.mj_setConst(recomputed_model, mujoco.MjData(model))
        for name in DERIVED_ARRAYS:
            # Row 0 of a body array is the world.
            rows = slice(1 if name.startswith("body") else 0, None)
            np.testing.assert_allclose(getattr(model, name)[rows], getattr(recomputed_model, name)[rows], rtol=1e-9)


def test_vector_env_cycles_through_actual_rigs():
    rigs = [{"cart_mass": 2}, {"action_delay": 0.01}]
    env = gym.make_vec(ENV_ID, 3, actual=rigs, physics_steps=5)
    env.reset(options={"state": [0, 3, 0, 0]})
    for _ in range(2):
        env.step(np.ones((3, 1)))
    assert np.array_equal(env.state, [run_actions([0, 3, 0, 0], [1, 1], **rig)[0].state for rig in [*rigs, rigs[0]]])


def test_spread_samples_each_episode_within_bounds():
    env = gym.make_vec(ENV_ID, 400, spread={"motor_force": 0.2})
    nominal_speed = run_actions(HANGING_STATE, [1])[0].state[2]
    speed_ratios = []
    for seed in (0, None):
        env.reset(seed=seed, options={"state": HANGING_STATE})
        env.step(np.ones((400, 1)))
        speed_ratios.append(env.state[:, 2] / nominal_speed)
    assert 0.799 < np.min(speed_ratios) < 0.81
    assert 1.19 < np.max(speed_ratios) < 1.201
    assert abs(np.corrcoef(speed_ratios)[0, 1]) < 0.2


@pytest.mark.parametrize("physics_steps", [1, 5])
@pytest.mark.parametrize("rate", [5e3, 1e12])
def test_diverged_env_terminates_without_affecting_others(physics_steps, rate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    valid_state = [0, 0.1, 0.2, 0, 0, 0]
    diverging_state = [0, 0.1, 1.2, 0, rate, -rate]
    env = gym.make_vec(ENV_ID, 3, links=2, physics_steps=physics_steps)
    env.reset(options={"state": [valid_state, diverging_state, valid_state]})
    observations, rewards, terminated, *_ = env.step(np.zeros((3, 1)))
    assert terminated.tolist() == [False, True, False]
    assert not list(tmp_path.iterdir())
    assert rewards[1] < -0.9
    assert observations[1, 2:4] == pytest.approx(-1)
    _, (expected_observation, *_) = run_actions(valid_state, [0], links=2, physics_steps=physics_steps)
    assert np.array_equal(observations[2], expected_observation)


def test_external_force_lasts_one_step():
    env, _ = run_actions(HANGING_STATE, [0])
    env.simulator.plant.apply_external_forces(np.array([4.0, 0]))
    for _ in range(3):
        env.step(np.zeros(1))
    assert env.state == pytest.approx(run_actions(HANGING_STATE, [0, 0.4, 0, 0])[0].state)


def test_compute_accelerations_matches_lagrangian():
    rng = np.random.default_rng(0)
    rig = sample_general_rig(3, rng)
    state = rng.uniform(-3, 3, 8)
    accelerations = PendulumDynamics(Rig(**rig)).compute_accelerations(*state.reshape(2, 4, 1), np.array([[0.3]]))
    assert accelerations[:, 0] == pytest.approx(Chain(**rig).compute_derivative(state, 3)[4:])


@pytest.mark.parametrize("goal", GOALS)
def test_linearize_dynamics_matches_lagrangian(goal):
    rig = sample_general_rig(3, np.random.default_rng(0))
    chain = Chain(**rig)
    equilibrium = create_equilibrium_state(goal)
    a, b = PendulumDynamics(Rig(**rig)).linearize_dynamics(goal)
    np.testing.assert_allclose(a, compute_state_jacobian(chain, equilibrium), atol=1e-4)
    np.testing.assert_allclose(b[:, 0], chain.compute_derivative(equilibrium, 10), atol=1e-9)


@pytest.mark.parametrize("goal", GOALS)
def test_modal_analysis_matches_lagrangian(goal):
    rng = np.random.default_rng(0)
    rig = sample_general_rig(3, rng) | {"cart_friction": 0, "hinge_damping": 0, "link_drag": 0}
    chain = Chain(**rig)
    modes = ModalAnalysis(Rig(**rig), goal=goal)
    equilibrium = create_equilibrium_state(goal)

    state = np.r_[0, rng.uniform(-3, 3, 3), 0, rng.uniform(-3, 3, 3)]
    expected_energy = chain.compute_energy(state) - chain.compute_energy(equilibrium)
    excess_energy = modes.compute_excess_energy(State.from_vectors(state[:, None])).item()
    assert excess_energy == pytest.approx(expected_energy / chain.compute_energy(np.zeros(8)))

    eigenvalues, eigenvectors = np.linalg.eig(compute_state_jacobian(chain, equilibrium))
    assert modes.growth_rates == pytest.approx(np.sort(eigenvalues.real)[::-1][: goal.count(1)], rel=1e-5)
    link_eigenvectors = np.vstack([eigenvectors[1:4], eigenvectors[5:] / modes.frequency_scale])
    projected_norms = np.linalg.norm(modes.projection @ link_eigenvectors, axis=0)
    assert (projected_norms[eigenvalues.real < -0.5] < 1e-5).all()
    assert (projected_norms[eigenvalues.real > 0.5] > 0.01).all()


def test_mujoco_warning_goes_to_logger_and_creates_no_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    env = gym.make(ENV_ID).unwrapped
    env.reset(options={"state": [0, 0, 0, 1e12]})
    env.step(np.zeros(1))
    assert {record.name for record in caplog.records} == {"mujoco"}
    assert not list(tmp_path.iterdir())
