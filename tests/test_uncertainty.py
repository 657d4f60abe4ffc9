"""The `[uncertainty]` and `[correlation]` sections, and the rigs that training samples from them."""

import json
import pickle
from dataclasses import asdict, replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_pendulum import ENV_ID, Rig, Spread
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.recipes.domain_randomization import compute_training_spread, create_estimated_rig
from sb3_pendulum.recipes.fast import FastRecipe

RIG = Rig.of(Path(__file__).parent / "stored" / "format_3_correlated_rig.toml")
UNCERTAIN_TEXT = "link_com = [0.2, 0.2]\n[uncertainty]\nlink_com = 0.01\ncart_mass = 0.1\n[correlation]\n"


def sample_rigs(rig, spread, count=4000):
    return spread.sample_rigs(RigBatch.from_rigs([rig] * count), np.random.default_rng(0))


def sample_uncertain_rigs(rig):
    """Return samples without the independent widths."""
    return sample_rigs(rig, Spread(uncertainty=compute_training_spread(rig, is_wide=False).uncertainty))


def compute_periods(rigs):
    moments = rigs["link_mass"] * rigs["link_com"]
    return 2 * np.pi * np.sqrt((rigs["link_inertia"] + moments * rigs["link_com"]) / (9.81 * moments))


def create_swung_rod(com_std):
    """Return a rod whose J / h is known to 0.1%, with the linearized covariance of `link_com` and `link_inertia`."""
    mass, com = 0.1, 0.18
    equivalent_length = 9.81 * (0.98 / (2 * np.pi)) ** 2
    # I = m c (J / h - c)
    inertia_errors = mass * np.array([(equivalent_length - 2 * com) * com_std, com * 0.001 * equivalent_length])
    inertia_std = np.linalg.norm(inertia_errors)
    return Rig(
        link_mass=mass,
        link_com=com,
        link_inertia=mass * com * (equivalent_length - com),
        uncertainty={"link_com": com_std, "link_inertia": inertia_std},
        correlation={"link_com_1": {"link_inertia_1": round(inertia_errors[0] / inertia_std, 6)}},
    )


@pytest.mark.parametrize("com_std", [0.025, 0.036])
def test_sampled_rigs_keep_measured_period(com_std):
    rig = create_swung_rod(com_std)
    rigs = sample_uncertain_rigs(rig)
    assert np.ptp(rigs["link_com"]) > 3 * com_std
    np.testing.assert_allclose(compute_periods(rigs), 0.98, rtol=0.004)

    spread = compute_training_spread(rig, is_wide=False)
    baseline_periods = compute_periods(sample_rigs(rig, compute_training_spread(rig.updated(uncertainty={}), False)))
    periods = compute_periods(sample_rigs(rig, spread))
    assert periods.std() < 1.05 * baseline_periods.std()
    assert np.ptp(periods) < 1.15 * np.ptp(baseline_periods)
    assert compute_periods(sample_uncertain_rigs(rig.updated(correlation={}))).std() > 3 * periods.std()


def test_stored_rig_samples_have_its_correlations_within_two_stds():
    rigs = sample_uncertain_rigs(RIG)
    np.testing.assert_allclose(compute_periods(rigs), 0.98, rtol=0.004)
    assert np.corrcoef(rigs["link_com"].T, rigs["cart_mass"].T)[0, 1] == pytest.approx(0.41, abs=0.05)
    assert (rigs["cart_mass"].min(), rigs["cart_mass"].max()) == pytest.approx([0.58, 0.66])
    assert rigs["cart_mass"].std() == pytest.approx(0.02, rel=0.15)
    assert (rigs["cart_friction"].min(), rigs["cart_friction"].max()) == pytest.approx([0, 0.8])
    assert (rigs["action_delay"].min(), rigs["action_delay"].max()) == pytest.approx([0, 0.016])


def test_uncertainty_of_one_link_leaves_other_link_unchanged():
    rigs = sample_uncertain_rigs(Rig(2, link_com=0.2, uncertainty={"link_com": [0, 0.01]}))
    assert np.ptp(rigs["link_com"], axis=0) == pytest.approx([0, 0.04])


def test_samples_stay_physical_for_very_large_uncertainty():
    keys = {"link_com": 0.2, "link_inertia": 1e-3, "cart_mass": 0.5, "hinge_dry_friction": 1e-3, "drive_lag": 0.01}
    rigs = sample_uncertain_rigs(Rig(**keys, uncertainty={key: 20 * value for key, value in keys.items()}))
    for key in ("link_com", "link_inertia", "cart_mass"):
        assert rigs[key].min() > 0.099 * keys[key]
    assert rigs["hinge_dry_friction"].min() == rigs["drive_lag"].min() == 0


def test_uncertainty_leaves_independent_widths_unchanged():
    certain_spread = compute_training_spread(RIG.updated(uncertainty={}), is_wide=False)
    assert replace(compute_training_spread(RIG, is_wide=False), uncertainty=None) == certain_spread
    assert compute_training_spread(RIG.updated(uncertainty={"force_bias": 0.1}), is_wide=False) == certain_spread


def test_training_env_samples_jointly_after_recipe_round_trip():
    recipe = FastRecipe.for_rig(RIG, trial=True)
    restored = FastRecipe.from_json(RIG, json.loads(json.dumps(recipe.to_json())))
    assert restored.spread == recipe.spread
    env = gym.make_vec(ENV_ID, 200, rig=restored.training_rig, spread=restored.spread)
    env.reset(seed=0)
    rigs = env.unwrapped.simulator.plant.sampled_rigs
    assert np.ptp(rigs["link_com"]) > 0.08
    np.testing.assert_allclose(compute_periods(rigs), 0.98, rtol=0.035)


def test_env_applies_sampled_delay_beyond_nominal_delay():
    rig = Rig(uncertainty={"action_delay": 0.015})
    env = gym.make_vec(ENV_ID, 200, rig=rig, spread=compute_training_spread(rig, is_wide=False))
    env.reset(seed=0, options={"state": [0, np.pi, 0, 0]})
    simulator = env.unwrapped.simulator
    for _ in range(4):
        env.step(np.ones((200, 1)))
    rigs = simulator.plant.sampled_rigs
    expected_speeds = 10 / rigs["cart_mass"] * (0.04 - rigs["action_delay"])
    assert rigs["action_delay"].max() > 0.025
    np.testing.assert_allclose(simulator.states[:, 2], expected_speeds[:, 0], rtol=0.1)


def test_correlation_round_trips_through_json_and_pickle():
    assert RIG.correlation["link_com_1"] == {"link_inertia_1": -0.9999, "cart_mass": 0.41}
    assert Rig(**json.loads(json.dumps(asdict(RIG)))) == pickle.loads(pickle.dumps(RIG)) == RIG
    assert RIG.updated(correlation={}) != RIG
    assert "correlation" not in RIG.describe_changes()
    stored_rig = object.__new__(Rig)
    vars(stored_rig).update({key: value for key, value in vars(RIG).items() if key != "correlation"})
    assert pickle.loads(pickle.dumps(stored_rig)) == RIG.updated(correlation={})


def test_updated_drops_pairs_of_values_without_uncertainty():
    rig = RIG.updated(drive="acceleration", max_acceleration=9)
    assert rig.correlation == {"link_com_1": {"link_inertia_1": -0.9999}}
    assert RIG.updated(uncertainty={"link_com": 0.01}).correlation == create_estimated_rig(RIG).correlation == {}
    assert RIG.replace_controller_keys(RIG.updated(correlation={}, motor_sign=-1)) == RIG.updated(motor_sign=-1)


def test_rig_accepts_rounded_matrix_without_small_pairs():
    keys = {"link_com": [0.2] * 5, "link_inertia": 1e-3}
    names = [f"{key}_{number}" for key in keys for number in range(1, 6)]
    rng = np.random.default_rng(0)
    for _ in range(20):
        # The rank is 4, so that rounding and omission make eigenvalues negative.
        matrix = np.corrcoef(rng.normal(size=(10, 5))).round(2)
        correlation = {
            names[i]: {names[j]: matrix[i, j] for j in range(i) if abs(matrix[i, j]) >= 0.05} for i in range(10)
        }
        rig = Rig(**keys, uncertainty={"link_com": 1e-3, "link_inertia": 1e-5}, correlation=correlation)
        rigs = sample_uncertain_rigs(rig)
        sampled_matrix = np.corrcoef(rigs["link_com"].T, rigs["link_inertia"].T)
        np.testing.assert_allclose(sampled_matrix, matrix, atol=0.12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("correlation = 0.5", "correlation is a section"),
        ("[correlation]\ncart_mass = { gravity = 0.5 }", "cart_mass is in .correlation., so it needs a standard dev"),
        (UNCERTAIN_TEXT + "cart_mass = 0.5", "cart_mass in .correlation. must be a table"),
        (UNCERTAIN_TEXT + "link_com = { cart_mass = 0.5 }", "did you mean 'link_com_1' or 'link_com_2'"),
        (UNCERTAIN_TEXT + "cart_mass = { link_com_3 = 0.5 }", "unknown correlated value 'link_com_3'"),
        (UNCERTAIN_TEXT + "cart_mass = { gravity = 0.5 }", "'gravity'.*needs a standard deviation"),
        (UNCERTAIN_TEXT + "cart_mass = { cart_mass = 1 }", "pairs cart_mass with itself"),
        (UNCERTAIN_TEXT + "cart_mass = { link_com_1 = 41 }", "cart_mass and link_com_1 must be a number from -1 to 1"),
        (UNCERTAIN_TEXT + "cart_mass = { link_com_1 = nan }", "from -1 to 1, got nan"),
        (UNCERTAIN_TEXT + "cart_mass.link_com_1 = 0.5\nlink_com_1.cart_mass = 0.4", "as both 0.5 and 0.4"),
        (
            UNCERTAIN_TEXT + "cart_mass = { link_com_1 = 0.9, link_com_2 = 0.9 }",
            "link_com_1, link_com_2, cart_mass contradict each other",
        ),
    ],
)
def test_rig_rejects_invalid_correlation(tmp_path, text, message):
    path = tmp_path / "rig.toml"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"rig.toml.*{message}"):
        Rig.of(path)


def test_equal_duplicate_of_pair_counts_once():
    correlation = {"cart_mass": {"link_com_1": 0.6}, "link_com_1": {"cart_mass": 0.6}}
    assert RIG.updated(correlation=correlation).correlation == {"cart_mass": {"link_com_1": 0.6}}
