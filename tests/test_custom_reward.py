"""`reward=` in the envs and in `train_swingup`."""

import threading
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_pendulum import Rig, SeparateClipPPO, evaluate_swingup, train_equilibria, train_swingup
from sb3_pendulum.evaluation.acceptance import AcceptanceResult, FailureKind
from sb3_pendulum.evaluation.custom_reward import collect_custom_rewards
from sb3_pendulum.recipes import custom_reward
from sb3_pendulum.recipes.custom_reward import CustomRewardRecipe
from sb3_pendulum.recipes.phases import Assessment, Phase, select_next_phase
from sb3_pendulum.recipes.progress import Progress, TrainingState
from sb3_pendulum.recipes.training import select_recipe

ENV_IDS = ["CartPoleSwingup-v0", "CartPoleEquilibria-v0", "FurutaSwingup-v0", "FurutaEquilibria-v0"]


def compute_quadratic_cost(state, action):
    return -1000 * ((state.angles**2).sum(axis=1) + (state.position - 0.3) ** 2 + action**2)


def step_once(reward, count=3):
    envs = gym.make_vec(ENV_IDS[0], count, reward=reward)
    envs.reset(seed=0)
    return envs.step(np.full((count, 1), 0.5))[1]


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_reward_gets_batch_first_state_after_step(env_id):
    calls = []

    def record_call(state, action):
        calls.append((state, action))
        return state.velocity + action

    initial_states = np.array([[0.1, 7, -4, 0.2, 1, 2], [0, 0.01, 0, 0, 0, 0], [-0.3, 3, 2, -0.1, 0, -1]])
    actions = np.array([[2.0], [0.0], [-0.5]])
    goal = {"goal": "UD"} if "Equilibria" in env_id else {}
    envs, plain_envs = (gym.make_vec(env_id, 3, links=2, reward=reward, **goal) for reward in (record_call, None))
    envs.reset(options={"state": initial_states})
    plain_envs.reset(options={"state": initial_states})
    rewards = envs.step(actions)[1]
    ((state, action),) = calls
    np.testing.assert_array_equal(state.task_reward, plain_envs.step(actions)[1])
    expected = plain_envs.state
    np.testing.assert_array_equal(action, [1, 0, -0.5])
    np.testing.assert_array_equal(rewards, expected[:, 3] + action)
    np.testing.assert_array_equal(state.position, expected[:, 0])
    np.testing.assert_allclose(state.angles, np.angle(np.exp(1j * expected[:, 1:3])), atol=1e-12)
    np.testing.assert_array_equal(state.angular_velocities, expected[:, 4:])
    np.testing.assert_array_equal(state.goal, [[1, -1 if goal else 1]] * 3)

    env = gym.make(env_id, links=2, reward=record_call, **goal)
    env.reset(options={"state": initial_states[0]})
    assert env.step(actions[0])[1] == pytest.approx(rewards[0])
    assert calls[-1][0].angles.shape == (1, 2)
    assert env.unwrapped.copy_arguments()["reward"] is record_call


def test_free_arm_position_is_wrapped():
    env = gym.make("FurutaSwingup-v0", arm_range=None, arm_spring=0, reward=lambda state, _: state.position)
    env.reset(options={"state": [2 * np.pi + 0.5, np.pi, 0, 0]})
    assert env.step(np.zeros(1))[1] == pytest.approx(0.5)


def test_mutated_inputs_do_not_change_env():
    def overwrite_inputs(state, action):
        for values in (action, *(getattr(state, name) for name in state.__slots__)):
            values[...] = 9
        return action

    results = []
    for reward in (overwrite_inputs, None):
        envs = gym.make_vec("CartPoleEquilibria-v0", 2, reward=reward)
        envs.reset(seed=0)
        actions = np.full((2, 1), 0.5)
        envs.step(actions)
        observations, _, terminated, *_ = envs.step(actions)
        results.append((observations, terminated, actions))
    np.testing.assert_equal(*results)


def test_step_that_resets_ignores_reward():
    def reward(state, action):
        return np.where(state.position < 2.45, state.task_reward - 5 * state.terminated, np.nan)

    envs = gym.make_vec(ENV_IDS[0], 1, reward=reward)
    envs.reset(options={"state": [2.29, np.pi, 10, 0]})
    assert [envs.step(np.zeros((1, 1)))[1].item() for _ in range(2)] == pytest.approx([-5, 0], abs=0.01)


@pytest.mark.parametrize(
    "convert", [lambda x: th.tensor(2 * x, requires_grad=True), lambda x: (2 * x).tolist(), lambda x: x > 0]
)
def test_tensors_lists_and_booleans_are_converted(convert):
    np.testing.assert_array_equal(step_once(lambda _, action: convert(action)), np.ones(3), strict=True)


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda state, action: np.cos(state.angles), ValueError, r"one value per env.*got shape \(\d+, 1\).*axis=1"),
        (lambda state, action: 1.0, ValueError, r"got shape \(\)"),
        (lambda state, action: action * np.nan, ValueError, "must be finite, got nan for action"),
        (lambda state, action: action - np.inf, ValueError, "must be finite, got -inf"),
        (lambda state, action: None, TypeError, "real numbers, got None"),
        (lambda state: 0, TypeError, r"must be a function reward\(state, action\)"),
        ("energy", TypeError, r"must be a function reward\(state, action\)"),
    ],
)
@pytest.mark.parametrize("run", [step_once, lambda reward: train_swingup(1, reward=reward)], ids=["env", "training"])
def test_invalid_reward_raises(run, reward, error, message):
    with pytest.raises(error, match=message):
        run(reward)


def test_training_rejects_sum_over_batch():
    with pytest.raises(ValueError, match="depends on the other envs"):
        train_swingup(1, reward=lambda state, action: state.task_reward - np.sum(action**2, axis=-1))


def test_train_equilibria_rejects_reward():
    with pytest.raises(ValueError, match="train_equilibria takes no reward"):
        train_equilibria(1, reward=compute_quadratic_cost)


def test_reward_is_never_planned():
    recipe = select_recipe("swingup", Rig(6), None, False, False, reward=compute_quadratic_cost)
    assert isinstance(recipe, CustomRewardRecipe)
    phases = []
    for changes in ({}, {"reward": compute_quadratic_cost}):
        recipe = select_recipe("swingup", Rig(1), None, False, True, **changes)
        phases.append(select_next_phase(recipe, TrainingState(training_step_count=recipe.schedule), 0, Assessment(0)))
    assert phases == [Phase.PLAN, Phase.RESTART]


def collect_training_rewards(reward, action, **changes):
    env = CustomRewardRecipe.for_reward(reward, Rig(1), num_envs=4, upright_starts=0, **changes).make_env()
    env.seed(0)
    env.reset()
    steps = [env.step(np.full((4, 1), action)) for _ in range(20)]
    return np.array([step[1] for step in steps]), np.array([step[2] for step in steps])


def test_training_rewards_are_independent_of_scale_and_offset():
    expected, _ = collect_training_rewards(compute_quadratic_cost, 0.3)
    rewards, _ = collect_training_rewards(lambda *inputs: 50 + 1e-7 * compute_quadratic_cost(*inputs), 0.3)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(rewards, expected, atol=1e-5)


def test_without_shaping_only_reward_counts_and_termination_avoids_no_cost():
    def reward(state, action):
        return -(action**2)

    assert collect_training_rewards(reward, 0)[0].any()
    assert not collect_training_rewards(reward, 0, shaping=False)[0].any()
    rewards, dones = collect_training_rewards(reward, 1, shaping=False, penalty=0)
    gamma = CustomRewardRecipe.for_reward(reward, Rig(1)).gamma
    value_of_continuing = rewards[0, 0] / (1 - gamma)
    assert rewards[dones].min() <= value_of_continuing < 0


@pytest.fixture(scope="module")
def training():
    """A model for a large negative reward whose closure cannot be pickled, and the return of each candidate."""
    returns = []
    measure_candidate = custom_reward._OptimizationLoop._measure_candidate

    lock = threading.Lock()

    def compute_reward(state, action):
        with lock:
            return compute_quadratic_cost(state, action)

    def record_candidate(loop, model):
        candidate = measure_candidate(loop, model)
        returns.append(candidate.mean_return)
        return candidate

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(custom_reward._OptimizationLoop, "_measure_candidate", record_candidate)
        model = train_swingup(1, reward=compute_reward, reward_schedules=0.5)
    return model, returns


def test_training_returns_best_policy_after_first_pass(training):
    model, returns = training
    rewards = collect_custom_rewards(model, Rig(1), compute_quadratic_cost, -1e9, seed=1)
    assert rewards.sum(axis=0).mean() == pytest.approx(max(returns), rel=0.03)
    assert max(returns) > 0.9 * returns[0]


def test_start_from_is_kept_if_no_later_policy_is_better(training, monkeypatch):
    source, _ = training
    source_weights = source.policy.parameters_to_vector()

    def collect_rewards(model, *_):
        return np.full((10, 1), 0.0 if np.array_equal(model.policy.parameters_to_vector(), source_weights) else -9e3)

    monkeypatch.setattr(custom_reward, "collect_custom_rewards", collect_rewards)
    model = train_swingup(reward=compute_quadratic_cost, start_from=source, reward_schedules=0.1)
    assert np.array_equal(model.policy.parameters_to_vector(), source_weights)


def test_saved_model_has_no_reward_and_scores_on_plain_task(training, tmp_path):
    model, _ = training
    assert model.get_env().get_attr("reward", 0)[0].__name__ == "compute_reward"
    model.save(tmp_path / "model.zip")
    score = evaluate_swingup(SeparateClipPPO.load(tmp_path / "model.zip"), starts=8)
    assert score.solved
    assert 0 < score.mean_return < 1500


@pytest.mark.parametrize("must_hold", [True, False])
def test_better_policy_that_fails_check_is_rejected_with_warning(monkeypatch, recwarn, must_hold):
    recipe = CustomRewardRecipe.for_reward(compute_quadratic_cost, Rig(1), must_hold=must_hold)
    recipe = replace(recipe, schedule=1)
    rewards = iter([np.full((10, 1), -9000.0), np.zeros((10, 1))])
    failed_result = AcceptanceResult(0, 64, 0).add_failure(0, FailureKind.NOMINAL_EPISODES, "falls")
    monkeypatch.setattr(custom_reward, "collect_custom_rewards", lambda *_: next(rewards))
    monkeypatch.setattr(custom_reward, "check_model", lambda *_: failed_result)
    model = recipe.make_model(0)
    initial_weights = model.policy.parameters_to_vector()
    custom_reward._OptimizationLoop(recipe, 0, Progress(), custom_reward.Hooks()).optimize_reward(model)
    assert np.array_equal(model.policy.parameters_to_vector(), initial_weights) == must_hold
    assert any("rejected, because it falls" in str(warning.message) for warning in recwarn) == must_hold
