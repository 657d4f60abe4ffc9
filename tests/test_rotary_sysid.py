"""`identify` and `excite` on a rotary base, with logs of the independent derivation."""

from pathlib import Path

import numpy as np
import pytest
from rig_logs import create_hanging_bench, record_excitation, record_free_swing, record_log

from sb3_pendulum import Rig, identify
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.sysid.contradictions import check_range
from sb3_pendulum.sysid.excitation import design_excitation, generate_burst
from sb3_pendulum.sysid.excitation_feedback import Excitation, TrackingError
from sb3_pendulum.sysid.link_regression import LinkRegression
from sb3_pendulum.sysid.log_diagnostics import diagnose_log
from sb3_pendulum.sysid.log_reader import read_log
from sb3_pendulum.sysid.resampling import resample_part

RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"
QUBE = Rig.of(RIGS_DIRECTORY / "qube_servo2.toml").updated(arm_range=10, force_bias=-6e-4, dead_band=0.3)
UNMEASURED_KEYS = ("arm_damping", "arm_dry_friction", "arm_spring", "force_bias", "dead_band", "action_delay")
MEASURED_QUBE = QUBE.updated(arm_inertia=1e-4, link_com=None, link_inertia=None, **dict.fromkeys(UNMEASURED_KEYS))
FREE_ARM = Rig.of(RIGS_DIRECTORY / "edukit.toml").updated(arm_range=None)


def record_sines(rig, seconds, amplitudes_by_frequency):
    """The response to a sum of cosines. The frequencies are in rad/s, and may be 0."""
    times = np.arange(round(seconds * rig.control_rate)) * rig.period
    commands = sum(amplitude * np.cos(frequency * times) for frequency, amplitude in amplitudes_by_frequency.items())
    return record_log(create_hanging_bench(rig), lambda step, _: commands[step], len(times))


def create_regression(log, rig):
    return LinkRegression(resample_part(read_log(log, rig).columns, 0, True, rig), rig)


@pytest.fixture(scope="module")
def qube_log():
    return record_sines(QUBE, 6, {2.1: 0.9, 8: 0.9, 23: 0.9, 51: 0.9})


@pytest.fixture(scope="module")
def spinning_log():
    """The arm makes several turns, at up to 7 rad/s."""
    return record_sines(FREE_ARM, 5, {0: 0.6, 2: 6, 9: 10, 21: 15})


def test_command_fits_arm_from_degrees_and_reports_in_them(cli, qube_log):
    columns = {"x": "arm_angle [deg]", "angle1": "angle1 [deg]"}
    log = qube_log.assign(x=np.degrees(qube_log["x"]), angle1=-np.degrees(qube_log["angle1"]))
    log.rename(columns=columns).to_csv("log.csv", index=False)
    given = {key: value for key, value in vars(MEASURED_QUBE).items() if value and not isinstance(value, dict)}
    Path("measured.toml").write_text(
        "\n".join(f"{key} = {list(value) if isinstance(value, tuple) else value!r}" for key, value in given.items())
    )
    status, output, _ = cli("identify", "log.csv", "--rig", "measured.toml")
    assert status == 0
    assert "° in arm_angle" in output
    assert "N·m" in next(line for line in output.splitlines() if "force_bias" in line)
    fitted = Rig.of("fitted.toml")
    assert (fitted.base, fitted.angle_scale, fitted.position_scale) == ("rotary", (-1,), 1)
    for key in ("arm_inertia", "arm_dry_friction", "arm_spring", "force_bias", "dead_band"):
        assert getattr(fitted, key) == pytest.approx(getattr(QUBE, key), rel=0.15), key
    assert fitted.arm_damping == pytest.approx(QUBE.arm_damping, rel=0.3)
    assert fitted.action_delay + fitted.drive_lag == pytest.approx(QUBE.action_delay, abs=1e-3)


def test_scale_of_counts_corrects_arm_encoder_counts(qube_log):
    log = qube_log.assign(x=qube_log["x"] * QUBE.arm_encoder_counts / (2 * np.pi)).rename(columns={"x": "motor"})
    fitted = identify(log, MEASURED_QUBE.updated(arm_encoder_counts=1024), columns={"arm_angle": "motor [counts]"}).rig
    assert fitted.position_scale == pytest.approx(0.5, rel=0.01)
    assert fitted.arm_encoder_counts == pytest.approx(QUBE.arm_encoder_counts, rel=0.01)


def test_slow_motion_blames_arm_length_and_not_scale_of_arm():
    log = record_sines(FREE_ARM, 4, {9: 6, 21: 9})
    fitted = identify(log, FREE_ARM.updated(arm_length=1.08 * FREE_ARM.arm_length)).rig
    assert (fitted.position_scale, *fitted.angle_scale) == (1, 1)
    assert fitted.arm_length == pytest.approx(FREE_ARM.arm_length, rel=0.01)


def test_long_logs_do_not_turn_small_model_error_into_wrong_scale():
    log = record_sines(FREE_ARM, 3, {7.4: 6, 21: 6})
    # This distortion is at most 0.09°. By the noise alone, it is a significant error of 4% in angle_scale.
    angles = log["angle1"] + 0.006 * log["angle1"] ** 3
    rng = np.random.default_rng(0)
    fitted = identify([log.assign(angle1=rng.normal(angles, 0.002)) for _ in range(15)], FREE_ARM).rig
    assert (fitted.position_scale, *fitted.angle_scale, fitted.arm_length) == (1, 1, FREE_ARM.arm_length)


def test_degrees_without_unit_are_named(qube_log):
    with pytest.raises(ValueError, match=r"give its unit, as in arm_angle \[deg\]"):
        identify(qube_log.assign(x=np.degrees(qube_log["x"])), MEASURED_QUBE)


@pytest.mark.parametrize(
    ("rig", "titles", "columns", "message"),
    [
        (Rig(), ["arm_angle"], {}, 'it has arm_angle, so the rig needs base = "rotary"'),
        (QUBE, ["arm_angle", "x"], {}, "2 columns for x"),
        (QUBE, ["a"], {"x": "a", "arm_angle": "a"}, "x and arm_angle are the same column"),
        (QUBE, ["command"], {}, "no column arm_angle"),
    ],
)
def test_unclear_position_column_is_rejected(rig, titles, columns, message):
    with pytest.raises(ValueError, match=message):
        read_log(dict.fromkeys(["time", "angle1", *titles], np.arange(100.0)), rig, columns)


def test_free_arm_is_fitted_from_wrapped_readings(spinning_log, tmp_path):
    assert np.ptp(spinning_log["x"]) > 2 * np.pi
    log = spinning_log.assign(x=spinning_log["x"] % (2 * np.pi))
    result = identify(log, FREE_ARM.updated(arm_length=1.07 * FREE_ARM.arm_length, action_delay=0))
    assert (result.notes, result.exclusions) == ([], [])
    result.save(tmp_path / "fitted.toml")
    fitted = Rig.of(tmp_path / "fitted.toml")
    assert (fitted.arm_range, fitted.position_scale, fitted.position_zero) == (None, 1, 0)
    assert fitted.arm_length == pytest.approx(FREE_ARM.arm_length, rel=0.01)


@pytest.mark.parametrize("factor", [1, -3])
def test_regression_has_centrifugal_term_for_any_scale_of_arm(spinning_log, factor):
    result = create_regression(spinning_log, FREE_ARM).fit_coefficients(np.diag([factor, 1, 1]), np.zeros(1))
    assert result.residual < 0.1
    assert result.position_gain == pytest.approx(1 / factor, rel=0.03)


def test_fast_sine_is_not_taken_for_swapped_columns():
    log = record_sines(QUBE.updated(dead_band=0), 2, {55: 1.5})
    assert diagnose_log(create_regression(log, QUBE), np.eye(3), QUBE).messages == ()


def test_excitation_identifies_three_links():
    links = {"link_length": [0.2, 0.25, 0.3], "link_mass": 0.1, "hinge_damping": 1e-4, "encoder_counts": 40_000}
    measured = Rig(base="rotary", arm_length=0.3, drive="acceleration", max_acceleration=30, control_rate=250, **links)
    hidden = measured.updated(link_com=[0.11, 0.14, 0.13], action_delay=0.004, angle_scale=[1, -1, 1])
    driven_log = record_excitation(create_hanging_bench(hidden), design_excitation(measured, seconds=6))
    fitted = identify([record_free_swing(hidden, 1.5, 3), driven_log], measured).rig
    assert fitted.angle_scale == hidden.angle_scale
    fitted_frequency, expected = (PendulumDynamics(item).fundamental_frequency for item in (fitted, hidden))
    assert fitted_frequency == pytest.approx(expected, rel=0.002)
    assert fitted.action_delay + fitted.drive_lag == pytest.approx(hidden.action_delay, abs=5e-4)


def test_burst_compensates_for_spring():
    (actions, positions), (free_actions, free_positions) = (
        generate_burst(PendulumDynamics(rig), 500, np.random.default_rng(0))
        for rig in (QUBE, QUBE.updated(arm_spring=0))
    )
    differences = actions - free_actions * np.ptp(positions) / np.ptp(free_positions)
    np.testing.assert_allclose(QUBE.motor_torque * differences, QUBE.arm_spring * positions, atol=1e-12)


def test_burst_moves_short_arm_far_beyond_backlash():
    rig = Rig.of(RIGS_DIRECTORY / "qube_servo2.toml")
    _, positions = generate_burst(PendulumDynamics(rig), 750, np.random.default_rng(0))
    assert np.abs(positions).max() * rig.arm_length > 0.025


def test_excitation_takes_wrapped_readings_only_of_free_arm():
    free, limited = (
        Excitation.from_motion(PendulumDynamics(rig), np.zeros(2), np.zeros(2))
        for rig in (FREE_ARM, FREE_ARM.updated(arm_range=6))
    )
    position = 2 * np.pi - 0.001
    expected = free.compute_command(0, -0.001, -0.001 / FREE_ARM.period)
    assert free.compute_command(0, position, position / FREE_ARM.period) == pytest.approx(expected)
    with pytest.raises(TrackingError):
        limited.compute_command(0, position, 0)


def test_new_position_zero_keeps_torque_of_spring():
    rig, notes = check_range(QUBE.updated(arm_range=4), np.array([1.5, 2.5]))
    assert "The zero of arm_angle" in notes[0]
    assert rig.force_bias + QUBE.arm_spring * rig.position_zero == pytest.approx(QUBE.force_bias, rel=0.01)
