"""A replay gives exactly the results of a direct call."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from lagrange import Bench, sample_trial_states
from test_c_generator import CASES

from sb3_pendulum import Controller, load_pretrained
from sb3_pendulum.control.replay import MAX_BATCH_SIZE, ReplayedFunction
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.runs.run_directory import StoredRun

STORED = Path(__file__).parent / "stored"
SPECIAL_VALUES = [0.0, -0.0, 1.5, -2.0, 1e308, np.inf, -np.inf, np.nan]


def assert_equal_outputs(outputs, expected_outputs):
    for output, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_replayed_operators_match_numpy(batch_size, dtype):
    def compute_cases(x, y):
        # A NumPy array has no `gather_columns`, and NumPy does not negate booleans.
        excluded_names = ("gather", "gather_traced_table", "window_search", "table_search", "mask_arithmetic")
        return [x / y, np.sqrt(x), *(case(x, y) for name, case in CASES.items() if name not in excluded_names)]

    function = ReplayedFunction(compute_cases)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        for index in range(40):
            shape = (2, 6, batch_size)
            x, y = (rng.choice(SPECIAL_VALUES, shape) if index % 2 else rng.normal(size=shape)).astype(dtype)
            assert_equal_outputs(function(x, y), compute_cases(x, y))


@pytest.mark.parametrize("rig_count", [1, 4])
@pytest.mark.parametrize("name", ["format_1_reference", "format_2", "format_2_planned", "format_3_plan.npz", "rotary"])
def test_pipeline_replay_matches_direct_call_through_fault(name, rig_count):
    policy = load_pretrained(2, base="rotary") if name == "rotary" else StoredRun.open(STORED / name).load_policy()
    pipeline = create_pipeline(policy)
    rig = pipeline.rig
    bench = Bench(rig, sample_trial_states(rig, 1, rig_count - 1, np.random.default_rng(0)))
    bench.substeps = 1
    memory = np.zeros((pipeline.inputs["memory"], rig_count))
    goals = [np.ones((rig.links, rig_count))] if "goal" in pipeline.inputs else []
    for step in range(60):
        readings = bench.readings().T
        readings[1, 0] += np.nan if step == 55 else 0
        outputs = pipeline(readings, memory, *goals)
        assert_equal_outputs(outputs, pipeline.compute_outputs(readings, memory, *goals))
        (commands,), (faults,), memory = outputs
        bench.step(commands)
    assert faults[0]


def test_controller_records_before_its_first_step():
    controller = Controller(load_pretrained(1))
    controller._pipeline.policy.compute_action = Mock(side_effect=AssertionError)
    assert controller.step([0, 3]) == Controller(load_pretrained(1)).step([0, 3])


def test_outputs_are_copies_and_large_batches_are_not_recorded():
    function = ReplayedFunction(add_one := Mock(side_effect=lambda x: [x + 1]))
    outputs = [function(np.full((1, 2), value))[0] for value in (1.0, 2.0, 3.0)]
    assert np.ravel(outputs).tolist() == [2, 2, 3, 3, 4, 4]
    assert add_one.call_count == 1
    for _ in range(2):
        function(np.zeros((1, MAX_BATCH_SIZE + 1)))
    assert add_one.call_count == 3


@pytest.mark.parametrize("batch_size", [1, 2])
def test_replay_reads_current_torch_parameters(batch_size):
    parameter = torch.ones(1, 1, dtype=torch.float64)
    function = ReplayedFunction(lambda x: [parameter.numpy() @ x + parameter.numpy()])
    function(np.ones((1, batch_size)))
    parameter += 1
    assert (function(np.ones((1, batch_size)))[0] == 4).all()


def test_copies_and_threads_have_their_own_buffers():
    function = ReplayedFunction(lambda x: [np.tanh(x[1:] * 2)])
    function(np.zeros((2, 2)))
    assert copy.deepcopy(function)(np.ones((2, 2)))[0].tolist() == [[np.tanh(2)] * 2]
    arguments = np.random.default_rng(0).normal(size=(200, 20, 400))
    with ThreadPoolExecutor(3) as executor:
        outputs = [output for (output,) in executor.map(function, arguments)]
    np.testing.assert_array_equal(outputs, np.tanh(arguments[:, 1:] * 2))


def test_another_thread_reuses_recording():
    function = Mock(side_effect=lambda x: [x * 2])
    replay = ReplayedFunction(function)
    replay(np.zeros((1, 1)))
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(replay, np.ones((1, 1))).result()[0].item() == 2
    assert function.call_count == 1


@pytest.mark.parametrize("function", [lambda x: [x if x > 0 else -x], lambda x: [np.asarray(x)], lambda x: [x[[0]]]])
def test_function_that_cannot_be_replayed_is_rejected(function):
    with pytest.raises(TypeError, match=r"recorded array|replayed function"):
        ReplayedFunction(function)(np.ones((1, 1)))
