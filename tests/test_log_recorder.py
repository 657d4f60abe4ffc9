"""The controller's own run as a log."""

from pathlib import Path

import numpy as np
import pytest
from lagrange import Bench, get_standard_amounts

from sb3_pendulum import Controller, identify
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.sysid.log_reader import read_log
from sb3_pendulum.sysid.log_recorder import LogRecorder

STEPPER_RUN_DIRECTORY = Path(__file__).parent / "stored" / "format_2"


@pytest.fixture
def controller():
    return Controller.load(STEPPER_RUN_DIRECTORY)


def test_read_log_returns_raw_signals_and_true_times_of_run(tmp_path):
    controller = Controller.load(STEPPER_RUN_DIRECTORY, rig={"motor_sign": -1, "angle_scale": -1, "position_zero": 0.2})
    rig = controller.rig
    bench = Bench(rig, [[0, np.pi, 0, 0]], imperfections=get_standard_amounts(rig))
    recorder = controller.start_recording()
    expected_rows = []
    for _ in range(300):
        readings = bench.readings()[0]
        command = controller.step(readings, period=bench.periods[0])
        expected_rows.append([bench.times[0], *readings, command])
        bench.step([command])
    recorder.save(tmp_path / "run.csv")

    assert (tmp_path / "run.csv").read_text().startswith("time,x,angle1,command\n0.000000,0.2,")
    log = read_log(tmp_path / "run.csv", rig)
    actual_rows = np.column_stack([log.columns[title] for title in ("time", "x", "angle1", "command")])
    np.testing.assert_allclose(actual_rows, expected_rows, rtol=0, atol=1e-6)
    assert np.ptp(actual_rows, axis=0).min() > 0.01
    assert np.ptp(np.diff(log.columns["time"])) > 0.3 * rig.period


def test_identify_improves_rig_from_swingup_and_balance_of_controller(controller):
    rig = controller.rig
    true_rig = rig.updated(link_inertia=4e-4, action_delay=0.009)
    errors = {"eccentricity": 0.04, "period": 0.015, "jitter": 0.2}
    bench = Bench(true_rig, [[0, np.pi, 0, 0]], exact_errors=errors)
    recorder = controller.start_recording()
    for _ in range(round(10 * rig.control_rate)):
        bench.step([controller.step(bench.readings()[0], period=bench.periods[0])])
    assert np.cos(bench.states[0, 1]) > 0.99

    fitted = identify(recorder.to_columns(), rig).rig
    expected_frequency = PendulumDynamics(true_rig).fundamental_frequency
    assert PendulumDynamics(rig).fundamental_frequency != pytest.approx(expected_frequency, rel=0.01)
    assert PendulumDynamics(fitted).fundamental_frequency == pytest.approx(expected_frequency, rel=0.002)
    assert fitted.action_delay + fitted.drive_lag == pytest.approx(0.009 + rig.drive_lag, abs=0.001)
    assert fitted.angle_eccentricity == pytest.approx([0.04], rel=0.1)
    assert fitted.control_rate == pytest.approx(rig.control_rate / 1.015, rel=0.005)


def test_time_adds_measured_period_or_nominal_one(controller):
    recorder = controller.start_recording()
    for period in (9.0, None, 0, 0.004, [1.5]):
        controller.step([0, 0], period=period)
    assert np.diff(recorder.to_columns()["time"], prepend=0) == pytest.approx([0, 0.005, 0.005, 0.004, 1.5])


def test_reset_ends_recording_once_it_has_samples(controller):
    recorder = controller.start_recording()
    for _ in range(2):
        controller.reset()
        controller.step([0, 0])
    assert recorder.sample_count == 1


def test_recording_controller_rejects_several_rigs(controller):
    controller.start_recording()
    with pytest.raises(ValueError, match="a recording is of one rig, got readings of 2"):
        controller.step(np.zeros((2, 2)))


def test_full_recorder_keeps_first_samples_and_warns(tmp_path):
    recorder = LogRecorder(2, max_samples=2)
    for index in range(5):
        recorder.record_sample(index, [0.1, 2, -3], index / 4)
    with pytest.warns(UserWarning, match="first 2 samples, and lacks the 3"):
        recorder.save(tmp_path / "run.csv")
    expected = "time,x,angle1,angle2,command\n0.000000,0.1,2,-3,0\n1.000000,0.1,2,-3,0.25\n"
    assert (tmp_path / "run.csv").read_text() == expected


def test_save_replaces_file_only_with_overwrite(tmp_path):
    path = tmp_path / "run.csv"
    recorder = LogRecorder(1)
    with pytest.raises(ValueError, match="no sample was recorded"):
        recorder.save(path)
    recorder.record_sample(0, [0, 0], 0)
    recorder.save(path)
    recorder.record_sample(1, [0, 0], 0)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        recorder.save(path)
    assert len(path.read_text().splitlines()) == 2
    recorder.save(path, overwrite=True)
    assert len(path.read_text().splitlines()) == 3
    assert list(tmp_path.iterdir()) == [path]
