"""System identification on logs that the independent derivation simulates."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lagrange import Bench
from rig_logs import create_hanging_bench, record_excitation, record_log

from sb3_pendulum import Rig, identify
from sb3_pendulum.sysid import log_parser
from sb3_pendulum.sysid.excitation import design_excitation
from sb3_pendulum.sysid.log_reader import read_log
from sb3_pendulum.sysid.result import Identification, PoorFitError
from sb3_pendulum.sysid.validation import Validation

MEASURED_RIG = Rig(
    link_length=[0.25, 0.3],
    link_mass=[0.12, 0.08],
    rail_length=1,
    encoder_counts=8192,
    position_resolution=2e-5,
    control_rate=250,
)
TRUE_RIG = MEASURED_RIG.updated(
    link_com=[0.15, 0.13],
    link_inertia=[9e-4, 7e-4],
    hinge_damping=[4e-4, 1e-4],
    cart_mass=0.62,
    cart_friction=1.5,
    cart_dry_friction=0.4,
    action_delay=0.012,
)
SINGLE_LINK_RIG = Rig(link_length=0.3, link_mass=0.1, encoder_counts=4096, control_rate=250)


@cache
def get_driven_log():
    return record_excitation(create_hanging_bench(TRUE_RIG), design_excitation(MEASURED_RIG, 14))


@cache
def get_free_swing_log():
    rig = SINGLE_LINK_RIG.updated(link_inertia=1.1e-3, hinge_damping=3e-4, drive="acceleration", max_acceleration=1)
    return record_log(Bench(rig, [[0, 0.3, 0, 6]]), lambda *_: 0, 2500)[["time", "angle1"]]


def test_identify_command_recovers_driven_rig_within_uncertainty(cli):
    get_driven_log().to_csv("driven.csv", index=False)
    Path("rig.toml").write_text(
        "link_length = [0.25, 0.3]\nlink_mass = [0.12, 0.08]\nrail_length = 1\nencoder_counts = 8192"
    )
    status, output, _ = cli("identify", "driven.csv", "--rig", "rig.toml", "--out", "fitted.toml")
    fitted = Rig.of("fitted.toml")
    assert status == 0
    assert "held-out segments" in output
    assert Path("fitted.png").exists()
    for key in ("link_mass", "link_length", "rail_length", "motor_force"):
        assert getattr(fitted, key) == getattr(TRUE_RIG, key), key
    tolerances = {
        "link_com": 0.02,
        "link_inertia": 0.05,
        "cart_mass": 0.02,
        "cart_friction": 0.15,
        "cart_dry_friction": 0.1,
    }
    for key, tolerance in tolerances.items():
        expected = getattr(TRUE_RIG, key)
        assert getattr(fitted, key) == pytest.approx(expected, rel=tolerance), key
        np.testing.assert_array_less(
            np.abs(np.subtract(getattr(fitted, key), expected)), 5 * np.array(fitted.uncertainty[key]), key
        )
    assert fitted.action_delay + fitted.drive_lag == pytest.approx(0.012, abs=0.001)
    assert "--overwrite" in cli("identify", "driven.csv", "--rig", "rig.toml", "--out", "rig.toml")[2]


def test_identify_lists_undetermined_parameters_and_keeps_given_values():
    result = identify(get_free_swing_log(), SINGLE_LINK_RIG.updated(cart_mass=0.7))
    assert {"cart_mass", "action_delay", "link_com of link 1"} <= set(result.undetermined)
    assert result.rig.cart_mass == 0.7
    assert result.rig.link_com is None
    assert (*result.rig.link_inertia, *result.rig.hinge_damping) == pytest.approx((1.1e-3, 3e-4), rel=0.04)
    assert np.degrees(result.validation.angle_error) < 0.1


def test_identify_accepts_wrapped_angles_and_irregular_samples():
    rng = np.random.default_rng(0)
    log = get_free_swing_log()
    log = log.assign(angle1=(log.angle1 + np.pi) % (2 * np.pi) - np.pi, time=log.time + rng.normal(0, 2e-5, len(log)))
    repeat_counts = rng.choice(3, len(log), p=[0.05, 0.9, 0.05])
    rig = identify(log.iloc[np.repeat(np.arange(len(log)), repeat_counts)], SINGLE_LINK_RIG).rig
    assert (*rig.link_inertia, *rig.hinge_damping) == pytest.approx((1.1e-3, 3e-4), rel=0.04)


CSV_DIALECTS = {
    "comments": lambda table: "My rig, 3 May\n# time in s, angle1 in rad\n\n" + table.to_csv(index=False) + "# done\n",
    "decimal commas": lambda table: table.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda table: table.to_csv(index=False, decimal=","),
    "tabs and a BOM": lambda table: "\ufeff" + table.assign(note="ok").to_csv(sep="\t", lineterminator="\r\n"),
    "numpy": lambda table: "# " + table.to_csv(index=False, sep=" "),
    "units": lambda table: (table * [1000, 4096 / 2 / np.pi]).to_csv(
        index=False, header=["Time (MS)", "angle 1 [counts]"]
    ),
    "row of units": lambda table: (
        "time,angle1\n[ms],deg\n" + (table * [1000, 180 / np.pi]).to_csv(index=False, header=False)
    ),
    "decimal commas and dates": lambda table: table.assign(date="3.5.2026").to_csv(index=False, sep=";", decimal=","),
    "truncated last line": lambda table: table.to_csv(index=False) + "10.0,1",
}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_read_log_parses_csv_dialect(dialect, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(CSV_DIALECTS[dialect](get_free_swing_log()), encoding="utf-8", newline="")
    pd.testing.assert_frame_equal(pd.DataFrame(read_log(path, SINGLE_LINK_RIG).columns), get_free_swing_log())


@pytest.mark.parametrize(
    ("add_fault", "message"),
    [
        (lambda log: log.assign(angle1=np.degrees(log.angle1), angle2=np.degrees(log.angle2)), "are in degrees"),
        (
            lambda log: log.assign(angle1=log.angle1 * 8192 / 2 / np.pi, angle2=log.angle2 * 8192 / 2 / np.pi),
            "encoder counts",
        ),
        (lambda log: log.assign(angle2=log.angle1 + log.angle2), "world angles"),
        (lambda log: log.assign(angle1=log.angle1 + np.pi, angle2=log.angle1 + log.angle2 + np.pi), "world angles"),
        (lambda log: log.assign(angle1=log.angle2, angle2=log.angle1), "angle1 and angle2 are swapped"),
        (lambda log: log.assign(angle1=log.x, x=log.angle1), "x and angle1 are swapped"),
        (lambda log: log.assign(command=log.x, x=log.command), "x and command are swapped"),
        (
            lambda log: log.assign(angle1=np.degrees(log.angle1), angle2=-np.degrees(log.angle2)),
            "are in degrees",
        ),
        (lambda log: log.assign(x=1000 * log.x), r"x \[mm\]"),
        (lambda log: log.assign(time=1000 * log.time), r"time \[ms\]"),
        (lambda log: log.drop(columns="angle2"), "no column angle2"),
        (lambda log: log.rename(columns={"x": "position"}), "commands but no column x"),
        (lambda log: log.assign(angle2=0), "angle2 never changes"),
        (lambda log: log.assign(angle3=0), "the rig has links = 2"),
        (lambda log: log.assign(x="left"), "values of x are not numbers, such as 'left'"),
        (lambda log: log[:30], "only 30 samples"),
    ],
)
def test_identify_names_log_fault(add_fault, message):
    with pytest.raises(ValueError, match=message):
        identify(add_fault(get_driven_log()), MEASURED_RIG)


@pytest.mark.parametrize(
    ("column", "expected_signs"),
    [("angle1", (1, -1, 1, 1)), ("angle2", (1, 1, -1, 1)), ("x", (-1, 1, 1, 1)), ("command", (1, 1, 1, -1))],
)
def test_identify_finds_reversed_part(column, expected_signs):
    log = get_driven_log()
    rig = identify(log.assign(**{column: -log[column]}), MEASURED_RIG).rig
    assert (rig.position_scale, *rig.angle_scale, rig.motor_sign) == expected_signs
    assert rig.link_com == pytest.approx(TRUE_RIG.link_com, rel=0.03)


def test_identify_finds_zeros_and_sign_of_absolute_encoders():
    log = get_driven_log()
    rig = identify(log.assign(angle1=(2 - log.angle1) % (2 * np.pi), angle2=log.angle2 - 1), MEASURED_RIG).rig
    assert rig.angle_scale == (-1, 1)
    assert rig.angle_zero == pytest.approx([2, -1], abs=0.003)


def test_identify_finds_loop_rate_of_two_links_from_counted_time():
    log = get_driven_log()
    rig = identify(log.assign(time=np.arange(len(log)) / 255), MEASURED_RIG.updated(control_rate=255)).rig
    assert rig.control_rate == pytest.approx(250, rel=0.003)
    assert rig.position_scale == 1


def test_identify_rejects_wrong_link_length():
    with pytest.raises(PoorFitError, match="link_length"):
        identify(get_driven_log(), MEASURED_RIG.updated(link_length=[0.4, 0.3]))


def test_identify_command_writes_no_rig_after_poor_fit(cli):
    get_driven_log().drop(columns="angle2").to_csv("double.csv")
    Path("rig.toml").write_text("link_length = 0.25\nrail_length = 1")
    status, _, errors = cli("identify", "double.csv", "--rig", "rig.toml")
    assert status == 1
    assert "does not explain" in errors
    assert not Path("fitted.toml").exists()
    assert Path("fitted.rejected.png").exists()


def test_save_keeps_unprintable_text_in_comments(tmp_path):
    validation = Validation(0.01, 0.0, 1.0, True, [], [])
    rig = TRUE_RIG.updated(uncertainty={"link_com": [0.001, 0.002], "cart_mass": 0.01})
    note = 'log "ü".csv\ngravity = 1\x00\udcff'
    path = tmp_path / "fitted.toml"
    Identification(MEASURED_RIG, rig, validation, [], np.zeros(2), [note]).save(path)
    assert Rig.of(path) == rig
    assert r'# log "ü".csv\ngravity = 1\x00\udcff' in path.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("text", ["time,angle1\n" + "0,5,1,5\n" * 60, "time,angle1\n" + "1,1,5\n" * 60])
def test_read_log_rejects_decimal_commas_with_comma_separator(text, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(text)
    with pytest.raises(ValueError, match="more values than its header"):
        read_log(path, SINGLE_LINK_RIG)


@pytest.mark.parametrize(("header", "row"), [("time [ms],angle1", '"1,590",0.25'), ("time [ms];angle1", "1.590;0,25")])
def test_read_log_rejects_ambiguous_thousands_separator(header, row, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(f"{header}\n" + f"{row}\n" * 60)
    with pytest.raises(ValueError, match=r"ambiguous: it can mean 1590 or 1\.590"):
        read_log(path, SINGLE_LINK_RIG)


def test_read_log_maps_custom_titles(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text((get_free_swing_log() * [1, 180 / np.pi]).to_csv(index=False, header=["t", "theta"]))
    with pytest.raises(ValueError, match="--column time=t"):
        read_log(path, SINGLE_LINK_RIG)
    np.testing.assert_allclose(
        read_log(path, SINGLE_LINK_RIG, {"time": "t", "angle1": "theta [deg]"}).columns["angle1"],
        get_free_swing_log().angle1,
    )


def test_identify_reports_dropped_lines(tmp_path):
    lines = get_free_swing_log().to_csv(index=False).splitlines()
    lines[100:102] = ["Homing done", lines[100] + lines[101]]
    path = tmp_path / "log.csv"
    path.write_text("\n".join(lines) + "\n")
    assert "rows read: 2,498; damaged rows dropped: 1; status lines skipped: 1." in str(identify(path, SINGLE_LINK_RIG))


def test_identify_rejects_oversized_file(tmp_path, monkeypatch):
    path = tmp_path / "log.csv"
    get_free_swing_log().to_csv(path)
    monkeypatch.setattr(log_parser, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="larger than"):
        identify(path, SINGLE_LINK_RIG)
