"""`train_swingup` and `FastRecipe`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_pendulum import ENV_ID, FastRecipe, Rig, SeparateClipPPO, evaluate_swingup, load_pretrained, train_swingup
from sb3_pendulum.evaluation.acceptance import AcceptanceResult, Failure, FailureKind
from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task
from sb3_pendulum.evaluation.disturbances import list_required_disturbances
from sb3_pendulum.evaluation.model_inspection import get_policy_spec
from sb3_pendulum.evaluation.robustness import score_disturbance
from sb3_pendulum.recipes import phases, training_loop
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.phases import Phase, get_phase_settings
from sb3_pendulum.recipes.progress import Progress, TrainingState
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec

STORED_DIRECTORY = Path(__file__).parent / "stored"
RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"


def create_failed_result(score, kind, message):
    return AcceptanceResult(0, 64, 0, score, Failure(kind, message))


def get_env_period(model):
    return model.env.get_attr("period", 0)[0]


@pytest.fixture(scope="module")
def three_link_model_path(tmp_path_factory):
    model = train_swingup(links=3, seed=100)
    assert type(model) is SeparateClipPPO
    assert 500_000 < model.num_timesteps < 5_000_000
    path = tmp_path_factory.mktemp("three_links") / "model.zip"
    model.save(path)
    return path


def test_train_swingup_model_solves_three_links_in_new_process(three_link_model_path):
    code = "import sys, sb3_pendulum as p; print(p.evaluate_swingup(p.SeparateClipPPO.load(sys.argv[1]), 3).held)"
    assert int(subprocess.check_output([sys.executable, "-c", code, three_link_model_path])) >= 45


def test_train_swingup_is_deterministic_and_stores_rig():
    rig = {"link_length": 0.2, "rail_length": 1}
    first, second = (train_swingup(1, 100, rig=rig, robust=True) for _ in range(2))
    assert np.array_equal(first.policy.parameters_to_vector(), second.policy.parameters_to_vector())
    assert evaluate_swingup(first, starts=10) == evaluate_swingup(first, rig=rig, starts=10)
    assert score_disturbance(first, Rig(**rig), "cart_mass", 10).solved


def test_make_model_weights_are_independent_of_thread_count():
    original_thread_count = torch.get_num_threads()
    weights = []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            weights.append(FastRecipe.for_rig(Rig(5)).make_model(1).policy.parameters_to_vector())
    finally:
        torch.set_num_threads(original_thread_count)
    assert np.array_equal(*weights)


def test_train_restarts_stalled_attempt():
    progress = Progress()
    model = FastRecipe.for_rig(Rig(1), steps=3_000_000, schedule=16_384).train(100, progress)
    assert progress.state.restart_count >= 1
    assert progress.passed
    assert model.num_timesteps == progress.steps
    assert progress.steps > progress.state.start_step


@pytest.mark.usefixtures("small_trial")
def test_train_swingup_falls_back_to_planner_when_training_stalls():
    model = train_swingup(seed=100, rig=RIGS_DIRECTORY / "stepper_single.toml", schedule=2048, steps=10**6)
    assert get_policy_spec(model).method is Method.PLANNED
    assert PolicySpec.from_space(model.observation_space).method is Method.PLANNED
    assert "swung up 5 of 5, recovered" in str(evaluate_policy_on_task(model))


def test_train_fine_tunes_at_control_period_after_failed_checks(monkeypatch):
    check_seeds = []
    configurations = []

    def fail_check(settings, model, seed, level):
        check_seeds.append(seed)
        return create_failed_result(0, FailureKind.NOMINAL_EPISODES, "fails")

    def record_configuration(model, _):
        configurations.append(
            {
                "period": get_env_period(model),
                "gamma": model.gamma,
                "rollout_size": model.rollout_buffer.rewards.size,
                "batch_size": model.batch_size,
                "learning_rate": model.policy.optimizer.param_groups[0]["lr"],
            }
        )

    monkeypatch.setattr(phases, "CHECK_SUCCESS_RATE", 0)
    monkeypatch.setattr(training_loop, "check_model", fail_check)
    recipe = FastRecipe.for_rig(Rig(1), steps=400_000, schedule=60_000)
    progress = Progress()
    recipe.train(0, progress, hooks=Hooks(record_configuration))

    settings = get_phase_settings(recipe, progress.state, Phase.FINE_TUNE_FURTHER)
    expected = {
        "period": recipe.rig.period,
        "gamma": np.exp(-recipe.rig.period / recipe.horizon),
        "rollout_size": settings.n_steps * settings.num_envs,
        "batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
    }
    assert configurations[-1] == pytest.approx(expected)
    assert len(check_seeds) > 4
    assert len(set(check_seeds)) == len(check_seeds)
    assert 0 not in check_seeds
    assert not progress.passed


def test_train_refines_found_swing_with_and_without_checkpoint(monkeypatch, tmp_path):
    monkeypatch.setattr(phases, "REFINEMENT_SUCCESS_RATE", 0)
    recipe = FastRecipe.for_rig(Rig(3), steps=30_000, schedule=4000)
    reports = []
    checkpoints = []

    def record_report(model, progress):
        reports.append((get_env_period(model), progress.state.training_step_count))
        if not checkpoints:
            model.save(tmp_path / "model.zip")
            checkpoints.append(json.dumps(progress.to_json()))

    recipe.train(0, Progress(), hooks=Hooks(record_report))
    refinement_start = round((1 - recipe.finish) * recipe.schedule)
    first_refinement_report = (recipe.finishing().period, refinement_start + recipe.n_steps * recipe.num_envs)
    assert reports[:2] == [(recipe.period, refinement_start), first_refinement_report]

    reports.clear()
    progress = Progress.from_json(json.loads(checkpoints[0]))
    recipe.train(0, progress, SeparateClipPPO.load(tmp_path / "model.zip"), Hooks(record_report))
    assert reports[0] == first_refinement_report


def test_train_swingup_converges_with_high_motor_force():
    assert evaluate_swingup(train_swingup(1, rig={"motor_force": 100}, steps=500_000)).solved


def test_privileged_observations_affect_only_critic():
    recipe = FastRecipe.for_rig(Rig(5), robust=True)
    model = get_phase_settings(recipe, TrainingState(has_found_swing=True), Phase.FINE_TUNE).make_model(0)
    observations = model.env.reset()
    rigs = model.env.get_attr("simulator", 0)[0].plant.sampled_rigs
    assert observations[:, -5] == pytest.approx(rigs["action_delay"][:, 0] / 0.01)
    assert observations[:, -5].max() > 1.2

    changed_observations = torch.tensor(observations)
    changed_observations[:, -5:] += 1
    actions, values, _ = model.policy(torch.tensor(observations), deterministic=True)
    changed_actions, changed_values, _ = model.policy(changed_observations, deterministic=True)
    assert torch.equal(actions, changed_actions)
    assert (values - changed_values).abs().mean() > 0.01


def test_train_swingup_returns_best_policy_and_warns_with_its_failure(monkeypatch):
    checked_weights = []

    def fail_check(settings, model, seed, level):
        checked_weights.append(model.policy.parameters_to_vector())
        if len(checked_weights) == 2:
            return create_failed_result(0.9, FailureKind.LOW_RETURN, "has a low return")
        return create_failed_result(0.1, FailureKind.NOMINAL_EPISODES, "fails most episodes")

    monkeypatch.setattr(phases, "CHECK_SUCCESS_RATE", 0)
    monkeypatch.setattr(training_loop, "check_model", fail_check)
    with pytest.warns(UserWarning, match="the best policy has a low return"):
        model = train_swingup(1, steps=400_000, schedule=8192)
    assert len(checked_weights) > 8
    assert np.array_equal(model.policy.parameters_to_vector(), checked_weights[1])


def test_train_swingup_accepts_sb3_callback_and_logging_arguments(tmp_path, capsys):
    callback = CheckpointCallback(100, tmp_path / "saved")
    model = train_swingup(1, 100, callback=callback, tensorboard_log=str(tmp_path), verbose=1, progress_bar=True)
    output = capsys.readouterr()
    assert "approx_kl" in output.out
    assert output.err.count("\n") + output.err.count("\r") < 3
    assert b"train/value_grad_norm" in next(tmp_path.glob("SeparateClipPPO_1/events*")).read_bytes()
    assert callback.n_calls >= 100
    assert len(list(tmp_path.glob("saved/*.zip"))) == callback.n_calls // 100
    model.learn(1)
    assert "total_timesteps" in capsys.readouterr().out


def test_train_swingup_stops_when_callback_returns_false():
    assert train_swingup(3, callback=lambda *_: False).num_timesteps == 0


@pytest.mark.parametrize(("steps", "stop_call", "expected_steps"), [(100, 1, 0), (5500, 12, 5120)])
@pytest.mark.filterwarnings("error")
def test_train_swingup_stops_when_callback_returns_false_in_last_rollout(steps, stop_call, expected_steps):
    calls = iter(range(1, stop_call + 1))
    assert train_swingup(1, steps=steps, callback=lambda *_: next(calls) < stop_call).num_timesteps == expected_steps


@pytest.mark.parametrize("source", ["format_1_long_chain", "trained"])
def test_learn_keeps_loaded_policy_solved(source, three_link_model_path):
    path = three_link_model_path if source == "trained" else STORED_DIRECTORY / source / "policy.zip"
    model = SeparateClipPPO.load(path, env=gym.make(ENV_ID, links=3))
    initial_weights = model.policy.action_net.weight.clone()
    assert evaluate_swingup(model.learn(100_000)).held == 50
    assert not torch.equal(initial_weights, model.policy.action_net.weight)
    assert SeparateClipPPO.load(path, learning_rate=0.1).lr_schedule(1) == 0.1


def test_train_swingup_warm_starts_on_other_rig():
    rig = {"links": 2, "link_length": [0.3, 0.35], "tip_mass": 0.05, "cart_mass": 0.8}
    source = load_pretrained(2)
    untrained = train_swingup(rig=rig, start_from=source, callback=lambda *_: False)
    assert torch.equal(untrained.policy.action_net.weight, source.action_net.weight)
    assert evaluate_swingup(train_swingup(seed=100, rig=rig, start_from=source)).solved
    with pytest.raises(ValueError, match="for 2 links, not 3"):
        train_swingup(3, start_from=source)


@pytest.mark.parametrize(
    "quantities",
    [
        {"cart_mass": 100, "motor_force": 2000, "link_length": [0.17, 0.23]},
        {"link_mass": 20, "link_length": 0.05, "cart_friction": 100, "hinge_damping": 1, "encoder_counts": 16},
        {"drive": "acceleration", "max_acceleration": 500, "link_com": 0.3, "uncertainty": {"link_com": 5}},
    ],
)
def test_for_rig_creates_robust_recipe_for_extreme_rig(quantities):
    rig = Rig(**quantities)
    recipe = FastRecipe.for_rig(rig, robust=True, trial=True)
    assert recipe.make_env().reset().shape[0] == recipe.num_envs
    required_percent = max(amount for name, amount in list_required_disturbances(rig) if name == "link_mass")
    assert recipe.spread.link_mass > required_percent / 100
    assert recipe.spread.link_mass == FastRecipe.for_rig(Rig(rig.links), robust=True).spread.link_mass


def test_for_rig_spread_covers_two_standard_deviations_of_uncertainty():
    rig = Rig(link_com=0.2, uncertainty={"link_com": 0.01, "action_delay": 0.004})
    spread = FastRecipe.for_rig(rig, trial=True).spread
    assert spread.uncertainty.get_max_error("link_com_1") == pytest.approx(2 * 0.01)
    assert spread.max_added_delay == pytest.approx(2 * 0.004)


def test_train_resumes_saved_model_in_fine_tuning_phase(tmp_path):
    recipe = FastRecipe.for_rig(Rig(1), steps=100_000)
    progress = Progress()
    recipe.train(0, progress).save(tmp_path / "model.zip")
    progress.state = replace(progress.state, failure_count=2)
    progress.passed = False
    initial_steps = progress.steps
    rollout_lengths = []
    hooks = Hooks(lambda model, _: rollout_lengths.append(model.n_steps))
    replace(recipe, steps=initial_steps + 1).train(0, progress, SeparateClipPPO.load(tmp_path / "model.zip"), hooks)
    settings = get_phase_settings(recipe, progress.state, Phase.FINE_TUNE)
    assert rollout_lengths == [settings.n_steps]
    assert progress.steps - initial_steps == round(settings.n_steps * settings.num_envs * settings.step_ratio)


def test_train_swingup_warns_about_untuned_links_and_exhausted_budget():
    with pytest.warns(UserWarning) as records:
        train_swingup(10, steps=1000, robust=True)
    assert "no tuned settings for 10 links" in str(records[0].message)
    assert "budget of 1,000" in str(records[1].message)
