import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import open_onnx_session
from lagrange import Bench

import sb3_pendulum
from sb3_pendulum import ENV_ID, Controller, Rig, SeparateClipPPO, load_pretrained, plan_swingup
from sb3_pendulum.atomic_io import MANIFEST_NAME
from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.export import c_source
from sb3_pendulum.export.interpreter import OnnxFunction
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.export.tracing import to_onnx
from sb3_pendulum.runs.run_directory import StoredRun

STORED = Path(__file__).parent / "stored"
FAULT_STEP = 400
#: The tolerance in N between float32 and float64 commands.
COMMAND_TOLERANCE = 0.02


def count_successes(compute_forces, links, episode_count=10):
    """Return how many episodes `compute_forces`, a function of states, swings up and balances."""
    env = gym.make_vec(ENV_ID, episode_count, links=links, physics_steps=5, upright_starts=0)
    env.reset(seed=5)
    is_success = np.ones(episode_count, bool)
    for step in range(1500):
        is_success &= ~env.step(compute_forces(env.state.astype(np.float32)) / 10)[2]
        if step >= 1000:
            is_success &= (np.cos(env.state[:, 1 : 1 + links]) >= np.cos(np.radians(10))).all(axis=1)
    return is_success.sum()


def compile_c_library(*source_paths, extra_options=()):
    """Compile the C files into a shared library next to the first one, and load it."""
    library_path = Path(source_paths[0]).with_suffix(".so").absolute()
    options = ["-std=c99", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", *extra_options]
    subprocess.run(["gcc", *options, *source_paths, "-o", library_path, "-lm"], check=True)
    return ctypes.CDLL(library_path)


@pytest.mark.parametrize(("links", "is_fixed_point"), [(2, True), (5, False)])
@pytest.mark.usefixtures("skip_controller_trial")
def test_exported_policy_solves_swingup_in_onnx_and_c(cli, links, is_fixed_point):
    assert cli("export", "--pretrained", "--links", links, "--out", "out/chain.onnx", "--c")[0] == 0
    names = {"chain.onnx", "chain.c", "controller.onnx", "controller.c", "controller.h", MANIFEST_NAME}
    assert {path.name for path in Path("out").iterdir()} == names
    package_path = str(Path(sb3_pendulum.__file__).parent).encode()
    assert not any(package_path in path.read_bytes() for path in Path("out").iterdir())
    session = open_onnx_session("out/chain.onnx")
    assert count_successes(lambda state: session.run(["force"], {"state": state})[0], links) >= 9

    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    assert "malloc" not in Path("out/chain.c").read_text()
    policy = compile_c_library("out/chain.c", extra_options=[f"-DPENDULUM_FIXED_POINT={is_fixed_point:d}"]).policy

    def compute_c_forces(states):
        forces = np.zeros((len(states), 1), np.float32)
        for state, force in zip(states, forces, strict=True):
            policy(state.ctypes, force.ctypes)
        return forces

    assert count_successes(compute_c_forces, links) >= 9
    assert not compute_c_forces(np.float32(np.diag([np.nan, np.inf] * (1 + links)))).any()


@pytest.mark.usefixtures("skip_controller_trial", "skip_media")
def test_export_scales_inputs_and_outputs_for_rig(cli):
    Path("rig.toml").write_text("link_length = 0.2\nrail_length = 1\nmotor_force = 25\ngravity = 5\ntip_mass = 0.1")
    assert cli("train", "--rig", "rig.toml", "--no-trial")[0] == 0
    assert cli("export", "runs/links_1/seed_0")[0] == 0
    env = gym.make_vec(ENV_ID, 100, link_length=0.2, rail_length=1)
    states = np.random.default_rng(0).normal(0, 1, (100, 4)).astype(np.float32)
    model = SeparateClipPPO.load("runs/links_1/seed_0/policy.zip")
    expected = 25 * model.predict(env.reset(options={"state": states})[0], deterministic=True)[0]
    (forces,) = open_onnx_session("runs/links_1/seed_0/policy.onnx").run(None, {"state": states})
    np.testing.assert_allclose(forces, expected, atol=1e-3)


@pytest.mark.usefixtures("small_trial")
def test_exported_reference_policy_bounds_and_clears_rotation_memory(cli):
    status, output, _ = cli("export", STORED / "format_1_reference", "--out", "reference.onnx", "--c")
    assert status == 0
    assert "next_memory" in output
    session = open_onnx_session("reference.onnx")
    memory = np.zeros((10, 1), np.float32)

    def compute_forces(state):
        force, memory[:] = session.run(["force", "next_memory"], {"state": state, "memory": memory})
        return force

    assert count_successes(compute_forces, 1) >= 9
    for _ in range(1000):
        compute_forces(np.tile(np.float32([0, 0, 0, 5]), (10, 1)))
    assert 2 < memory.min() <= memory.max() < 10
    compute_forces(np.tile(np.float32([0, np.pi, 0, 0.01]), (10, 1)))
    assert not memory.any()


MAIN_SOURCE = """
#include <stdio.h>
#include "left.h"
#include "right.h"
int main(void) {
    left_state left;
    right_state right;
    float a[LEFT_READINGS], b[RIGHT_READINGS], goal[RIGHT_LINKS] = {1, -1}, commands[2];
    left_reset(&left);
    right_reset(&right);
    if (LEFT_FAULT_NONE != 0 || RIGHT_FAULT_READING_JUMP != 2 || left_get_speed(&left) != 0) return 1;
    right_set_period(&right, 0);
    while (scanf("%f %f %f %f %f %f", a, a + 1, a + 2, b, b + 1, b + 2) == 6) {
        int left_fault = left_step(&left, a, commands);
        int right_fault = right_step(&right, b, goal, commands + 1);
        printf("%.9g %d %.9g %d\\n", (double)commands[0], left_fault, (double)commands[1], right_fault);
    }
    return 0;
}
"""


def record_closed_loop(controller, goal=None):
    """Run `controller` from hanging, and return its readings and its `[command, fault]` at each step.

    The readings of `FAULT_STEP` contain NaN.
    """
    link_count = controller.rig.links
    bench = Bench(controller.rig, [[0, *[3.1] * link_count, *[0] * (1 + link_count)]])
    readings = np.zeros((FAULT_STEP + 20, 1 + link_count), np.float32)
    outputs = []
    for step, row in enumerate(readings):
        row[:] = bench.readings()[0]
        if step == FAULT_STEP:
            row[1] = np.nan
        command = controller.step(row, goal)
        outputs.append([command, controller.fault])
        bench.step(np.array([command]))
    outputs = np.array(outputs)
    assert outputs[FAULT_STEP - 1 : FAULT_STEP + 2, 1].tolist() == [0, 1, 1]
    assert np.ptp(outputs[:FAULT_STEP, 0]) > 5
    return readings, outputs


def replay_onnx_controller(path, readings, **constant_inputs):
    """Return the `[command, fault]` of the controller in `path` for each row of `readings`."""
    session = open_onnx_session(path)
    memory_size = next(each.shape[1] for each in session.get_inputs() if each.name == "memory")
    memory = np.zeros((1, memory_size), np.float32)
    outputs = []
    for row in readings:
        command, fault, memory = session.run(None, {"readings": row[None], "memory": memory, **constant_inputs})
        outputs.append([command.item(), fault.item()])
    return outputs


@pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")
@pytest.mark.usefixtures("skip_controller_trial")
def test_two_c_controllers_link_together_and_match_onnx_and_python(cli):
    for name, task in (("left", "swingup"), ("right", "equilibria")):
        status, _, _ = cli(
            "export", "--pretrained", "--links", 2, "--task", task, "--out", "p.onnx", "--name", name, "--c"
        )
        assert status == 0
    Path("main.c").write_text(MAIN_SOURCE)
    options = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wdouble-promotion", "-Wshadow"]
    subprocess.run(["g++", "-x", "c++", "-std=c++11", *options, "-c", "left.c", "p.c"], check=True)
    subprocess.run(["gcc", "-std=c99", *options, "-fsyntax-only", "left.c"], check=True)
    subprocess.run(["gcc", "-std=c99", *options, "main.c", "left.o", "right.c", "p.c", "-o", "both", "-lm"], check=True)

    left_readings, left_expected = record_closed_loop(Controller(load_pretrained(2)))
    right_readings, right_expected = record_closed_loop(Controller(load_pretrained(2, "equilibria")), "UD")
    input_text = "\n".join(" ".join(map(str, row)) for row in np.hstack([left_readings, right_readings]))
    output_text = subprocess.check_output([Path("both").absolute()], input=input_text, text=True)
    c_outputs = np.loadtxt(output_text.splitlines())
    np.testing.assert_allclose(c_outputs[:, :2], left_expected, atol=COMMAND_TOLERANCE)
    np.testing.assert_allclose(c_outputs[:, 2:], right_expected, atol=COMMAND_TOLERANCE)
    left_outputs = replay_onnx_controller("left.onnx", left_readings)
    right_outputs = replay_onnx_controller("right.onnx", right_readings, goal=np.float32([[1, -1]]))
    np.testing.assert_allclose(left_outputs, left_expected, atol=COMMAND_TOLERANCE)
    np.testing.assert_allclose(right_outputs, right_expected, atol=COMMAND_TOLERANCE)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_c_matches_python_with_controller_keys_and_measured_periods(tmp_path):
    keys = {"position_zero": -0.5, "angle_scale": -1, "angle_zero": 2.5, "motor_sign": -1, "max_slew_rate": 300}
    controller = Controller(load_pretrained(1), rig=keys)
    path = tmp_path / "controller.onnx"
    export_onnx(controller._pipeline, path)
    c_source.export_c(controller._pipeline, path, "controller")
    header = path.with_suffix(".h").read_text(encoding="ascii")
    assert dict(re.findall(r"#define CONTROLLER_FAULT_(\w+) (\d+)", header)) == {f.name: str(f.value) for f in Fault}
    for text in ("1 * (readings[0] + 0.5)", "-1 * (readings[1] - 2.5)", "positive towards -x"):
        assert text in header
    library = compile_c_library(path.with_suffix(".c"), extra_options=["-O0"])
    library.controller_get_speed.restype = ctypes.c_float
    memory = np.zeros(int(re.search(r"CONTROLLER_MEMORY (\d+)", header)[1]), np.float32)
    command = np.zeros(1, np.float32)

    bench = Bench(Rig(), [[0, 0.2, 0, 0]])
    speed_errors = []
    for step in range(120):
        period = (0.008, None, 0.012)[step % 3]
        x, angle = bench.readings()[0]
        readings = np.float32([x - 0.5, np.nan if step == 90 else 2.5 - angle])
        expected_command = controller.step(readings, period=period)
        if period:
            library.controller_set_period(memory.ctypes, ctypes.c_float(period))
        assert library.controller_step(memory.ctypes, readings.ctypes, command.ctypes) == controller.fault
        assert command.item() == pytest.approx(expected_command, abs=COMMAND_TOLERANCE)
        assert library.controller_get_speed(memory.ctypes) == pytest.approx(controller.speed, abs=1e-3)
        bench.states = bench.chain.advance(bench.states, -expected_command, (0.01, 0.012, 0.008)[step % 3], 0.002)
        speed_errors.append([controller.speed + bench.states[0, 2], bench.states[0, 2]])
    speed_error, speed = np.abs(speed_errors).max(axis=0)
    assert speed_error < 0.3 * speed
    assert controller.fault_message == FAULT_DESCRIPTIONS[Fault.INVALID_INPUT]


@pytest.fixture(scope="module")
def plan():
    return plan_swingup(1)


def record_plan_episode(policy):
    """Return the state and the command of each step of a successful one-link episode, which outlasts the plan."""
    env = gym.make(ENV_ID, links=1)
    observation, _ = env.reset(options={"state": [0, 3.1, 0, 0]})
    clock = None
    states = []
    commands = []
    for _ in range(800):
        action, clock = policy.predict(observation, clock)
        states.append(env.unwrapped.state.copy())
        commands.append(10 * action.item())
        observation, *_ = env.step(action)
    assert np.cos(states[-1][1]) > 0.99
    return np.float32(states), np.array(commands)


def test_saved_plan_gives_same_actions_after_loading(plan, cli):
    plan.save("plan.npz")
    _, expected = record_plan_episode(plan)
    _, actual = record_plan_episode(StoredRun.open("plan.npz").load_policy())
    np.testing.assert_array_equal(actual, expected)
    status, output, _ = cli("evaluate", "plan.npz")
    assert status == 0
    assert "held 50 of 50" in output
    assert Path("plan_video.mp4").exists()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.usefixtures("skip_controller_trial")
def test_exported_plan_matches_python_in_onnx_and_c(plan, cli):
    plan.save("plan.npz")
    status, output, _ = cli("export", "plan.npz", "--c")
    assert status == 0
    assert "plan_policy.onnx: state[batch, 4], memory[batch, 1] -> force, next_memory" in output
    library = compile_c_library("plan_policy.c", "plan_controller.c")

    states, expected_commands = record_plan_episode(plan)
    # The clock counts steps, and stops after the last node.
    node_count = len(plan.trajectory.states)
    assert node_count < len(states)
    expected = np.column_stack([expected_commands, np.minimum(np.arange(len(states)) + 1, node_count)])
    c_outputs = np.zeros((1 + len(states), 2), np.float32)
    for state, previous, current in zip(states, c_outputs, c_outputs[1:], strict=False):
        library.policy(state.ctypes, previous[1:].ctypes, current[:1].ctypes, current[1:].ctypes)
    np.testing.assert_allclose(c_outputs[1:], expected, atol=1e-3)

    readings, expected_outputs = record_closed_loop(Controller.load("plan.npz"))
    memory = np.ones(create_pipeline(plan).inputs["memory"], np.float32)
    library.controller_reset(memory.ctypes)
    command = np.zeros(1, np.float32)
    for row, expected_output in zip(readings, expected_outputs, strict=True):
        fault = library.controller_step(memory.ctypes, row.ctypes, command.ctypes)
        np.testing.assert_allclose([command.item(), fault], expected_output, atol=COMMAND_TOLERANCE)

    inputs = {"state": states, "memory": c_outputs[:-1, 1:]}
    onnx_outputs = open_onnx_session("plan_policy.onnx").run(["force", "next_memory"], inputs)
    np.testing.assert_allclose(np.hstack(onnx_outputs), expected, atol=1e-3)
    controller_outputs = replay_onnx_controller("plan_controller.onnx", readings)
    np.testing.assert_allclose(controller_outputs, expected_outputs, atol=COMMAND_TOLERANCE)


@pytest.mark.parametrize("name", ["2fast", "a b", "math", "String", "stdint", "features", "res", "nul", "Policy"])
def test_export_rejects_invalid_c_name(cli, name):
    status, _, errors = cli("export", "--pretrained", "--out", "policy.onnx", "--name", name)
    assert status == 1
    assert "name" in errors
    assert not list(Path().iterdir())


@pytest.mark.skipif(not shutil.which("g++") or sys.platform == "win32", reason="needs g++, and quotes in file names")
def test_export_c_compiles_for_keyword_name_and_special_file_name(tmp_path):
    pipeline = create_pipeline(load_pretrained(1))
    path = tmp_path / 'a"b\\c??-é\n#error_int.onnx'
    export_onnx(pipeline, path)
    c_source.export_c(pipeline, path, "int")
    source = path.with_suffix(".c")
    for compiler in (["gcc", "-std=c99"], ["g++", "-x", "c++"]):
        subprocess.run([*compiler, "-Wall", "-Werror", "-fsyntax-only", source], check=True)
    fast_math = subprocess.run(["gcc", "-ffast-math", "-fsyntax-only", source], capture_output=True, check=False)
    assert fast_math.returncode != 0
    assert b"NaN" in fast_math.stderr


@pytest.mark.usefixtures("small_trial")
def test_export_fails_if_written_controller_fails_trial(cli, monkeypatch):
    def export_defective_controller(function, path):
        if path.name == "controller.onnx":
            function = create_pipeline(load_pretrained(1))
            function.policy.compute_action = lambda state, goal, memory: (0 * state.base_position, memory)
        export_onnx(function, path)

    monkeypatch.setattr("sb3_pendulum.export.onnx.export_onnx", export_defective_controller)
    status, output, errors = cli("export", "--pretrained", "--links", 1, "--out", "policy.onnx")
    assert "policy.onnx: held 50 of 50" in output
    assert "controller.onnx: the controller swung up 0 of 5," in output
    assert status == 1
    assert "controller.onnx fails the trial" in errors


def test_interpreter_rounds_to_float32(tmp_path):
    path = tmp_path / "sum.onnx"
    path.write_bytes(to_onnx(lambda x: (x + 2.0**24 - 2.0**24,), {"x": 1}, ["y"]).SerializeToString())
    assert OnnxFunction(path)(np.array([[0.5, 2.0]]))[0].tolist() == [[0, 2]]


@pytest.mark.parametrize("task", ["swingup", "equilibria"])
def test_interpreter_matches_onnxruntime(tmp_path, task):
    pipeline = create_pipeline(load_pretrained(2, task))
    path = tmp_path / "controller.onnx"
    export_onnx(pipeline, path)
    session = open_onnx_session(path)
    function = OnnxFunction(path)
    rng = np.random.default_rng(0)
    inputs = {"readings": rng.normal(0, 0.01, (12, 3)), "memory": np.zeros((12, pipeline.inputs["memory"]))}
    if task == "equilibria":
        inputs["goal"] = rng.choice([-1, 1], (12, 2))
    inputs = {name: np.float32(value) for name, value in inputs.items()}
    inputs["readings"][::2, 1] += np.pi
    for _ in range(5):
        expected = session.run(None, inputs)
        for actual, value in zip(function(*(value.T for value in inputs.values())), expected, strict=True):
            np.testing.assert_allclose(actual.T, value, rtol=1e-3, atol=0.02)
        inputs["memory"] = expected[2]
    assert np.ptp(expected[0]) > 1


@pytest.mark.parametrize("backend", ["interpreter", "onnxruntime"])
def test_gather_columns_accepts_float_indices(tmp_path, backend):
    table = np.arange(12.0).reshape(3, 4) ** 2

    def gather_twice(index):
        first_columns = index[0].gather_columns(table)
        return (np.concatenate([first_columns, (index.argmin(0) + 1).gather_columns(table)]),)

    path = tmp_path / "gather.onnx"
    path.write_bytes(to_onnx(gather_twice, {"index": 2}, ["columns"]).SerializeToString())
    indices = np.float32([[3, 0], [0, 1], [2, 5]])
    if backend == "interpreter":
        actual = OnnxFunction(path)(indices.T)[0].T
    else:
        (actual,) = open_onnx_session(path).run(None, {"index": indices})
    assert actual.tolist() == np.concatenate([table[:, [3, 0, 2]], table[:, [2, 1, 1]]]).T.tolist()


def test_to_onnx_records_equal_operations_once():
    model = to_onnx(lambda x: (np.sin(x[:1]) + np.sin(x[:1]),), {"x": 2}, ["y"])
    assert [node.op_type for node in model.graph.node] == ["Transpose", "Slice", "Sin", "Add", "Transpose"]
