"""`identify` on logs with the faults of real recordings, simulated by the independent derivation."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from lagrange import Bench
from rig_logs import create_hanging_bench, record_excitation, record_free_swing, record_log

from sb3_pendulum import Rig, identify
from sb3_pendulum.model.inertial_parameters import compute_bare_link_inertias
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.recipes.domain_randomization import compute_training_spread
from sb3_pendulum.sysid.excitation import design_excitation
from sb3_pendulum.sysid.exclusions import Cause
from sb3_pendulum.sysid.raw_signals import apply_backlash
from sb3_pendulum.sysid.result import PoorFitError

MEASURED_RIG = Rig(
    link_length=0.32,
    link_mass=0.1,
    cart_mass=0.5,
    drive="voltage",
    max_voltage=12,
    motor_force=14,
    max_speed=1.5,
    rail_length=0.8,
    encoder_counts=4096,
    position_resolution=4e-5,
)
TRUE_RIG = MEASURED_RIG.updated(
    link_com=0.16, link_inertia=9e-4, hinge_damping=2e-4, cart_mass=0.7, cart_friction=1.5, action_delay=0.008
)
#: The length of the simple pendulum with the true rig's period.
TRUE_LENGTH = 0.16 + 9e-4 / (0.1 * 0.16)


@cache
def get_excitation():
    return design_excitation(MEASURED_RIG, 20)


@cache
def get_driven_log():
    return record_excitation(create_hanging_bench(TRUE_RIG), get_excitation())


@cache
def get_swing_log():
    return record_free_swing(TRUE_RIG, 2.4, 10)


def compute_equivalent_lengths(rigs):
    links = compute_bare_link_inertias(rigs)
    return (links.com + links.inertia / (links.mass * links.com))[:, 0]


def assert_true_link(rig, tolerance=0.005):
    assert compute_equivalent_lengths(RigBatch.from_rigs([rig])) == pytest.approx(TRUE_LENGTH, rel=tolerance)


def assert_true_cart(rig):
    assert rig.cart_mass == pytest.approx(TRUE_RIG.cart_mass, rel=0.03)
    assert rig.action_delay + rig.drive_lag == pytest.approx(TRUE_RIG.action_delay, abs=0.001)


def test_clean_logs_change_no_calibration_key():
    result = identify([get_swing_log(), get_driven_log()], MEASURED_RIG)
    assert not result.rig.has_calibration
    assert (result.rig.control_rate, result.rig.motor_force) == (100, 14)
    assert not (result.exclusions or result.corrections or result.notes)
    assert_true_link(result.rig)
    assert_true_cart(result.rig)


def test_hand_is_excluded_and_named_by_time(tmp_path):
    result = identify(record_free_swing(TRUE_RIG, 1.5, 6, lift_seconds=5), MEASURED_RIG)
    ((_, start_time, stop_time, cause),) = result.exclusions
    assert cause is Cause.LINKS
    assert start_time < 1
    assert stop_time == pytest.approx(5.1, abs=0.15)
    assert f"left out {start_time:.1f}–{stop_time:.1f} s (a hand" in str(result)
    assert "sb3-pendulum excite" in str(result)
    assert_true_link(result.rig)
    result.plot(tmp_path / "fit.png")
    assert (tmp_path / "fit.png").stat().st_size > 10_000


def test_hand_may_take_most_of_log():
    assert_true_link(identify(record_free_swing(TRUE_RIG, 1.5, 5, lift_seconds=40), MEASURED_RIG).rig)


def test_log_ends_at_slip_but_not_at_bad_readings():
    log = get_swing_log().copy()
    log.loc[:2, "angle1"] = 0
    log.loc[300:301, "angle1"] += 1
    log.loc[700:, "angle1"] += 0.15
    result = identify(log, MEASURED_RIG)
    assert [exclusion.cause for exclusion in result.exclusions] == [Cause.STALE_SAMPLE, Cause.LINKS, Cause.SLIP]
    assert result.exclusions[2].start_time == pytest.approx(7, abs=0.05)
    assert not result.rig.has_calibration
    assert_true_link(result.rig)


def test_rest_is_skipped_after_heavily_damped_swing():
    result = identify(record_free_swing(TRUE_RIG.updated(hinge_damping=0.007), 0.6, 25), MEASURED_RIG)
    assert not result.exclusions
    assert result.rig.hinge_damping == pytest.approx([0.007], rel=0.03)
    assert_true_link(result.rig)


def test_dead_drive_and_stale_sample_are_excluded():
    log = get_driven_log()
    dead_log = log.iloc[[0] * 150].assign(time=np.arange(-150, 0) / 100, command=5.0)
    log = pd.concat([dead_log, log], ignore_index=True)
    log.loc[0, "x"] = 0.04
    result = identify(log, MEASURED_RIG)
    assert [exclusion.cause for exclusion in result.exclusions] == [Cause.STALE_SAMPLE, Cause.DEAD_DRIVE]
    assert result.exclusions[1].stop_time == pytest.approx(1.6, abs=0.15)
    assert_true_cart(result.rig)


def test_end_stop_is_excluded():
    bench = Bench(TRUE_RIG, [[0.25, np.pi, 0, 0]])

    def push_into_end_stop(step, _):
        if bench.states[0, 0] > 0.385:
            impulse = bench.chain.compute_impulse_response(bench.states.T)[:, 0]
            bench.states[0, 2:] -= impulse * max(bench.states[0, 2], 0) / impulse[0]
        return 4.0 if step < 100 else -2.0

    result = identify([get_driven_log(), record_log(bench, push_into_end_stop, 200)], MEASURED_RIG)
    assert not result.rig.has_calibration
    assert (1, Cause.END_STOP) in [(exclusion.log_index, exclusion.cause) for exclusion in result.exclusions]
    assert_true_cart(result.rig)


@cache
def get_balance_log():
    """State feedback on the encoders' differences, which follows steps in x."""
    bench = Bench(TRUE_RIG, [[0, 0.02, 0, 0]])
    previous_readings = bench.readings()[0]

    def compute_command(step, readings):
        nonlocal previous_readings
        speed, rate = (readings - previous_readings) * 100
        previous_readings = readings
        position_error = readings[0] - 0.05 * np.sign(np.sin(step / 47))
        return np.clip(12 * position_error + 20 * speed + 48 * (readings[1] + np.pi) + 7 * rate, -12, 12)

    log = record_log(bench, compute_command, 1500)
    assert np.abs(log.angle1 + np.pi).max() < 0.3
    return log


def test_balancing_is_fitted_and_scored_over_short_horizon():
    result = identify(get_balance_log(), MEASURED_RIG)
    assert result.validation.seconds < 0.7
    assert not result.rig.has_calibration
    assert_true_link(result.rig, tolerance=0.02)
    assert_true_cart(result.rig)


def test_zero_at_upright_is_found_from_balancing_with_slack_belt():
    log = get_balance_log()
    rig = identify(log.assign(angle1=log.angle1 + np.pi, x=log.x + 5e-4 * np.tanh(log.command)), MEASURED_RIG).rig
    assert np.abs(rig.angle_zero) == pytest.approx([np.pi], abs=0.01)
    assert (rig.position_scale, *rig.angle_scale) == (1, 1)


def test_log_of_every_second_period_keeps_rate_and_delay():
    with pytest.warns(UserWarning, match="control_rate is 100 Hz, but the commands were logged at 50 Hz"):
        rig = identify(get_driven_log()[::2], MEASURED_RIG).rig
    assert rig.control_rate == 100
    assert_true_cart(rig)


def test_refit_to_swing_keeps_only_uncertainty_of_drive():
    first_rig = identify(get_driven_log(), MEASURED_RIG).rig
    rig = identify(get_swing_log(), first_rig).rig
    assert rig.uncertainty["cart_mass"] == first_rig.uncertainty["cart_mass"]
    assert rig.correlation["action_delay"] == first_rig.correlation["action_delay"]
    assert len(rig.uncertainty.keys() & {"link_com", "link_inertia"}) == 1


@pytest.mark.parametrize(
    ("changes", "key"), [({"motor_force": 42}, "motor_force"), ({"max_voltage": 4}, "max_voltage")]
)
def test_wrong_limit_of_drive_is_named(changes, key):
    with warnings.catch_warnings(action="error"), pytest.raises((UserWarning, PoorFitError), match=key):
        identify(get_driven_log(), MEASURED_RIG.updated(**changes))


def test_belt_give_is_reported_and_does_not_bias_fit():
    log = get_driven_log()
    result = identify(log.assign(x=log.x + 8e-4 * np.tanh(log.command)), MEASURED_RIG)
    assert "by up to 0.8" in str(result)
    assert_true_link(result.rig)
    assert_true_cart(result.rig)


def test_errors_of_sensors_and_drive_are_written_to_rig_file(tmp_path):
    errors = {"angle_eccentricity": [0.06], "dead_band": 1.5, "force_bias": 0.4, "backlash": 8e-4}
    true_rig = TRUE_RIG.updated(**errors, control_rate=97)
    logs = [record_free_swing(true_rig, 2.4, 10), record_excitation(create_hanging_bench(true_rig), get_excitation())]
    identify(logs, MEASURED_RIG).save(tmp_path / "fitted.toml")
    rig = Rig.of(tmp_path / "fitted.toml")
    for key, expected in errors.items():
        assert getattr(rig, key) == pytest.approx(expected, rel=0.1), key
    assert rig.control_rate == pytest.approx(97)
    assert identify(logs, rig).corrections == []


@pytest.mark.parametrize(("column", "factor"), [("x", 0.5), ("x", 1.2), ("angle1", 4), ("angle1", 0.83)])
def test_scale_is_found(column, factor):
    logs = [get_swing_log(), get_driven_log()]
    rig = identify(
        [log.assign(**{column: factor * log[column]}) if column in log else log for log in logs], MEASURED_RIG
    ).rig
    expected = (1 / factor, 1) if column == "x" else (1, 1 / factor)
    assert (rig.position_scale, *rig.angle_scale) == pytest.approx(expected, rel=0.005)
    assert_true_cart(rig)


def test_scale_of_counts_corrects_resolution_and_round_trips():
    log = get_driven_log()
    log = log.assign(x=np.rint(log.x / 4e-5)).rename(columns={"x": "x [counts]"})
    rig = identify(log, MEASURED_RIG.updated(position_resolution=2e-5)).rig
    assert (rig.position_resolution, rig.position_scale) == pytest.approx((4e-5, 2), rel=0.01)
    assert identify(log, rig).rig.position_scale == rig.position_scale


def test_small_swings_cannot_attribute_wrong_scale():
    log = get_balance_log()
    with pytest.raises(ValueError, match=r"either position_scale .* 2\.0\d, or angle_scale .* add a free swing"):
        identify(log.assign(x=log.x / 2), MEASURED_RIG)


def test_small_zero_offsets_are_reported_for_each_log_and_not_written():
    offsets = np.radians([2, -1.5])
    logs = [
        log.assign(angle1=log.angle1 + offset)
        for log, offset in zip([get_swing_log(), get_driven_log()], offsets, strict=True)
    ]
    result = identify(logs, MEASURED_RIG)
    assert np.ravel(list(result.log_zeros.values())) == pytest.approx(offsets, abs=1e-3)
    assert "recording 2: the zero offset of angle1 is -1.5°" in str(result)
    assert result.rig.angle_zero == (0,)


@pytest.mark.parametrize("degrees", [-25, 180])
def test_large_zero_offset_is_written_in_raw_units(degrees):
    log = get_swing_log()
    rig = MEASURED_RIG.updated(angle_scale=-2, max_slew_rate=500)
    rig = identify(log.assign(angle1=(np.radians(degrees) - log.angle1) / 2), rig).rig
    assert np.cos(2 * rig.angle_zero[0] - np.radians(degrees)) > np.cos(0.002)
    assert (rig.angle_scale, rig.max_slew_rate) == ((-2,), 500)


def test_wrapped_counters_are_unwrapped():
    log = get_driven_log()
    counts = {"time": log.time, "command": log.command, "x [counts]": np.rint(log.x / 4e-5) % 2**16}
    counts["angle1 [counts]"] = np.rint(log.angle1 * 4096 / 2 / np.pi) % 2**16
    with pytest.warns(UserWarning, match="the counter of x wraps"):
        rig = identify(counts, MEASURED_RIG).rig
    assert not rig.has_calibration
    assert_true_cart(rig)


def test_zero_of_x_at_end_is_named():
    log = get_driven_log()
    with pytest.warns(UserWarning, match="zero of x is not in the middle"):
        assert identify(log.assign(x=log.x + 0.4), MEASURED_RIG).rig.position_zero == 0.4


@pytest.mark.parametrize(
    ("changes", "key"), [({"motor_force": 4, "cart_mass": 0.2}, "motor_force"), ({"max_speed": 0.9}, "max_speed")]
)
def test_contradicted_key_is_named_and_corrected(changes, key):
    with pytest.warns(UserWarning, match=f"{key} contradicts the data"):
        rig = identify([get_swing_log(), get_driven_log()], MEASURED_RIG.updated(**changes)).rig
    assert getattr(rig, key) == pytest.approx(getattr(TRUE_RIG, key), rel=0.15)
    assert rig.link_com is None or rig.link_com == pytest.approx([0.16], rel=0.1)


def test_acceleration_drive_with_wrong_gain_is_rejected():
    rig = MEASURED_RIG.updated(drive="acceleration", max_acceleration=10)
    log = record_excitation(create_hanging_bench(rig), design_excitation(rig, 10))
    with pytest.raises(ValueError, match=r"accelerates 0\.50 times"):
        identify(log.assign(command=2 * log.command), rig.updated(max_acceleration=20))


def test_commands_of_another_run_are_rejected():
    log = get_driven_log()
    with pytest.raises(PoorFitError):
        identify([get_swing_log(), log.assign(command=np.roll(log.command, 170))], MEASURED_RIG)


def test_rigs_sampled_from_fit_keep_measured_period():
    rig = identify(get_driven_log()[:500], MEASURED_RIG).rig

    def measure_length_spread(rig):
        rigs = compute_training_spread(rig, is_wide=False).sample_rigs(
            RigBatch.from_rigs([rig] * 500), np.random.default_rng(0)
        )
        return compute_equivalent_lengths(rigs).std()

    assert measure_length_spread(rig) < 1.1 * measure_length_spread(rig.updated(uncertainty={}))
    assert measure_length_spread(rig) < 0.9 * measure_length_spread(rig.updated(correlation={}))


def test_apply_backlash_matches_sequential_follower():
    positions = np.random.default_rng(0).normal(size=1000).cumsum()
    expected = [positions[0]]
    for position in positions[1:]:
        expected.append(np.clip(expected[-1], position - 3, position + 3))
    np.testing.assert_allclose(apply_backlash(positions, 6), expected)
