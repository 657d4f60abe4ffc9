"""SeparateClipPPO as an SB3 algorithm."""

import io
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_pendulum import ENV_ID, SeparateClipPPO, evaluate_swingup, load_pretrained
from sb3_pendulum.ppo import Soap

SHORT_ROLLOUT = {"n_steps": 512, "n_epochs": 1}


class RecordingCallback(BaseCallback):
    """Records `read_value(self)` at each step, and stops training at the 100th call."""

    def __init__(self, read_value):
        super().__init__()
        self.read_value = read_value
        self.records = []

    def _on_step(self):
        self.records.append(self.read_value(self))
        return self.n_calls < 100


def test_reference_recipe_has_published_settings():
    model = SeparateClipPPO("MlpPolicy", ENV_ID, recipe="reference")
    expected = {"n_envs": 1, "n_steps": 8192, "batch_size": 512, "n_epochs": 10, "gamma": 0.999, "gae_lambda": 0.98}
    expected |= {"ent_coef": 0.01, "vf_coef": 0.5, "max_grad_norm": 0.5, "target_kl": 0.02, "clip_range_vf": None}
    assert {name: getattr(model, name) for name in expected} == expected
    assert [model.lr_schedule(progress_remaining) for progress_remaining in (1, 0.5, -0.1)] == pytest.approx(
        [3e-4, 1.5e-4, 0]
    )
    assert model.policy.net_arch == [128, 128]
    assert model.policy.optimizer.defaults["eps"] == 1e-5
    assert (model.value_threshold, model.min_std_ratio, model.policy.symlog_values) == (np.inf, 0, False)


@pytest.mark.parametrize(
    ("policy", "policy_kwargs", "optimizer_class"),
    [
        ("MlpPolicy", {}, Soap),
        ("MlpPolicy", {"net_arch": {"pi": [32], "vf": [256]}, "activation_fn": th.nn.ReLU}, Soap),
        ("MlpPolicy", {"net_arch": [400, 300]}, th.optim.Adam),
        ("MlpPolicy", {"optimizer_kwargs": {"weight_decay": 0.1}}, th.optim.Adam),
        ("MlpPolicy", {"optimizer_class": th.optim.RMSprop}, th.optim.RMSprop),
        (ActorCriticPolicy, {}, th.optim.Adam),
    ],
)
def test_default_recipe_applies_only_to_policies_that_soap_can_train(policy, policy_kwargs, optimizer_class):
    original_kwargs = dict(policy_kwargs)
    model = SeparateClipPPO(policy, ENV_ID, policy_kwargs=policy_kwargs)
    assert type(model.policy.optimizer) is optimizer_class
    assert (model.n_epochs == 10) == (optimizer_class is not Soap)
    assert model.selected_recipe == ("default" if optimizer_class is Soap else "reference")
    assert policy_kwargs == original_kwargs


def test_constructor_selects_reference_recipe_for_large_action_space():
    env = gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda action: action % 2, gym.spaces.Discrete(2000))
    assert SeparateClipPPO("MlpPolicy", env).selected_recipe == "reference"


def test_load_state_dict_rejects_other_critic_or_optimizer():
    model = SeparateClipPPO("MlpPolicy", ENV_ID)
    reference = SeparateClipPPO("MlpPolicy", ENV_ID, recipe="reference", policy_kwargs={"net_arch": [64, 64]})
    with pytest.raises(RuntimeError, match="symlog_values"):
        model.policy.load_state_dict(reference.policy.state_dict())
    with pytest.raises(ValueError, match='recipe="reference"'):
        model.policy.optimizer.load_state_dict(reference.policy.optimizer.state_dict())


def test_set_parameters_copies_learning_rate_reduction():
    model = SeparateClipPPO("MlpPolicy", ENV_ID, **SHORT_ROLLOUT)
    model.set_parameters(SeparateClipPPO("MlpPolicy", ENV_ID, **SHORT_ROLLOUT).learn(3 * 512).get_parameters())
    assert model.learn(512).policy.optimizer.param_groups[0]["lr"] == pytest.approx(model.lr_schedule(1) / 2)


def test_verbose_prints_the_selected_recipe_only_for_a_new_model(saved_path, capsys):
    SeparateClipPPO("MlpPolicy", ENV_ID, verbose=1)
    assert "Using the default recipe" in capsys.readouterr().out
    SeparateClipPPO.load(saved_path, verbose=1)
    assert "recipe" not in capsys.readouterr().out


def test_constructor_rejects_unknown_recipe():
    with pytest.raises(ValueError, match="did you mean 'reference'"):
        SeparateClipPPO("MlpPolicy", ENV_ID, recipe="referense")


def test_load_restores_settings_and_values():
    policy_kwargs = {"net_arch": [8]}
    model = SeparateClipPPO("MlpPolicy", ENV_ID, value_threshold=7, policy_kwargs=policy_kwargs, **SHORT_ROLLOUT).learn(
        512
    )
    file = io.BytesIO()
    model.save(file)
    loaded = SeparateClipPPO.load(file, policy_kwargs=policy_kwargs, gamma=None)
    assert loaded.gamma == model.gamma
    assert (loaded.value_threshold, loaded.min_std_ratio) == (7, model.min_std_ratio)
    observations = th.rand(4, 6)
    assert th.equal(loaded.policy.predict_values(observations), model.policy.predict_values(observations))
    with pytest.raises(ValueError, match="differ from the stored"):
        SeparateClipPPO.load(file, policy_kwargs={"net_arch": [9]})


def get_thread_counts():
    """Return the set of the thread counts of torch and of all BLAS libraries."""
    return {th.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")}


@pytest.fixture
def two_threads():
    thread_count = th.get_num_threads()
    th.set_num_threads(2)
    with threadpool_limits(2, user_api="blas"):
        yield
    th.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.zip"
    SeparateClipPPO("MlpPolicy", ENV_ID).save(path)
    return path


def test_auto_vectorization_uses_current_env_parameters(capsys):
    env = gym.make(ENV_ID, links=2, cart_mass=0.7, max_episode_steps=5)
    model = SeparateClipPPO("MlpPolicy", env, verbose=1, n_epochs=1).learn(1)
    assert "32 copies" in capsys.readouterr().out
    assert (model.num_timesteps, model.get_env().num_envs) == (8192, 1)
    assert model._vectorized.env.get_attr("cart_mass", 0) == [0.7]
    assert {episode["l"] for episode in model.ep_info_buffer} == {5}
    env.unwrapped.cart_mass = 2
    assert model.learn(1, reset_num_timesteps=False)._vectorized.env.get_attr("cart_mass", 31) == [2]


def test_auto_vectorization_preserves_single_env_callback_semantics(tmp_path):
    model = SeparateClipPPO("MlpPolicy", gym.make(ENV_ID), n_steps=2048, n_epochs=1)
    eval_callback = EvalCallback(
        Monitor(gym.make(ENV_ID, max_episode_steps=3)), eval_freq=1500, n_eval_episodes=1, log_path=tmp_path
    )
    model.learn(4000, [CheckpointCallback(1000, tmp_path, "at"), eval_callback])
    assert model._vectorized.env.num_envs == 8
    assert (model.num_timesteps, model._n_updates) == (4096, 2)
    assert sorted(path.name for path in tmp_path.glob("*.zip")) == [f"at_{k}000_steps.zip" for k in (1, 2, 3, 4)]
    assert eval_callback.evaluations_timesteps == [1500, 3000]
    assert SeparateClipPPO.load(tmp_path / "at_1000_steps.zip", gym.make(ENV_ID)).n_steps == 2048

    recorder = RecordingCallback(
        lambda callback: (callback.locals["new_obs"].shape, callback.training_env.get_attr("state")[0][0])
    )
    assert model.learn(4000, recorder).num_timesteps == 100
    assert {shape for shape, _ in recorder.records} == {(1, 6)}
    assert len({x for _, x in recorder.records}) == 100


@pytest.mark.parametrize("learning_rate", [{}, {"learning_rate": lambda progress_remaining: 1e-3 * progress_remaining}])
def test_learn_updates_parameters_in_every_short_call(learning_rate):
    model = SeparateClipPPO("MlpPolicy", gym.make(ENV_ID), n_epochs=1, **learning_rate)
    for reset in (True, False, False):
        before = model.policy.parameters_to_vector()
        assert np.abs(model.learn(5000, reset_num_timesteps=reset).policy.parameters_to_vector() - before).max() > 1e-3


@pytest.mark.parametrize(
    "wrap", [Monitor, lambda env: gym.wrappers.TransformReward(env, abs), lambda env: gym.wrappers.TimeLimit(env, 9)]
)
def test_auto_vectorization_is_disabled_by_user_wrapper(wrap):
    env = wrap(gym.make(ENV_ID))
    model = SeparateClipPPO("MlpPolicy", env, **SHORT_ROLLOUT).learn(1)
    assert model._vectorized is None
    assert env in (model.env.envs[0], model.env.envs[0].env)


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (lambda: gym.make_vec(ENV_ID, 1024), 32),
        (lambda: make_vec_env("CartPole-v1", 4), 2048),
        (lambda: "CartPole-v1", 8192),
    ],
)
def test_default_n_steps_depends_on_env_count(env, steps):
    assert SeparateClipPPO("MlpPolicy", env()).n_steps == steps


def test_learn_is_deterministic_for_equal_seeds():
    first, repeated, other = (
        SeparateClipPPO("MlpPolicy", ENV_ID, seed=seed, **SHORT_ROLLOUT).learn(2000).policy.parameters_to_vector()
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("env_count", [1, 5, 600])
def test_learn_is_bitwise_equal_with_step_reading_callback(env_count):
    recorder = RecordingCallback(lambda callback: callback.locals["values"].shape)
    without_callback, with_callback = (
        SeparateClipPPO(
            "MlpPolicy", gym.make_vec(ENV_ID, env_count, max_episode_steps=9), 1e-3, 20, 10 * env_count, 1, seed=0
        )
        .learn(40 * env_count, callback)
        .policy.parameters_to_vector()
        for callback in (None, recorder)
    )
    assert np.array_equal(without_callback, with_callback)
    assert recorder.records == [(env_count, 1)] * 40


def test_auto_vectorization_is_enabled_by_reads_steps_false():
    recorder = RecordingCallback(lambda callback: callback.num_timesteps)
    recorder.reads_steps = False
    model = SeparateClipPPO("MlpPolicy", ENV_ID, **SHORT_ROLLOUT).learn(512, recorder)
    assert model._vectorized.env.num_envs == 2
    assert recorder.records == list(range(1, 101))


def test_evaluate_swingup_calls_overridden_predict():
    class ZeroActionPPO(SeparateClipPPO):
        def predict(self, observations, **_):
            return np.zeros((len(observations), 1)), None

    models = SeparateClipPPO("MlpPolicy", ENV_ID), ZeroActionPPO("MlpPolicy", ENV_ID)
    for model in models:
        model.policy = load_pretrained(1)
    assert [evaluate_swingup(model, starts=2).held for model in models] == [2, 0]


def test_schedule_is_evaluated_at_rollout_start():
    model = SeparateClipPPO(
        "MlpPolicy", ENV_ID, learning_rate=lambda progress_remaining: progress_remaining * 1e-3, **SHORT_ROLLOUT
    ).learn(600)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(1e-3 * (1 - 512 / 600))


@pytest.mark.usefixtures("two_threads")
def test_learn_supports_callbacks_progress_bar_and_tensorboard_on_one_thread(tmp_path):
    recorder = RecordingCallback(
        lambda callback: (th.get_num_threads(), len(callback.locals["values"]), len(callback.locals["infos"]))
    )
    model = SeparateClipPPO(
        "MlpPolicy", gym.make_vec(ENV_ID, 32), tensorboard_log=str(tmp_path), n_steps=16, n_epochs=1
    )
    model.learn(10**6, recorder, progress_bar=True)
    assert model.num_timesteps == 3200
    assert set(recorder.records) == {(1, 32, 32)}
    assert th.get_num_threads() == 2
    assert b"train/value_grad_norm" in next(tmp_path.glob("SeparateClipPPO_1/events*")).read_bytes()


def test_learn_resumes_after_save_and_load(tmp_path):
    model = SeparateClipPPO("MlpPolicy", ENV_ID, max_value_grad_norm=2, separate_clip=False, **SHORT_ROLLOUT).learn(
        1024
    )
    model.save(tmp_path / "model")
    observations = model.env.reset()
    loaded = SeparateClipPPO.load(tmp_path / "model")
    assert (loaded.max_value_grad_norm, loaded.separate_clip) == (2, False)
    assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, loaded)))
    loaded.set_env(gym.make(ENV_ID))
    for resumed in (loaded, SeparateClipPPO.load(tmp_path / "model", gym.make(ENV_ID))):
        resumed.learn(1024, reset_num_timesteps=False)
        assert resumed.num_timesteps == 2048
        # The last update is halfway through a call that has half of the model's steps.
        assert resumed.policy.optimizer.param_groups[0]["lr"] == pytest.approx(model.lr_schedule(0.5) * 0.5**0.5)
        assert not np.array_equal(resumed.policy.parameters_to_vector(), model.policy.parameters_to_vector())


def test_learn_does_not_update_frozen_layers():
    model = SeparateClipPPO("MlpPolicy", ENV_ID, learning_rate=1e-3, **SHORT_ROLLOUT).learn(512)
    frozen = model.policy.value_net.requires_grad_(False).weight
    trainable = model.policy.action_net.weight
    frozen_before = frozen.clone()
    trainable_before = trainable.clone()
    model.learn(512)
    assert th.equal(frozen, frozen_before)
    assert not th.equal(trainable, trainable_before)


@pytest.mark.parametrize("name", ["max_grad_norm", "max_value_grad_norm"])
@pytest.mark.parametrize("norm", [0, -1, float("nan"), "big"])
def test_constructor_and_load_reject_non_positive_clip_norm(name, norm, saved_path):
    with pytest.raises(ValueError, match=f"{name} must be a positive"):
        SeparateClipPPO("MlpPolicy", ENV_ID, **{name: norm})
    for settings in ({name: norm}, {"custom_objects": {name: norm}}):
        with pytest.raises(ValueError, match=f"{name} must be a positive"):
            SeparateClipPPO.load(saved_path, **settings)


def test_load_validates_and_applies_settings(saved_path):
    settings = {"n_steps": 8192, "gamma": 0.9, "learning_rate": 1e-5, "clip_range": 0.1, "stats_window_size": 3}
    model = SeparateClipPPO.load(saved_path, gym.make_vec(ENV_ID, 2), max_grad_norm=np.float32(0.25), **settings)
    assert model.rollout_buffer.rewards.shape == (8192, 2)
    assert model.rollout_buffer.gamma == 0.9
    assert (model.lr_schedule(0.5), model.clip_range(1), model.max_grad_norm) == (1e-5, 0.1, 0.25)
    assert model.learn(0, reset_num_timesteps=False).ep_info_buffer.maxlen == 3
    for invalid_settings, message in [
        ({"gamma": 2}, "from 0 to 1"),
        ({"n_epochs": 0}, "n_epochs"),
        ({"gama": 1}, "did you mean 'gamma'"),
    ]:
        with pytest.raises(ValueError, match=message):
            SeparateClipPPO.load(saved_path, **invalid_settings)


def test_learn_solves_one_link_in_chunks_and_keeps_it_solved():
    model = SeparateClipPPO("MlpPolicy", gym.make(ENV_ID), seed=100)
    chunk_scores = (evaluate_swingup(model.learn(200_000, reset_num_timesteps=False)) for _ in range(8))
    assert any(score.solved for score in chunk_scores)
    for step_count in (8192, 30_000):
        assert evaluate_swingup(model.learn(step_count)).solved


def test_iterate_updates_yields_after_each_update_and_matches_learn():
    model = SeparateClipPPO("MlpPolicy", ENV_ID, seed=0, **SHORT_ROLLOUT)
    progress = [(model.num_timesteps, model._n_updates) for _ in model.iterate_updates(1500)]
    assert progress == [(512, 1), (1024, 2), (1536, 3)]
    expected = SeparateClipPPO("MlpPolicy", ENV_ID, seed=0, **SHORT_ROLLOUT).learn(1500)
    assert np.array_equal(model.policy.parameters_to_vector(), expected.policy.parameters_to_vector())


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(("ending", "update_count"), [("total_timesteps", 2), ("callback", 3), ("close", 1)])
def test_iterate_updates_ends_training_once_and_restores_threads(ending, update_count):
    model = SeparateClipPPO("MlpPolicy", ENV_ID, n_steps=32, batch_size=32, n_epochs=1)
    callback = RecordingCallback(Mock())
    callback._on_training_end = Mock()
    updates = model.iterate_updates(64 if ending == "total_timesteps" else 1000, callback)
    next(updates)
    assert get_thread_counts() == {1}
    callback._on_training_end.assert_not_called()
    if ending == "close":
        updates.close()
    assert 1 + len(list(updates)) == update_count
    callback._on_training_end.assert_called_once()
    assert get_thread_counts() == {2}


@pytest.mark.usefixtures("two_threads")
def test_iterate_updates_restores_threads_if_callback_raises():
    callback = RecordingCallback(Mock(side_effect=KeyError))
    with pytest.raises(KeyError):
        next(SeparateClipPPO("MlpPolicy", ENV_ID).iterate_updates(1, callback))
    assert get_thread_counts() == {2}


def test_iterate_updates_applies_changes_between_updates():
    model = SeparateClipPPO("MlpPolicy", ENV_ID, **SHORT_ROLLOUT).learn(512)
    updates = model.iterate_updates(4 * 512)
    next(updates)
    model.configure(learning_rate=1e-5)
    model.num_timesteps = 3 * 512
    assert len(list(updates)) == 1
    assert model.policy.optimizer.param_groups[0]["lr"] == 1e-5


def test_learn_passes_sb3_locals_to_callbacks():
    records = []
    for algorithm in (PPO, SeparateClipPPO):
        model = algorithm("MlpPolicy", ENV_ID, n_steps=4, batch_size=4, n_epochs=1)
        callback = RecordingCallback(lambda callback: set(callback.locals))
        callback._on_training_start = lambda callback=callback: callback.records.append(set(callback.locals))
        model.learn(4, callback)
        assert callback.locals["self"] is model
        assert callback.locals["total_timesteps"] == 4
        records.append(callback.records)
    expected, actual = records
    assert actual[0] == expected[0]
    assert actual[1] >= expected[1]
