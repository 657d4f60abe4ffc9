"""The generated C against onnxruntime: each operator on the host, and a controller on emulated boards."""

import ctypes
import shutil
from pathlib import Path

import boards
import numpy as np
import onnx
import pytest
from helpers import open_onnx_session
from lagrange import Bench

from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.export.c_source import export_c, export_policy_c, is_generated_c
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.export.tracing import LOGIC_OPERATORS, NUMERIC_OPERATORS, to_onnx
from sb3_pendulum.runs.run_directory import StoredRun

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(6, 500))
MATRIX = RNG.normal(size=(300, 6))
STACKED_MATRICES = RNG.normal(size=(3, 400, 6))
WIDE_MATRIX = RNG.normal(size=(20, 300)) / 20
LAYERS = [(RNG.normal(size=shape) / 3, RNG.normal(size=(shape[0], 1))) for shape in [(20, 6), (16, 20), (2, 16)]]
WINDOW = np.arange(12.0)[:, None]
#: Added to 6 values, this gives more elements than the generator unrolls.
OFFSETS = np.linspace(-1, 1, 40)[:, None, None]


def evaluate_network(x):
    for weights, biases in LAYERS[:-1]:
        x = np.tanh(weights @ x + biases)
    return LAYERS[-1][0] @ x + LAYERS[-1][1]


def compute_index(x):
    return np.rint(np.minimum(abs(x[:1]) * 100, 480.0))


def search_window(x, y):
    columns = np.concatenate([compute_index(y), compute_index(x) + WINDOW])
    costs = ((columns.gather_columns(TABLE) - x[:, None]) ** 2).sum(0)
    return np.concatenate([costs[:1], costs[1:].min(0)[None], costs[1:].argmin(0)[None]])


def search_table(x, y):
    costs = ((STACKED_MATRICES @ x) ** 2).sum(0) + TABLE.T[:400] @ y
    return np.concatenate([costs.min(0)[None], costs.max(0)[None], costs.argmin(0).gather_columns(TABLE)])


#: Functions of two arrays with 6 rows each.
CASES = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y[:1],
    "divide": lambda x, y: x / (1 + y * y),
    "negate": lambda x, y: -x,
    "power": lambda x, y: abs(x) ** 1.5,
    "sqrt": lambda x, y: np.sqrt(abs(x)),
    "sin": lambda x, y: np.sin(x),
    "cos": lambda x, y: np.cos(x),
    "tanh": lambda x, y: np.tanh(3 * x),
    "asinh": lambda x, y: np.arcsinh(x),
    "round": lambda x, y: np.rint(x),
    "clip": lambda x, y: np.clip(x, -0.5, abs(y)),
    "infinite_bound": lambda x, y: np.clip(x, -np.inf, np.inf),
    "compare": lambda x, y: np.concatenate([x < y, x > y, x <= y, x >= y, np.less(0.5, x)]),
    "logic": lambda x, y: np.concatenate([(x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > y)]),
    "constant_logic": lambda x, y: np.concatenate([(x > 0) & (TABLE[:, :1] > 0), (x > 0) | (TABLE[:, :1] > 0)]),
    "where": lambda x, y: np.concatenate([np.where(x > y, x, 2.0), np.where(np.rint(x), 0.0, 1.0)]),
    "mask_arithmetic": lambda x, y: np.concatenate([(x > 0) * y, (x > 0) + 0.5 * (y > 0), -(x > 0), (x > 0) / 2]),
    "mask_reductions": lambda x, y: np.concatenate([(x > -2).min(0)[None] > 0.5, (x > 2).max(0)[None] < 0.5]),
    "identities": lambda x, y: np.concatenate([x * np.c_[[0, 1, -1, 0, 1, 2]] + y * 0, 0 - x, x / 1, np.cos(0 * x)]),
    "fused_products": lambda x, y: np.concatenate([x * y + x, x - x * y, x * y - x, x * x + y * y]),
    "slices": lambda x, y: np.concatenate([x[1:3], x[-2:], x[:-4], x[-1][None], x.T[:, 2:].T]),
    "reductions": lambda x, y: np.concatenate([each[None] for each in (x.sum(0), x.min(0), x.max(0), x.argmin(0))]),
    "outer_product": lambda x, y: np.concatenate([x[:, None] * y, x[:, None]], axis=1).sum(1),
    "small_matmul": lambda x, y: np.concatenate([MATRIX[:3] @ x, (MATRIX[0] @ y)[None], (x.T @ MATRIX[1])[None]]),
    "large_matmul": lambda x, y: WIDE_MATRIX @ np.sin(MATRIX @ x),
    "large_elementwise": lambda x, y: np.where((x + OFFSETS > y) & (OFFSETS > 0), x * OFFSETS, 0.0)[3:, 1:].sum(0),
    "large_concat": lambda x, y: np.concatenate([x + OFFSETS, y[None], y * OFFSETS]).max(0),
    "gather": lambda x, y: compute_index(x)[0].gather_columns(TABLE),
    "gather_traced_table": lambda x, y: x.argmin(0).gather_columns(x[:, None] * y).sum(1),
    "window_search": search_window,
    "table_search": search_table,
    "network": lambda x, y: evaluate_network(x),
}
INPUT_WIDTHS = {"x": 6, "y": 6}


def compile_function(directory, function, input_widths, output_names, *options):
    """Export `function` as `policy.onnx` and as C. Return a function that runs the C on each row of its inputs."""
    model = to_onnx(function, input_widths, output_names)
    output_widths = [output.type.tensor_type.shape.dim[1].dim_value for output in model.graph.output]
    (directory / "policy.onnx").write_bytes(model.SerializeToString())
    export_policy_c(directory / "policy.onnx")
    options = ["-std=c99", *boards.WARNING_OPTIONS, "-Wdouble-promotion", "-Wshadow", *options]
    boards.HOST.run_compiler(directory, *options, "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm")
    c_function = ctypes.CDLL(directory / "policy.so").policy

    def run_rows(*inputs):
        outputs = [np.zeros((len(inputs[0]), width), np.float32) for width in output_widths]
        for rows in zip(*map(np.float32, inputs), *outputs, strict=True):
            c_function(*(row.ctypes for row in rows))
        return outputs

    return run_rows


@pytest.fixture(scope="module")
def operator_results(tmp_path_factory):
    """Return the graph of all `CASES`, and each case's outputs from C and from onnxruntime."""
    directory = tmp_path_factory.mktemp("operators")
    run_rows = compile_function(
        directory, lambda x, y: [case(x, y) for case in CASES.values()], INPUT_WIDTHS, [f"{name}_out" for name in CASES]
    )
    x, y = np.float32(np.random.default_rng(1).normal(0, 1.5, (2, 100, 6)))
    # Multiples of 0.5 give ties in comparisons, in argmin and in rounding.
    x[:30], y[:30] = np.rint(2 * x[:30]) / 2, np.rint(2 * y[:30]) / 2
    session = open_onnx_session(directory / "policy.onnx")
    rows = [session.run(None, {"x": x_row[None], "y": y_row[None]}) for x_row, y_row in zip(x, y, strict=True)]
    results = zip(run_rows(x, y), map(np.concatenate, zip(*rows, strict=True)), strict=True)
    return onnx.load(directory / "policy.onnx").graph, dict(zip(CASES, results, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_onnxruntime(operator_results, name):
    actual, expected = operator_results[1][name]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_cases_cover_all_traced_ufuncs(operator_results):
    operators = {node.op_type for node in operator_results[0].node}
    assert operators >= {*NUMERIC_OPERATORS.values(), *LOGIC_OPERATORS.values()}


def test_math_functions_are_accurate_over_their_range(tmp_path):
    functions = [np.sin, np.cos, np.tanh, np.rint, np.arcsinh]
    run_rows = compile_function(tmp_path, lambda x: [each(x) for each in functions], {"x": 10}, list("abcde"))
    x = np.float32([np.linspace(-limit, limit, 20_000) for limit in (0.1, 9, 20_000)]).reshape(-1, 10)
    for function, actual in zip(functions, run_rows(x), strict=True):
        np.testing.assert_allclose(actual, function(x.astype(float)), rtol=0, atol=1e-6)
    x = np.float32([[np.nan, np.inf, -np.inf, 3e38, -3e38, 2**23 - 0.5, 2**23 + 1, -(2**22) - 0.5, -393224, 1e10]])
    for function, actual in zip(functions[2:], run_rows(x)[2:], strict=True):
        np.testing.assert_allclose(actual, function(x), rtol=2e-7 * (function is np.arcsinh))


def test_gather_clamps_indices_and_reads_table_in_place(tmp_path):
    run_rows = compile_function(tmp_path, lambda x: [x.gather_columns(TABLE)[5]], {"x": 8}, ["y"], "-fstack-usage")
    (actual,) = run_rows([[np.nan, -np.inf, -1, 0, 499, 500, 1e30, np.inf]])
    np.testing.assert_array_equal(actual[0], np.float32(TABLE[5, [0] * 4 + [499] * 4]))
    (report_path,) = tmp_path.glob("*.su")
    assert sum(int(line.split("\t")[1]) for line in report_path.read_text().splitlines()) < TABLE.shape[1]


def test_fixed_point_network_approximates_floats_for_small_and_large_inputs(tmp_path):
    run_rows = compile_function(tmp_path, lambda x: [evaluate_network(x)], {"x": 6}, ["y"], "-DPENDULUM_FIXED_POINT=1")
    for scale, tolerance in [(0.01, 5e-4), (1, 1e-3), (30, 2e-2)]:
        x = np.random.default_rng(2).normal(0, scale, (200, 6))
        np.testing.assert_allclose(run_rows(x)[0], evaluate_network(x.T).T, atol=tolerance)
    assert np.isfinite(run_rows([[np.nan, np.inf, -np.inf, 1e30, -1e30, 0]])).all()


def test_fixed_point_comparisons_with_constants_are_exact(tmp_path):
    constants = np.float32([[0.0], [-0.0], [0.3], [-0.3], [np.inf], [-np.inf]])

    def compare_with_constants(x):
        return [x > constants, x < constants, np.minimum(x, constants), np.maximum(x, constants), np.clip(x, -0.3, 0.3)]

    run_rows = compile_function(tmp_path, compare_with_constants, {"x": 1}, list("abcde"), "-DPENDULUM_FIXED_POINT=1")
    neighbours = [np.nextafter(constants, np.float32(limit)) for limit in (-np.inf, np.inf)]
    x = np.concatenate([constants, *neighbours, np.float32([[np.nan], [-np.nan]])])
    expected = [x > constants.T, x < constants.T, np.fmin(x, constants.T), np.fmax(x, constants.T)]
    *actual, clipped = run_rows(x)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(clipped, np.fmin(np.fmax(x, -0.3), 0.3))


def test_fixed_point_sine_and_cosine_approximate_floats(tmp_path):
    run_rows = compile_function(
        tmp_path, lambda x: [np.sin(x), np.cos(x)], {"x": 10}, ["a", "b"], "-DPENDULUM_FIXED_POINT=1"
    )
    x = np.float32(np.linspace(-100, 100, 20_000)).reshape(-1, 10)
    np.testing.assert_allclose(run_rows(x), [np.sin(x), np.cos(x)], rtol=0, atol=3e-4)


@pytest.mark.skipif(not boards.ATMEGA2560.is_installed(), reason="needs avr-gcc and simavr")
def test_avr_rejects_large_tables(tmp_path):
    compile_function(tmp_path, lambda x: [x[0].gather_columns(np.tile(TABLE, 3))], {"x": 1}, ["y"])
    with pytest.raises(RuntimeError, match="constants are too large for an AVR"):
        boards.ATMEGA2560.run_compiler(tmp_path, "-fsyntax-only", "policy.c")


@pytest.fixture(scope="module")
def controller_directory(tmp_path_factory):
    """Return a directory with the C of a `stepper_single` controller, and an episode of its ONNX file."""
    directory = tmp_path_factory.mktemp("controller")
    pipeline = create_pipeline(StoredRun.open(Path(__file__).parent / "stored" / "format_2").load_policy())
    export_onnx(pipeline, directory / "controller.onnx")
    export_c(pipeline, directory / "controller.onnx", "controller")
    session = open_onnx_session(directory / "controller.onnx")
    bench = Bench(pipeline.rig, [[0, 3.1, 0, 0]])
    memory = np.zeros((1, pipeline.inputs["memory"]), np.float32)
    rows = []
    for step in range(300):
        readings = np.float32(bench.readings() if step != 295 else [[0, np.nan]])
        command, fault, memory = session.run(
            ["command", "fault", "next_memory"], {"readings": readings, "memory": memory}
        )
        rows.append([*readings[0], command.item(), fault.item()])
        bench.step(command[0])
    np.save(directory / "episode.npy", rows)
    return directory


def select_board(name):
    board = getattr(boards, name)
    if not board.is_installed():
        pytest.skip(f"needs {board.tool_prefix}gcc and {board.emulator[0]}")
    return board


@pytest.mark.parametrize("board_name", ["HOST", "CORTEX_M4F", "ATMEGA2560"])
def test_controller_compiles_as_c_and_cpp_within_stated_stack(controller_directory, board_name):
    board = select_board(board_name)
    for level in ("-O0", "-Og", "-Os", "-O2"):
        stack_bytes, stated_bytes = boards.compile_controller(board, controller_directory, level)
        assert stack_bytes <= stated_bytes
    board.run_compiler(controller_directory, "-x", "c++", "-std=c++11", *boards.WARNING_OPTIONS, "-c", "controller.c")


@pytest.mark.parametrize(
    ("board_name", "tolerance", "max_count"), [("CORTEX_M4F", 2e-3, 5_000), ("ATMEGA2560", 3e-2, 160_000)]
)
def test_emulated_controller_matches_onnxruntime_within_budget(controller_directory, board_name, tolerance, max_count):
    board = select_board(board_name)
    episode = np.load(controller_directory / "episode.npy")
    boards.compile_controller(board, controller_directory)
    commands, faults, counts = boards.emulate_controller(board, controller_directory, episode[:, :2])
    assert np.ptp(commands) > 5
    np.testing.assert_allclose(commands, episode[:, 2], atol=tolerance)
    assert faults.tolist() == episode[:, 3].tolist()
    assert faults[-1] == 1
    assert counts.max() <= max_count


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#ifdef __cplusplus\n#define AS_CONST(array) array\n", True),
        ("/* A controller for a rig with 1 pendulum link(s), generated by sb3_pendulum.\n", True),
        ("void policy(void);\n", False),
    ],
)
def test_is_generated_c_recognizes_each_marker(tmp_path, text, expected):
    (tmp_path / "policy.c").write_text(text)
    assert is_generated_c(tmp_path / "policy.c") == expected
