"""The controller's own calibration, on the independent derivation."""

from pathlib import Path

import numpy as np
import pytest
from helpers import open_onnx_session
from lagrange import Bench
from rig_faults import FaultKind, FaultyBench

from sb3_pendulum.control.slip_detector import Differences, SlipDetector
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.runs.run_directory import StoredRun

STEPPER_RUN_DIRECTORY = Path(__file__).parent / "stored" / "format_2"
RIG_PATH = Path(__file__).parent.parent / "examples" / "rigs" / "stepper_single.toml"
HANGING_STATE = [0, np.pi - 0.05, 0, 0]


@pytest.fixture(scope="module")
def pipeline():
    return create_pipeline(StoredRun.open(STEPPER_RUN_DIRECTORY).load_policy())


def run_pipeline(pipeline, bench, seconds):
    """Return the last memory, unpacked."""
    memory = np.zeros((pipeline.inputs["memory"], len(bench.states)))
    for _ in range(round(seconds * pipeline.rig.control_rate)):
        commands, _, memory = pipeline(bench.readings().T, memory)
        bench.step(commands[0])
    return pipeline.unpack_memory(memory)


def test_calibrator_finds_zero_and_eccentricity_and_cart_returns_to_middle(pipeline):
    zeros, eccentricities = np.radians([[3, -3, 0], [0, 4, -4]])
    errors = {"zero": zeros[:, None], "eccentricity": eccentricities[:, None]}
    bench = Bench(pipeline.rig, [HANGING_STATE] * 3, exact_errors=errors)
    calibration = run_pipeline(pipeline, bench, 8).calibration
    np.testing.assert_allclose(calibration.zeros[0], zeros, atol=np.radians(0.6))
    upright_errors = (calibration.zeros + calibration.eccentricities)[0]
    np.testing.assert_allclose(upright_errors, zeros + eccentricities, atol=np.radians(0.2))
    assert np.cos(bench.states[:, 1]).min() > 0.999
    assert np.abs(bench.states[:, 0]).max() < 0.06


def test_controller_balances_soon_after_encoder_slip(pipeline):
    kinds = [FaultKind.SLIP_10_DEGREES, FaultKind.SLIP_30_DEGREES] * 2
    bench = FaultyBench(pipeline.rig, [HANGING_STATE] * 4, kinds, [0.5, 0.5, 6, 6])
    memory = run_pipeline(pipeline, bench, 7)
    assert not memory.fault.any()
    assert np.cos(bench.states[:, 1]).min() > 0.99


@pytest.mark.parametrize(
    ("angles", "expected_slip"),
    [
        pytest.param([0, 0.01, 0.02, 0.33, 0.34], 0.3, id="slip"),
        pytest.param([0, 0.01, 0.02, 0.33, 0.04], 0, id="bad reading"),
        pytest.param([0, 0.01, 0.02, 1.53, 1.54], 0, id="reading jump"),
        pytest.param([0, 0.1, 0.2, 0.6, 0.7], 0, id="late call"),
        pytest.param([0.3, 0.3, 0.3, 0.3, 0.3], 0, id="first reading"),
    ],
)
def test_slip_detector_sums_to_offset_of_encoder(pipeline, angles, expected_slip):
    detector = SlipDetector(pipeline.rig)
    state = Differences(*(np.zeros((count, 1)) for count in detector.row_counts))
    total_slip = 0
    for angle in angles:
        state, slips = detector.update_differences(state, np.array([[0], [angle]]), pipeline.rig.period)
        total_slip += slips.item()
    assert total_slip == pytest.approx(expected_slip)


@pytest.mark.usefixtures("skip_controller_trial")
def test_export_applies_new_calibration_keys_without_training(pipeline, cli):
    rig_text = RIG_PATH.read_text(encoding="utf-8")
    Path("rewired.toml").write_text(f"{rig_text}motor_sign = -1\nangle_scale = -1\nposition_zero = 0.4\n", "utf-8")
    assert cli("export", STEPPER_RUN_DIRECTORY, "--rig", "rewired.toml", "--out", "policy.onnx")[0] == 0
    memory = np.zeros((pipeline.inputs["memory"], 1))
    inputs = {"readings": np.float32([[0.41, -3.1]]), "memory": np.float32(memory.T)}
    (command,) = open_onnx_session("controller.onnx").run(["command"], inputs)
    expected = -pipeline(np.array([[0.01], [3.1]]), memory)[0]
    assert abs(expected) > 0.1
    np.testing.assert_allclose(command, expected, atol=1e-3)

    Path("longer.toml").write_text(rig_text.replace("rail_length = 0.6", "rail_length = 1.0"), "utf-8")
    status, _, errors = cli("export", STEPPER_RUN_DIRECTORY, "--rig", "longer.toml", "--out", "policy.onnx")
    assert status != 0
    assert "rail_length" in errors
