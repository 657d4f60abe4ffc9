"""Models behind `VecNormalize` and `VecFrameStack`. The reference is stock SB3, which steps the same wrappers."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import assert_error_line
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_pendulum import (
    ENV_ID,
    ENV_IDS,
    Controller,
    Rig,
    SeparateClipPPO,
    evaluate_equilibria,
    evaluate_swingup,
    record_video,
)
from sb3_pendulum.evaluation import robustness
from sb3_pendulum.evaluation.video_recording import simulate_video
from sb3_pendulum.tasks.initial_states import sample_swingup_states

#: The low control rate shortens an episode to 300 steps.
RIG = {"link_length": 0.6, "control_rate": 20}


def create_env(chain=(), env_count=1, statistics_path=None, env_id=ENV_ID, **normalize_arguments):
    """`chain` lists the wrappers, innermost first. A number is the `n_stack` of a `VecFrameStack`."""
    env = make_vec_env(env_id, env_count, env_kwargs={**RIG, "physics_steps": 25})
    for wrapper in chain:
        if wrapper == "normalize" and statistics_path:
            env = VecNormalize.load(statistics_path, env)
        elif wrapper == "normalize":
            env = VecNormalize(env, clip_obs=3, **normalize_arguments)
        elif wrapper == "monitor":
            with pytest.warns(UserWarning, match="already wrapped"):
                env = VecMonitor(env)
        else:
            env = VecFrameStack(env, wrapper)
    return env


def train_model(env, algorithm=PPO):
    """A model after one update, whose actions depend strongly on each of its inputs."""
    if algorithm is SAC:
        return SAC("MlpPolicy", env, buffer_size=64, seed=0, policy_kwargs={"net_arch": [8]}).learn(32)
    model = algorithm("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(1)
    with th.no_grad():
        model.policy.action_net.weight *= 30
    return model


def reload_model(model, directory, env=None):
    model.save(directory / "model.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(directory / "statistics.pkl")
    return type(model).load(directory / "model.zip", env)


def run_stock_episode(model, env):
    """SB3's raw return from the initial state of the score's seed 0, and the commands on the way."""
    if hasattr(env, "obs_rms"):
        next(each for each in (env, env.venv) if isinstance(each, VecNormalize)).training = False
    env.set_options({"state": sample_swingup_states(1, 1, np.random.default_rng(0))[0]})
    commands = []
    mean_return, _ = evaluate_policy(
        model, env, 1, callback=lambda values, _: commands.append(10 * values["actions"].item())
    )
    return mean_return, commands


@pytest.mark.parametrize(
    ("chain", "algorithm"),
    [
        (("normalize",), SAC),
        ((3,), PPO),
        (("normalize", 3), SeparateClipPPO),
        ((3, "normalize"), PPO),
        ((2, "monitor", "normalize", 2), PPO),
    ],
)
def test_score_and_video_match_stock_sb3(chain, algorithm, tmp_path):
    model = train_model(create_env(chain, 2), algorithm)
    loaded_model = reload_model(model, tmp_path)
    statistics_path = tmp_path / "statistics.pkl"
    expected_return, expected_commands = run_stock_episode(loaded_model, create_env(chain, 1, statistics_path))
    assert np.ptp(expected_commands) > 0.1
    env = create_env(chain, 3, statistics_path)
    for subject, arguments in [(model, {}), (loaded_model, {"env": env}), (loaded_model.policy, {"env": env})]:
        score = evaluate_swingup(subject, starts=1, **arguments)
        assert score.mean_return == pytest.approx(expected_return, abs=1e-4)
        assert score.rig == Rig(**RIG)
    episode = simulate_video(loaded_model, env=env, samples_each_step=True)
    assert episode.commands == pytest.approx(expected_commands, abs=1e-3)


def test_evaluation_leaves_wrappers_unchanged(tmp_path):
    env = create_env((3, "normalize"), 2)
    model = train_model(env)

    def serialize_state():
        return pickle.dumps(
            (env, env.returns, env.venv.stacked_obs, model._last_obs, env.env_method("get_total_steps"))
        )

    expected_state = serialize_state()
    evaluate_swingup(model, starts=5)
    record_video(model.policy, tmp_path / "video.gif", seconds=0.2, env=env)
    assert serialize_state() == expected_state


def test_evaluate_equilibria_passes_wrapped_observations():
    env = create_env(("normalize", 2), env_id=ENV_IDS["equilibria"])
    env.obs_rms.mean[:] = 100
    observations = []

    class Recorder:
        def predict(self, observation, **_):
            observations.append(observation)
            return np.zeros((len(observation), 1)), None

    assert evaluate_equilibria(Recorder(), starts=1, poses=1, env=env).rig == Rig(**RIG)
    assert observations[0].tolist() == [[0] * 6 + [-3] * 6] * 6
    assert observations[1].tolist() == [[-3] * 12] * 6


def test_robustness_sweep_applies_attached_wrappers(monkeypatch, tmp_path):
    model = train_model(create_env((3, "normalize")))
    scores = []
    score_disturbance = robustness.score_disturbance
    monkeypatch.setattr(robustness, "list_levels", lambda _: [("push", 0)])
    monkeypatch.setattr(robustness, "SweepRow", lambda *_: None)

    def record_score(*arguments):
        scores.append(score_disturbance(*arguments, 2))
        return scores[-1]

    monkeypatch.setattr(robustness, "score_disturbance", record_score)
    list(robustness.sweep_policy(model, Rig(**RIG)))
    assert scores == [evaluate_swingup(model, starts=2)]
    with pytest.raises(ValueError, match="VecFrameStack"):
        list(robustness.sweep_policy(reload_model(model, tmp_path), Rig(**RIG)))


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize(
    ("training_chain", "given_chain", "message"),
    [
        (("normalize",), None, "has no VecNormalize"),
        (("normalize",), ("normalize",), "has no statistics"),
        ((3,), None, r"VecFrameStack\(venv, 3\)"),
        ((3,), (2,), "takes 3 .* but gets 2"),
        ((), (2,), "takes 1 .* but gets 2"),
        ((3, "normalize"), (3,), "has no VecNormalize"),
    ],
)
def test_evaluate_swingup_rejects_wrong_wrappers(algorithm, training_chain, given_chain, message, tmp_path):
    model = reload_model(train_model(create_env(training_chain), algorithm), tmp_path)
    with pytest.raises(ValueError, match=message):
        evaluate_swingup(model, env=None if given_chain is None else create_env(given_chain))


def test_evaluate_swingup_rejects_new_vec_normalize_from_load(tmp_path):
    model = reload_model(train_model(create_env(("normalize",))), tmp_path, create_env(("normalize",)))
    with pytest.raises(ValueError, match="has no statistics"):
        evaluate_swingup(model)


def test_evaluate_swingup_rejects_statistics_for_model_of_raw_observations():
    env = create_env(("normalize",))
    env.reset()
    with pytest.raises(ValueError, match="trained on raw observations"):
        evaluate_swingup(train_model(create_env()), env=env)


def test_evaluate_swingup_rejects_gymnasium_normalization():
    model = train_model(gym.wrappers.NormalizeObservation(gym.make(ENV_ID)))
    with pytest.raises(ValueError, match="trained with normalization"):
        evaluate_swingup(model, links=1)


def test_reward_normalization_needs_no_env(tmp_path):
    model = reload_model(train_model(create_env(("normalize",), norm_obs=False)), tmp_path)
    expected_return, _ = run_stock_episode(model, create_env())
    assert evaluate_swingup(model, starts=1).mean_return == pytest.approx(expected_return, abs=1e-4)


@pytest.mark.parametrize("env", ["statistics.pkl", gym.make(ENV_ID)])
def test_evaluate_swingup_rejects_env_that_is_no_vec_env(env):
    with pytest.raises(TypeError, match="env must be an SB3 VecEnv"):
        evaluate_swingup(PPO("MlpPolicy", create_env()), env=env)


def test_evaluate_swingup_warns_of_unknown_wrapper():
    class CustomWrapper(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

    with pytest.warns(UserWarning, match="CustomWrapper is not applied"):
        evaluate_swingup(PPO("MlpPolicy", CustomWrapper(create_env())), starts=1)


@pytest.mark.parametrize(("chain", "wrapper_name"), [((3,), "VecFrameStack"), (("normalize",), "VecNormalize")])
def test_controller_and_commands_reject_wrapped_model(chain, wrapper_name, cli, tmp_path):
    model = train_model(create_env(chain), SeparateClipPPO)
    for subject in (model, reload_model(model, tmp_path)):
        with pytest.raises(ValueError, match=wrapper_name):
            Controller(subject)
    # Three frames of one link have the size of one frame of four links.
    for command in ("export", "evaluate"):
        assert_error_line(cli(command, "model.zip", "--links", 4), wrapper_name)


def test_evaluation_rejects_statistics_of_single_reset():
    model = train_model(create_env(["normalize"]))
    env = create_env(["normalize"], env_count=2)
    env.reset()
    with pytest.raises(ValueError, match="has no statistics"):
        evaluate_swingup(model, env=env)


@pytest.mark.parametrize(
    "wrap_env",
    [lambda env: gym.wrappers.DiscretizeAction(env, 3), lambda env: gym.wrappers.RescaleAction(env, 0, 1)],
    ids=["discrete", "rescaled"],
)
def test_evaluation_rejects_other_action_space(wrap_env):
    with pytest.raises(ValueError, match="action space"):
        evaluate_swingup(PPO("MlpPolicy", wrap_env(gym.make(ENV_ID))))
