"""The compact form that a policy which tracks by state takes inside the controller."""

from functools import cache

import numpy as np
import onnx
import pytest
from helpers import open_onnx_session

from sb3_pendulum import Rig, load_pretrained
from sb3_pendulum.control.compact_library import compact_library, recover_nodes
from sb3_pendulum.control.compact_tracker import CompactTracker
from sb3_pendulum.control.pipeline import ControlPipeline
from sb3_pendulum.control.policy import PolicyFunction
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.evaluation.control_policies import create_pipeline, extract_policy
from sb3_pendulum.evaluation.metrics import EpisodeMetrics
from sb3_pendulum.evaluation.moves import evaluate_transitions
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.score import create_swingup_scenario
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.export.tracing import to_onnx
from sb3_pendulum.model.joint_coordinates import wrap_angles
from sb3_pendulum.model.state import State
from sb3_pendulum.planning.library import compile_library
from sb3_pendulum.planning.search import create_balance_trajectory, generate_trajectories
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec


@cache
def load_pipeline(link_count, task="equilibria"):
    return create_pipeline(load_pretrained(link_count, task))


def plan_trajectory(rig, origin, goal, period):
    attempts = generate_trajectories(rig, np.array(origin), np.array(goal), period, np.random.default_rng(100))
    return next(filter(None, attempts))


def test_compact_library_recovers_states_costs_and_durations():
    rig = Rig(2, control_rate=300)
    trajectories = [plan_trajectory(rig, [-1, -1], [1, -1], 0.01), plan_trajectory(rig, [1, 1], [1, -1], 0.02)]
    library = compile_library(PolicySpec("equilibria", rig, method=Method.PLANNED), {"UD": trajectories})
    nodes = recover_nodes(library)
    state_errors = nodes.states - np.vstack([each.states for each in trajectories])
    np.testing.assert_allclose(wrap_angles(state_errors), 0, atol=1e-4)
    expected_values = np.concatenate([each.values for each in trajectories]) + np.diag([0, 1.5, 1.5, 0, 0, 0])
    np.testing.assert_allclose(nodes.cost_factors.mT @ nodes.cost_factors, expected_values, rtol=1e-4, atol=1e-3)

    durations = compact_library(library).durations[0]
    assert len(durations) < len(nodes.states) / 2
    end_times = durations.cumsum()[durations == 0] * rig.period
    np.testing.assert_allclose(end_times, np.cumsum([each.seconds for each in trajectories]), rtol=1e-3)


def test_three_link_controller_completes_all_transitions():
    result = evaluate_transitions(load_pipeline(3), Rig(3), episode_count=1, pose_count=2, seed=1)
    assert result.moves_solved == 56
    assert result.median_seconds <= 4.4
    assert result.from_any_pose.all()


def test_scan_replaces_marginal_entry_with_better_checkpoint():
    # A hanging link is just within the allowance of a late checkpoint, from which the drive saturates.
    result = evaluate_transitions(load_pipeline(1), Rig(1), episode_count=10, pose_count=1, seed=1)
    assert result.seconds[0, 1] < 2


def test_three_link_controller_has_small_constants_and_temporaries(tmp_path):
    export_onnx(load_pipeline(3), tmp_path / "controller.onnx")
    model = onnx.load(tmp_path / "controller.onnx")
    assert sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer) <= 210_000
    for tensor in model.graph.input:
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    temporaries = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    sizes = [np.prod([axis.dim_value for axis in tensor.type.tensor_type.shape.dim]) for tensor in temporaries]
    assert 0 < max(sizes) <= 1000


def test_seven_link_controller_keeps_enough_nodes_to_swing_up():
    scenario = create_swingup_scenario(Rig(7), 2, seed=1, physics_steps=2)
    metrics = EpisodeMetrics(scenario)
    run_scenario(load_pipeline(7, "swingup"), scenario, [metrics.record_step, lambda time, _: time > 10])
    assert metrics.is_successful(2).all()


@pytest.mark.parametrize("change_time", [1.0, 4.0])
def test_controller_follows_goal_change_during_and_after_trajectory(change_time):
    goals = np.array([[-1.0, -1, 1], [1, 1, 1]])
    states = np.tile([0, np.pi, np.pi, 0, 0, 0], (3, 1))
    scenario = Scenario(Rig(2), states, 15, np.random.default_rng(0), goals, physics_steps=1)
    metrics = EpisodeMetrics(scenario)

    def change_goals(time, plant):
        if time > change_time:
            goals[:] = [[-1, 1, -1], [-1, -1, 1]]

    run_scenario(load_pipeline(2), scenario, [metrics.record_step, change_goals])
    assert metrics.is_successful(2).all()


def test_single_node_balances_and_yields_to_fallback_after_fall():
    rig = Rig(1)
    trajectories = {"U": [create_balance_trajectory(rig, np.ones(1), rig.period)]}
    tracker = TrajectoryTracker(compile_library(PolicySpec("swingup", rig, method=Method.PLANNED), trajectories))
    policy = CompactTracker(tracker)
    memory = np.zeros((policy.memory_size, 1))
    for angle in [0.02, 0.05, 2.0, 2 * np.pi - 0.03]:
        state = State.from_vectors(np.array([[0.1], [angle], [0], [0]]))
        action, memory = policy.compute_action(state, None, memory)
        np.testing.assert_allclose(action, tracker.compute_action(state, None, None)[0], atol=1e-6)
    assert ControlPipeline(policy).inputs["memory"] == ControlPipeline(tracker).inputs["memory"] + policy.memory_size


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e9, 1e9, 2.5])
@pytest.mark.parametrize("row", range(5))
def test_invalid_memory_gives_no_index_out_of_range(row, value):
    policy = load_pipeline(2).policy
    memory = np.array([[0.0], [-1], [0], [0], [2]])
    memory[row] = value
    with np.errstate(invalid="ignore"):
        action, _ = policy.compute_action(State.from_vectors(np.zeros((6, 1))), np.ones((2, 1)), memory)
    assert action.shape == (1, 1)


@pytest.mark.parametrize(("link_count", "task"), [(2, "equilibria"), (6, "swingup")])
def test_traced_compact_tracker_matches_numpy(tmp_path, link_count, task):
    policy = load_pipeline(link_count, task).policy
    function = PolicyFunction(policy)
    (tmp_path / "policy.onnx").write_bytes(to_onnx(function, function.inputs, function.outputs).SerializeToString())
    session = open_onnx_session(tmp_path / "policy.onnx")
    rng = np.random.default_rng(0)
    inputs = {"state": policy.library.states, "memory": np.zeros((policy.memory_size, policy.library.states.shape[1]))}
    if policy.spec.has_goal:
        inputs["goal"] = rng.choice([-1, 1], (link_count, inputs["state"].shape[1]))
    for _ in range(10):
        expected = function(**inputs)
        outputs = session.run(None, {name: np.float32(value.T) for name, value in inputs.items()})
        for actual, value in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual.T, value, atol=0.02)
        inputs["memory"] = expected[1]


def test_policy_outside_controller_has_no_memory():
    assert PolicyFunction(extract_policy(load_pretrained(1, "equilibria"))).inputs == {"state": 4, "goal": 1}
