"""The package's `ImperfectPlant` against the independent derivation, in open loop."""

from dataclasses import asdict

import numpy as np
import pytest
from lagrange import Bench, get_standard_amounts

from sb3_pendulum import Rig
from sb3_pendulum.model.imperfections import Imperfections, get_standard_imperfections
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.imperfect_plant import ImperfectPlant

DEGREE = np.radians(1)
STEP_COUNT = 60
_LINKS = {"link_length": [0.25, 0.35], "link_mass": [0.15, 0.1], "hinge_damping": 1e-4, "control_rate": 250}
#: They have no encoders, whose quantization would hide a small effect.
RIGS = {
    "force": Rig(**_LINKS, cart_friction=1, motor_force=5),
    "acceleration": Rig(**_LINKS, drive="acceleration", max_acceleration=8),
    "voltage": Rig(**_LINKS, drive="voltage", max_voltage=12, max_speed=1.5, motor_force=6),
}


class UpperBoundGenerator:
    """A random generator whose uniform samples equal the upper bound, so that each error equals its amount."""

    def uniform(self, low, high, size):
        return np.full(size, high, float)

    def random(self, size):
        return self.uniform(0, 1, size)


def create_plant(rig, states, imperfections, rng):
    count = len(states)
    plant = ImperfectPlant(rig, RigBatch.from_rigs([rig] * count), [imperfections] * count, rng, physics_steps=2)
    plant.reset_states(np.arange(count), np.array(states, float))
    return plant


def simulate_both(rig, **errors):
    """Return the raw readings of the plant and of the bench with the same `errors`, each by step, row and sensor."""
    states = [[0.1, 3.0, 3.3, 0, 0, 0], [-0.2, 0.2, -0.1, 0, 0, 0], [0, 1.5, 2.5, -0.1, 2, -1]]
    rng = UpperBoundGenerator()
    plant = create_plant(rig, states, Imperfections(**errors), rng)
    bench = Bench(rig, states, exact_errors=errors)
    plant_readings, bench_readings = [], []
    for step in range(STEP_COUNT):
        actions = 0.7 * np.cos(step * np.array([0.2, 0.15, 0.1]))
        bench.step(rig.max_command * actions)
        if "jitter" in errors:
            # The plant gets the periods that the bench sampled.
            relative_errors = bench.periods * rig.control_rate / (1 + errors.get("period", 0)) - 1
            rng.uniform = lambda low, high, size, values=relative_errors / errors["jitter"]: values
        plant.apply_action(actions)
        plant_readings.append(plant.read_sensors().T)
        bench_readings.append(bench.readings())
    return np.array([plant_readings, bench_readings])


@pytest.fixture(scope="module")
def ideal_readings():
    return {drive: simulate_both(rig) for drive, rig in RIGS.items()}


def assert_effects_agree(readings, ideal_readings, tolerance):
    """Compare the changes from `ideal_readings`. `tolerance` is a fraction of each row's largest change."""
    plant_effects, bench_effects = readings - ideal_readings
    effect_sizes = np.abs(bench_effects).max(axis=(0, 2))
    assert effect_sizes.min() > 1e-4
    np.testing.assert_array_less(np.abs(plant_effects - bench_effects).max(axis=(0, 2)) / effect_sizes, tolerance)


@pytest.mark.parametrize("drive", RIGS)
def test_plant_without_errors_matches_bench(drive, ideal_readings):
    plant_readings, bench_readings = ideal_readings[drive]
    np.testing.assert_allclose(plant_readings, bench_readings, atol=1e-5)


@pytest.mark.parametrize("drive", RIGS)
@pytest.mark.parametrize(
    ("name", "value", "tolerance"),
    [
        ("zero", 3 * DEGREE, 1e-6),
        ("eccentricity", -4 * DEGREE, 1e-4),
        ("slope", DEGREE, 0.06),
        ("period", 0.02, 0.03),
        ("jitter", 0.2, 0.1),
        ("backlash", 1e-3, 0.12),
    ],
)
def test_imperfection_matches_bench(name, value, tolerance, drive, ideal_readings):
    assert_effects_agree(simulate_both(RIGS[drive], **{name: value}), ideal_readings[drive], tolerance)


def test_dead_band_matches_bench(ideal_readings):
    assert_effects_agree(simulate_both(RIGS["voltage"], dead_band=0.15), ideal_readings["voltage"], 1e-3)


@pytest.mark.parametrize("drive", RIGS)
def test_backlash_matches_bench_under_jitter(drive):
    readings = simulate_both(RIGS[drive], backlash=1e-3, jitter=0.2)
    assert_effects_agree(readings, simulate_both(RIGS[drive], jitter=0.2), 0.12)


@pytest.mark.parametrize(
    ("key", "value", "tolerance"),
    [
        ("position_scale", -1.1, 1e-4),
        ("position_zero", 0.2, 1e-4),
        ("angle_scale", [-1, 1.05], 1e-4),
        ("angle_zero", [3, -0.4], 1e-4),
        ("angle_eccentricity", [0.1, -0.05], 1e-4),
        ("motor_sign", -1, 1e-3),
        ("dead_band", 1.5, 1e-3),
        ("force_bias", -0.4, 1e-3),
        ("backlash", 2e-3, 0.12),
    ],
)
def test_calibration_key_matches_bench(key, value, tolerance, ideal_readings):
    assert_effects_agree(simulate_both(RIGS["voltage"].updated(**{key: value})), ideal_readings["voltage"], tolerance)


def test_calibration_keys_combine_with_imperfections_as_on_bench():
    rig = RIGS["voltage"].updated(
        position_scale=-2,
        position_zero=0.1,
        angle_scale=[-1, 2],
        angle_zero=1,
        angle_eccentricity=0.15,
        motor_sign=-1,
        dead_band=1,
        force_bias=0.3,
        action_delay=0.006,
        drive_lag=0.004,
    )
    plant_readings, bench_readings = simulate_both(rig, zero=0.05, eccentricity=0.05, dead_band=0.1)
    np.testing.assert_allclose(plant_readings, bench_readings, atol=1e-5)


def test_dead_band_affects_only_voltage_drive(ideal_readings):
    np.testing.assert_array_equal(simulate_both(RIGS["force"], dead_band=0.15), ideal_readings["force"])


def test_bench_delay_is_independent_of_period():
    rig = RIGS["acceleration"].updated(action_delay=0.009)
    bench = Bench(rig, np.zeros((20, 6)), 0, {"period": 0.02, "jitter": 0.2})
    for _ in range(6):
        bench.step(np.full(20, 2.0))
    assert np.ptp(bench.times) > 1e-3
    assert bench.states[:, 3] == pytest.approx(2 * (bench.times - 0.009))


def test_reset_clears_backlash_state():
    states = np.array([[0, 3.0, 3.3, 0, 0, 0]])
    plant = create_plant(RIGS["acceleration"], states, Imperfections(backlash=1e-3), UpperBoundGenerator())
    final_readings = []
    for _ in range(2):
        for _ in range(10):
            plant.apply_action(np.ones(1))
        final_readings.append(plant.read_sensors())
        plant.reset_states(np.arange(1), states)
    np.testing.assert_allclose(*final_readings, atol=1e-12)


def test_errors_are_sampled_within_amounts():
    rig = RIGS["voltage"]
    amounts = {"zero": 0.05, "eccentricity": 0.07, "slope": 0.02, "period": 0.03, "backlash": 1e-3, "dead_band": 0.1}
    states = np.zeros((400, 6))
    plant = create_plant(rig, states, Imperfections(**amounts), np.random.default_rng(0))
    plant_errors = {
        "zero": plant._zeros,
        "eccentricity": plant._eccentricities,
        "slope": np.arcsin(plant._slope_accelerations / rig.gravity),
        "period": plant._mean_period_factors - 1,
        "backlash": 2 * plant._half_backlash,
        "dead_band": plant._dead_band,
    }
    for errors in plant_errors, Bench(rig, states, 0, amounts).errors:
        for name, amount in amounts.items():
            expected = [0, 0.5, 1] if name in ("backlash", "dead_band") else [-1, 0, 1]
            assert np.quantile(errors[name] / amount, [0, 0.5, 1]) == pytest.approx(expected, abs=0.15), name


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        (1, Imperfections(3 * DEGREE, 4 * DEGREE, DEGREE, 0.02, 0.2, 1e-3, 0.15)),
        (2, Imperfections(3 * DEGREE, DEGREE, 0.5 * DEGREE, 0.02, 0.2, 3e-4, 0.1)),
        (3, Imperfections(DEGREE, 0.2 * DEGREE, 0.2 * DEGREE, 0.005, 0.1, 0, 0.05)),
    ],
)
def test_standard_amounts_match_table(links, expected):
    voltage_rig = Rig(links, drive="voltage", max_voltage=12, max_speed=2, encoder_counts=4096)
    force_rig = Rig(links, encoder_counts=4096)
    for rig, amounts in (voltage_rig, asdict(expected)), (force_rig, asdict(expected) | {"dead_band": 0}):
        assert asdict(get_standard_imperfections(rig)) == pytest.approx(amounts)
        assert get_standard_amounts(rig) == pytest.approx(amounts)


@pytest.mark.parametrize("rig", [Rig(4, encoder_counts=4096), Rig(1)], ids=["four links", "no encoders"])
def test_rig_outside_table_gets_no_imperfections(rig):
    assert get_standard_imperfections(rig) == Imperfections()
    assert get_standard_amounts(rig) == {}
