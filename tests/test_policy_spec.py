"""`PolicySpec`: a model carries its task and rig, and an evaluation raises where they are ambiguous."""

import json

import gymnasium as gym
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pendulum import (
    ENV_ID,
    ENV_IDS,
    Controller,
    Rig,
    SeparateClipPPO,
    as_vec_env,
    evaluate_equilibria,
    evaluate_swingup,
    load_pretrained,
)
from sb3_pendulum.evaluation.model_inspection import get_policy_spec, resolve_rigs
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec

CUSTOM_RIG = {"link_length": 1.0, "cart_mass": 2, "action_delay": 0.02}
ENV_FACTORIES = [
    lambda: gym.make(ENV_ID, **CUSTOM_RIG),
    lambda: as_vec_env(gym.make_vec(ENV_ID, 2, **CUSTOM_RIG)),
    lambda: make_vec_env(ENV_ID, 2, env_kwargs=CUSTOM_RIG),
]
FULL_SPEC = PolicySpec(
    "equilibria",
    Rig(2, link_com=0.25, encoder_counts=[600, 1200], uncertainty={"link_com": 0.01}),
    simulated_rig=Rig(2, cart_mass=2),
    trial=True,
    method=Method.PLANNED,
    covers_imperfections=True,
)


def resolve_simulated_rig(model, **arguments):
    return resolve_rigs(model, "swingup", **arguments)[1]


@pytest.mark.parametrize("spec", [PolicySpec("swingup", Rig()), PolicySpec("swingup", None), FULL_SPEC])
def test_policy_spec_round_trips_through_json(spec):
    restored = PolicySpec.from_json(json.loads(json.dumps(spec.to_json())))
    assert restored == spec
    assert restored.method is spec.method


def test_policy_spec_from_json_defaults_optional_keys():
    assert PolicySpec.from_json({"task": "swingup", "rig": {"links": 2}}) == PolicySpec("swingup", Rig(2))


def test_policy_spec_survives_stock_ppo_save_and_load(tmp_path):
    model = PPO("MlpPolicy", gym.make(ENV_IDS["equilibria"], links=2))
    assert get_policy_spec(model) == PolicySpec("equilibria", Rig(2))
    FULL_SPEC.attach_to(model.observation_space)
    model.save(tmp_path / "model")
    assert get_policy_spec(PPO.load(tmp_path / "model")) == FULL_SPEC


@pytest.mark.parametrize("algorithm", [SeparateClipPPO, PPO, SAC])
@pytest.mark.parametrize("make_env", ENV_FACTORIES, ids=["single", "native_vector", "dummy_vector"])
def test_resolve_rigs_returns_training_rig_after_save_and_load(algorithm, make_env, tmp_path):
    model = algorithm("MlpPolicy", make_env(), **({"buffer_size": 10} if algorithm is SAC else {}))
    model.save(tmp_path / "model")
    for predictor in (model, model.policy, algorithm.load(tmp_path / "model")):
        assert resolve_simulated_rig(predictor) == Rig(**CUSTOM_RIG)
        assert resolve_simulated_rig(predictor, links=1) == Rig(**CUSTOM_RIG)
    assert resolve_simulated_rig(model, rig={"action_delay": 0}) == Rig(link_length=1.0, cart_mass=2)
    assert resolve_simulated_rig(model, rig=Rig()) == Rig()


def test_evaluate_swingup_simulates_actual_rig_of_training_env():
    policy = load_pretrained(1)
    model = SeparateClipPPO("MlpPolicy", gym.make(ENV_ID, actual={"motor_force": 0.1}))
    model.predict = policy.predict
    assert evaluate_swingup(policy, starts=5).held == 5
    assert evaluate_swingup(model, starts=5).held == 0


def test_saved_model_stores_rig_of_last_learn_call(tmp_path):
    path = tmp_path / "model"
    SeparateClipPPO("MlpPolicy", gym.make(ENV_ID), n_steps=64, batch_size=64).save(path)
    env = gym.make(ENV_ID, **CUSTOM_RIG)
    model = SeparateClipPPO.load(path, env)
    model.learn(1)
    env.unwrapped.cart_mass = 9
    model.save(path)
    assert resolve_simulated_rig(SeparateClipPPO.load(path)) == Rig(**CUSTOM_RIG)
    model.learn(1).save(path)
    assert resolve_simulated_rig(SeparateClipPPO.load(path)).cart_mass == 9


@pytest.mark.parametrize("algorithm", [SeparateClipPPO, PPO])
def test_evaluate_swingup_prefers_rig_of_attached_env(algorithm, tmp_path):
    algorithm("MlpPolicy", gym.make(ENV_ID)).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", gym.make(ENV_ID, motor_force=0.1))
    model.predict = load_pretrained(1).predict
    score = evaluate_swingup(model, starts=2)
    assert score.held == 0
    assert score.rig == Rig(motor_force=0.1)
    assert str(score).endswith("not solved (rig: 1 link, motor_force=0.1)")


def test_export_and_controller_require_explicit_rig_for_stock_model(cli):
    PPO("MlpPolicy", gym.make(ENV_ID, cart_mass=3)).save("stock")
    status, _, errors = cli("export", "stock.zip")
    assert status == 1
    assert "--rig FILE, or --links N" in errors
    with pytest.raises(ValueError, match="last trained on"):
        Controller.load("stock.zip")
    assert Controller.load("stock.zip", 1).rig == Rig()
    assert Controller.load("stock.zip", rig=CUSTOM_RIG).rig == Rig(**CUSTOM_RIG)
    with pytest.raises(ValueError, match="links"):
        Controller.load("stock.zip", 2)


def test_evaluation_raises_if_policy_spec_is_missing_or_mismatched(tmp_path):
    frame_stack_model = PPO("MlpPolicy", VecFrameStack(make_vec_env(ENV_ID), 3))
    mixed_rig_env = as_vec_env(gym.make_vec(ENV_ID, 2))
    mixed_rig_env.set_attr("cart_mass", 2, 0)
    PPO("MlpPolicy", VecNormalize(make_vec_env(ENV_ID)), n_steps=64).learn(1).save(tmp_path / "on_policy")
    SAC("MlpPolicy", VecNormalize(make_vec_env(ENV_ID)), buffer_size=9).learn(5).save(tmp_path / "off_policy")
    for model, arguments, message in [
        (frame_stack_model.policy, {"links": 1}, "VecFrameStack"),
        (PPO("MlpPolicy", "Pendulum-v1"), {"links": 1}, r"shape \(3,\), but 1 links give \(6,\)"),
        (PPO("MlpPolicy", mixed_rig_env), {"links": 1}, "several rigs"),
        (PPO.load(tmp_path / "on_policy"), {}, "VecNormalize"),
        (SAC.load(tmp_path / "off_policy"), {}, "VecNormalize"),
        (load_pretrained(2, "equilibria"), {}, "score it with evaluate_equilibria"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate_swingup(model, **arguments)
    with pytest.raises(ValueError, match="score it with evaluate_swingup"):
        evaluate_equilibria(load_pretrained(2))
