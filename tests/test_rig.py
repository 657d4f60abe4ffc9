import json
import pickle
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_pendulum import ENV_ID, Rig
from sb3_pendulum.model.feasibility import find_feasibility_violations
from sb3_pendulum.model.rig import CONTROLLER_KEYS

EXAMPLE_PATH = Path(__file__).parent.parent / "examples" / "my_rig.toml"
VOLTAGE_RIG = Rig(2, drive="voltage", max_voltage=12, max_speed=2)
VOLTAGE_TEXT = b'drive = "voltage"\nmax_voltage = 12\nmax_speed = 2\n'
CALIBRATED_RIG = VOLTAGE_RIG.updated(
    position_scale=-1.02,
    position_zero="-40 cm",
    angle_scale=[1, -1],
    angle_zero=["3 deg", "\N{MINUS SIGN}90°"],
    angle_eccentricity="0.5 deg",
    motor_sign=-1,
    dead_band="600 mV",
    force_bias="-0.15 N",
    backlash="0.5 mm",
    max_slew_rate="0.3 V/ms",
    max_current="2500 mA",
    motor_resistance="2.6 Ω",
)


def test_rig_file_loads_with_bom_crlf_and_overrides(tmp_path):
    rig = Rig.of(EXAMPLE_PATH)
    assert rig.links == 2
    assert rig.link_length == (0.2, 0.25)
    assert rig.half_rail == 0.5
    assert rig.hinge_damping == (0.0002, 0.0002)
    path = tmp_path / "rig.toml"
    path.write_text(EXAMPLE_PATH.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert Rig.of(path) == rig
    changed_rig = gym.make(ENV_ID, rig=path, cart_mass=2).unwrapped.rig
    assert changed_rig.link_length == rig.link_length
    assert changed_rig.cart_mass == 2


def test_rig_converts_units():
    rig = Rig(link_length=["323 mm", "48cm"], link_mass="30 g", angle_noise="0.1 deg", action_delay="5 ms")
    assert rig.link_length + rig.link_mass == pytest.approx([0.323, 0.48, 0.03, 0.03])
    assert (rig.angle_noise, rig.action_delay) == pytest.approx([0.00174533, 0.005])
    rig = Rig(link_inertia="2250 g*cm^2", hinge_damping="1 mN·m·s/rad", control_rate="1 kHz", angle_noise="0.1°")
    assert (*rig.link_inertia, *rig.hinge_damping, rig.period, rig.angle_noise) == pytest.approx(
        [2.25e-4, 1e-3, 1e-3, 0.00174533]
    )


@pytest.mark.parametrize("path", sorted(EXAMPLE_PATH.with_name("rigs").iterdir()), ids=lambda path: path.stem)
def test_example_rig_is_feasible_and_round_trips_through_json(path):
    rig = Rig.of(path)
    assert Rig(**json.loads(json.dumps(asdict(rig)))) == rig
    assert find_feasibility_violations(rig) == []


def test_controller_keys_convert_units_and_round_trip():
    rig = CALIBRATED_RIG
    assert np.degrees([*rig.angle_zero, *rig.angle_eccentricity]) == pytest.approx([3, -90, 0.5, 0.5])
    assert (rig.position_zero, rig.dead_band, rig.force_bias, rig.backlash) == pytest.approx([-0.4, 0.6, -0.15, 5e-4])
    assert (rig.max_slew_rate, rig.max_current, rig.motor_resistance) == pytest.approx([300, 2.5, 2.6])
    assert Rig(**json.loads(json.dumps(asdict(rig)))) == rig
    assert "angle_scale=[1, -1], angle_zero=[0.05236, -1.571]" in rig.describe_changes()
    assert rig.updated(uncertainty={"backlash": "0.1 mm"}).uncertainty == pytest.approx({"backlash": 1e-4})


def test_new_drive_drops_controller_keys_of_previous_drive():
    rig = CALIBRATED_RIG.updated(uncertainty={"dead_band": 0.1}).updated(drive="acceleration", max_acceleration=9)
    assert (rig.dead_band, rig.force_bias, rig.max_current, rig.max_slew_rate) == (0, 0, None, None)
    assert rig.uncertainty == {}
    assert rig.motor_sign == -1
    assert rig.updated(max_slew_rate="2 m/s³").max_slew_rate == 2


def test_pickle_without_controller_keys_equals_new_rig():
    stored_rig = object.__new__(Rig)
    vars(stored_rig).update({key: value for key, value in vars(VOLTAGE_RIG).items() if key not in CONTROLLER_KEYS})
    rig = pickle.loads(pickle.dumps(stored_rig))
    assert rig == VOLTAGE_RIG
    assert hash(rig) == hash(VOLTAGE_RIG)


def test_env_ignores_controller_keys():
    observations = []
    for rig in (VOLTAGE_RIG, CALIBRATED_RIG):
        env = gym.make(ENV_ID, rig=rig)
        env.reset(seed=0)
        observations.append([env.step(np.float32([action]))[0] for action in (1, 0.02, -1)])
    np.testing.assert_array_equal(*observations)


@pytest.mark.parametrize(("key", "value", "unit"), [("max_current", 0.1, "A"), ("max_slew_rate", 0.5, "V/s")])
def test_feasibility_names_drive_limit_that_is_too_low(key, value, unit):
    rig = VOLTAGE_RIG.updated(motor_resistance=2)
    (violation,) = find_feasibility_violations(rig.updated(**{key: value}))
    assert f"raise {key} from {value}" in violation
    advised = float(violation.removesuffix(unit).split()[-1])
    assert find_feasibility_violations(rig.updated(**{key: 1.05 * advised})) == []


def test_rig_infers_link_count_from_lists_or_argument():
    assert Rig(link_mass=[0.1, 0.2, 0.3]).link_length == (0.4,) * 3
    assert Rig.of({"link_length": 0.2}, links=2).link_length == (0.2, 0.2)
    with pytest.raises(ValueError, match="links = 2, but 3"):
        Rig.of(EXAMPLE_PATH, links=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"link_lenght = 0.2", "did you mean 'link_length'"),
        (b"cart_mass = -1", "cart_mass must be a number from 0.01 to 100 kg, got -1"),
        (b"link_length = 40", "from 0.05 to 5 m"),
        (b"", "sets nothing"),
        (b"cart_mass = nan", "cart_mass"),
        (b'cart_mass = "0.5 m"', "cart_mass is in 'm', which is not a unit that converts to kg"),
        (b'cart_mass = "0,5 kg"', "got '0,5 kg'"),
        (b'cart_mass = "1 kg**9**9**9"', "not a unit"),
        (b'angle_noise = "1 percent"', "not a unit that converts to rad"),
        (b'control_rate = "500 rad/s"', "not a unit that converts to Hz"),
        (b"angle_noise = 0.1", 'would be 5.7°: write "0.1 deg" or "0.1 rad"'),
        (b"self = 1", "unknown rig quantity 'self'"),
        (b"cart_mass = " + b"9" * 400, "cart_mass must be a number from 0.01 to 100 kg"),
        (b"cart_mass = " + b"9" * 5000, "not valid TOML"),
        (b"drive = 3", "unknown drive 3"),
        (b'drive = "stepper"', "Choose from: force, acceleration, voltage"),
        (b'drive = "acceleration"', "needs max_acceleration"),
        (b'drive = "voltage"\nmax_voltage = 6', "needs max_speed"),
        (b'drive = "acceleration"\nmax_acceleration = 9\ncart_mass = 1', "cart_mass does not apply"),
        (b"max_voltage = 6", 'max_voltage does not apply to drive = "force"'),
        (b"link_com = 2.15", "too large for a link of 0.1 kg and 0.4 m"),
        (b"encoder_counts = 600\nangular_velocity_noise = 0.1", "measures no such velocity"),
        (b"[uncertainty]\nlink_com = 0.01", "unknown uncertain quantity 'link_com'"),
        (b"position_scale = 0", "position_scale must not be 0"),
        (b"angle_scale = [1, 0]", "angle_scale must not be 0"),
        (b'angle_scale = "-1"', "angle_scale must be a number without quotes or a unit, got '-1'"),
        (b"angle_scale = 2000", "from -1000 to 1000, got 2000"),
        (b"angle_zero = [0, 3]", 'would be 172°: write "3 deg" or "3 rad"'),
        (b"angle_offset = 0.1", "did you mean 'angle_zero'"),
        (b"motor_sign = 0.5", "motor_sign must be 1 or -1, got 0.5"),
        (b"motor_sign = true", "motor_sign must be 1 or -1, got True"),
        (b"dead_band = 0.5", 'dead_band does not apply to drive = "force"'),
        (b'drive = "acceleration"\nmax_acceleration = 9\nforce_bias = 1', "force_bias does not apply"),
        (b"force_bias = -6", "force_bias of -6 N is too large: the maximum is 5 N, which is 50% of motor_force"),
        (VOLTAGE_TEXT + b"dead_band = 7", "the maximum is 6 V"),
        (VOLTAGE_TEXT + b"dead_band = 2\nmax_current = 1\nmotor_resistance = 3", "is 1.5 V.*at max_current"),
        (VOLTAGE_TEXT + b"max_current = 1", "max_current needs motor_resistance"),
        (b"max_current = 1", "max_current does not apply"),
        (b'max_slew_rate = "5 V/s"', "not a unit that converts to N/s"),
        (b"[uncertainty]\nmotor_sign = 0.1", "unknown uncertain quantity 'motor_sign'"),
        (b"cart_mass = 0,5", "not valid TOML.*line 1"),
        (b"links = 3\nlink_mass = [0.1, 0.2]", "one for each of 3 links"),
        (b"[rig]\nlinks = 2", r"remove the line \[rig\]"),
        ("links = 2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_rig_rejects_invalid_file(tmp_path, text, message):
    path = tmp_path / "rig.toml"
    path.write_bytes(text)
    with pytest.raises(ValueError, match=f"rig.toml.*{message}"):
        Rig.of(path)
