"""The samples in `stored/`. Each was written by a release of its format, and is never regenerated."""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_error_line, open_onnx_session, record_rollout_starts
from stable_baselines3 import PPO, SAC

from sb3_pendulum import (
    ENV_ID,
    Controller,
    HillClimbing,
    MonteCarlo,
    QLearning,
    RandomSearch,
    Rig,
    Sarsa,
    SeparateClipPPO,
    evaluate_equilibria,
    train_equilibria,
)
from sb3_pendulum.control.damper import DamperTuning
from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.control.safety_filter import SafetyTuning
from sb3_pendulum.evaluation.acceptance import Failure, FailureKind
from sb3_pendulum.evaluation.control_policies import extract_policy
from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task, serialize_result
from sb3_pendulum.migrations import FORMAT_VERSION
from sb3_pendulum.model.imperfections import Imperfections
from sb3_pendulum.recipes.progress import BestPolicy, TrainingState
from sb3_pendulum.recipes.training import RECIPES
from sb3_pendulum.runs import training_job
from sb3_pendulum.runs.checkpoints import Checkpoints
from sb3_pendulum.runs.progress_table import read_rows
from sb3_pendulum.runs.run_directory import StoredRun
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec

STORED = Path(__file__).parent / "stored"
FORMAT_1_ACTIONS = json.loads((STORED / "format_1_actions.json").read_text())
GOLDEN_ACTIONS = {
    **json.loads((STORED / "format_2_actions.json").read_text()),
    **json.loads((STORED / "format_3_actions.json").read_text()),
}
PLAN_PATH = STORED / "format_3_plan.npz"
CLASSICS = {
    "random_search": RandomSearch,
    "hill_climbing": HillClimbing,
    "q_learning": QLearning,
    "sarsa": Sarsa,
    "monte_carlo": MonteCarlo,
}
FINISHED_RUNS = sorted(path.parent.name for path in STORED.glob("*/policy.zip"))


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_stored_run_reproduces_recorded_result(name, monkeypatch):
    # No sample records a result with imperfections, so that second trial is skipped.
    monkeypatch.setattr("sb3_pendulum.evaluation.dispatch.get_standard_imperfections", lambda _: Imperfections())
    run = StoredRun.open(STORED / name)
    expected = run.record["result"]
    actual = serialize_result(evaluate_policy_on_task(SeparateClipPPO.load(run.path / "policy.zip")))
    assert expected["method"] == run.spec.method
    assert not run.spec.covers_imperfections
    assert actual["solved"]
    assert actual["held"] == expected["held"]
    for key in expected.keys() & {"starts", "recovered", "off_rail", "table"}:
        assert actual[key] == expected[key]
    if "mean_return" in expected:
        assert actual["mean_return"] == pytest.approx(expected["mean_return"], abs=2)


def read_progress(directory):
    with ZipFile(directory / "checkpoint.zip") as archive:
        return json.loads(archive.read("progress.json"))


def create_observations(rig, sample):
    """Return the task's observations of the sample's states, from the formulas in the docs."""
    x, angles, v, rates = np.split(np.array(sample["states"]), np.cumsum([1, rig.links, 1]), axis=1)
    length = np.mean(rig.link_length)
    scaled = [2 * x / rig.rail_length, v / np.sqrt(9.81 * length), np.cos(angles), np.sin(angles)]
    return np.float32(np.hstack([*scaled, rates / np.sqrt(9.81 / length), sample.get("goals", np.ones_like(angles))]))


def assert_golden_actions(policy, rig, sample):
    memory = (np.array([sample["memory"]], float),) if "memory" in sample else None
    actions = policy.predict(create_observations(rig, sample), memory, deterministic=True)[0]
    # The planned policy of six links has gains of 2500, which amplify float32 rounding.
    assert actions[:, 0] == pytest.approx(sample["actions"], abs=2e-3 if rig.links == 6 else 1e-4)


@pytest.mark.parametrize("name", sorted(GOLDEN_ACTIONS.keys() & set(FINISHED_RUNS)))
def test_stored_run_gives_golden_actions(name, monkeypatch):
    run = StoredRun.open(STORED / name)
    assert_golden_actions(SeparateClipPPO.load(STORED / name / "policy.zip"), run.rig, GOLDEN_ACTIONS[name])
    monkeypatch.delattr(cloudpickle, "loads")
    assert_golden_actions(run.load_policy(), run.rig, GOLDEN_ACTIONS[name])


def test_stored_checkpoint_gives_golden_actions():
    run = StoredRun.open(STORED / "format_3_unfinished")
    model, _ = Checkpoints(run.path).load(run.rig.links)
    assert_golden_actions(model, run.rig, GOLDEN_ACTIONS[run.path.name])


def test_stored_plan_gives_golden_actions():
    run = StoredRun.open(PLAN_PATH)
    assert run.spec == PolicySpec("swingup", Rig(1), method=Method.PLANNED)
    assert_golden_actions(run.load_policy(), run.rig, GOLDEN_ACTIONS[PLAN_PATH.name])


@pytest.mark.parametrize(
    ("corrupt", "expected_text"),
    [
        pytest.param(lambda data: b"", "not a complete .npz archive", id="empty"),
        pytest.param(lambda data: b"time,angle1", "not a complete .npz archive", id="text"),
        pytest.param(lambda data: data[: len(data) // 2], "not a complete .npz archive", id="truncated"),
        pytest.param(lambda data: data[:70] + bytes(50) + data[120:], "", id="overwritten"),
    ],
)
def test_commands_reject_damaged_plan(cli, corrupt, expected_text):
    Path("plan.npz").write_bytes(corrupt(PLAN_PATH.read_bytes()))
    for command in ("evaluate", "export", "watch"):
        outcome = cli(command, "plan.npz")
        assert_error_line(outcome, "plan.npz cannot be read as a saved plan: ")
        assert_error_line(outcome, expected_text)


@pytest.mark.parametrize(
    ("name", "modify", "expected_text"),
    [
        ("feedback", lambda array: array[:, 1:], "not of shape"),
        ("feedback", lambda array: array * np.nan, "not finite"),
        ("header", lambda array: json.dumps({**json.loads(array.item()), "format_version": 99}), "upgrade"),
    ],
)
def test_controller_load_rejects_plan_with_invalid_contents(tmp_path, name, modify, expected_text):
    with np.load(PLAN_PATH) as arrays:
        np.savez(tmp_path / "plan.npz", **{**arrays, name: modify(arrays[name])})
    with pytest.raises(ValueError, match=f"plan.npz cannot be read as a saved plan: .*{expected_text}"):
        Controller.load(tmp_path / "plan.npz")


@pytest.mark.parametrize("tuning_class", [DamperTuning, SafetyTuning])
def test_retuning_changes_new_planned_policy_but_no_stored_one(tuning_class, monkeypatch):
    observations = create_observations(Rig(1), GOLDEN_ACTIONS["format_3_equilibria"])
    original_actions = train_equilibria(1).predict(observations, deterministic=True)[0]
    halved_defaults = tuple(value / 2 for value in tuning_class.__init__.__defaults__)
    monkeypatch.setattr(tuning_class.__init__, "__defaults__", halved_defaults)
    retuned_actions = train_equilibria(1).predict(observations, deterministic=True)[0]
    assert np.abs(retuned_actions - original_actions).max() > 0.01
    for name in ("format_2_equilibria", "format_2_planned", "format_3_equilibria"):
        run = StoredRun.open(STORED / name)
        network = run.load_policy()
        for policy in (
            network,
            PolicyPredictor(extract_policy(network)),
            SeparateClipPPO.load(run.path / "policy.zip"),
        ):
            assert_golden_actions(policy, run.rig, GOLDEN_ACTIONS[name])


@pytest.mark.parametrize("name", ["format_2_planned_unfinished", "format_3_planned_unfinished"])
@pytest.mark.usefixtures("skip_media")
def test_unfinished_planned_run_resumes_to_golden_actions(name, cli, monkeypatch):
    monkeypatch.setattr(
        training_job, "evaluate_policy_on_task", lambda model, *_: evaluate_equilibria(model, starts=2, poses=2)
    )
    directory = shutil.copytree(STORED / name, Path("runs/equilibria/links_2/seed_0"))
    stored_rows = read_progress(directory)["rows"]
    status, output, _ = cli("train", "--links", "2", "--task", "equilibria")
    assert status == 0
    assert "after 3,000,000 steps" in output
    assert read_rows(directory)[:-1] == stored_rows
    assert_golden_actions(StoredRun.open(directory).load_policy(), Rig(2), GOLDEN_ACTIONS[name])


def test_format_2_checkpoint_migrates_best_policy_and_failure_text(tmp_path):
    source = STORED / "format_2_unfinished"
    weights = (SeparateClipPPO.load(source / "checkpoint.zip").policy.parameters_to_vector() / 2).tolist()
    data = {
        **read_progress(source),
        "restarts": 1,
        "earlier_steps": 20480,
        "finishing": True,
        "misses": 2,
        "missing": "misses 9 of 64 starts",
        "best": {"merit": 0.75, "missing": "misses 3 of 64 starts", "weights": weights},
    }
    with ZipFile(source / "checkpoint.zip") as original, ZipFile(tmp_path / "checkpoint.zip", "w") as modified:
        for name in original.namelist():
            modified.writestr(name, json.dumps(data) if name == "progress.json" else original.read(name))

    model, progress = Checkpoints(tmp_path).load(link_count=1)
    assert progress.failure == Failure(FailureKind.UNKNOWN, "misses 9 of 64 starts")
    assert progress.best == BestPolicy(0.75, Failure(FailureKind.UNKNOWN, "misses 3 of 64 starts"), weights)
    assert progress.state == TrainingState(
        restart_count=1, start_step=20480, training_step_count=data["decisions"], has_found_swing=True, failure_count=2
    )
    Checkpoints(tmp_path).save_if_due(model, progress)
    assert read_progress(tmp_path)["format_version"] == FORMAT_VERSION
    assert Checkpoints(tmp_path).load(link_count=1)[1] == progress

    # With no budget left, training returns the migrated best policy and reports its failure.
    run = StoredRun.open(source)
    recipe = RECIPES["fast"].from_json(run.rig, {**run.record["recipe"], "steps": progress.steps})
    assert recipe.train(0, progress, model).policy.parameters_to_vector().tolist() == weights
    assert progress.failure.message == "misses 3 of 64 starts"


@pytest.mark.parametrize("name", CLASSICS)
def test_stored_classic_keeps_its_actions_and_training_state(name):
    path = STORED / "models" / f"{name}_0_2.zip"
    expected = json.loads(path.with_suffix(".json").read_text())
    observations = np.float32(expected["observations"])
    model = CLASSICS[name].load(path, gym.make("CartPole-v0"))
    assert model.predict(observations, deterministic=True)[0].tolist() == expected["actions"]
    model.learn(3000, reset_num_timesteps=False)
    assert model.predict(observations, deterministic=True)[0].tolist() == expected["actions_after_3000_steps"]
    assert model.episodes == expected["episodes_after_3000_steps"]


def test_stored_dict_observation_model_keeps_its_actions():
    path = STORED / "models" / "ppo_dict_0_2.zip"
    expected = json.loads(path.with_suffix(".json").read_text())
    observations = {key: np.float32(values) for key, values in expected["observations"].items()}
    actions = SeparateClipPPO.load(path).predict(observations, deterministic=True)[0]
    assert actions[:, 0] == pytest.approx(expected["actions"], abs=1e-5)


@pytest.mark.parametrize("name", FORMAT_1_ACTIONS)
@pytest.mark.usefixtures("skip_controller_trial")
def test_format_1_gives_golden_actions_for_every_loader(name, cli, monkeypatch):
    states = np.float32(FORMAT_1_ACTIONS[name]["states"])
    expected = FORMAT_1_ACTIONS[name]["actions"]
    links = states.shape[1] // 2 - 1
    path = shutil.copy(STORED / name / "policy.zip", "alone.zip")
    observations = gym.make_vec(ENV_ID, len(states), links=links).reset(options={"state": states})[0]
    policies = [SeparateClipPPO.load(path)]
    monkeypatch.delattr(cloudpickle, "loads")
    policies += [StoredRun.open(STORED / name).load_policy(), StoredRun.open(path).load_policy()]
    for policy in policies:
        assert policy.predict(observations, deterministic=True)[0][:, 0] == pytest.approx(expected, abs=1e-4)
    assert cli("export", path)[0] == 0
    inputs = {"state": states} | ({"memory": np.zeros((len(states), 1), np.float32)} if "reference" in name else {})
    forces = open_onnx_session("alone_policy.onnx").run(["force"], inputs)[0]
    assert forces[:, 0] / 10 == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "recipe", "value_threshold", "min_std_ratio"),
    [("ppo_defaults_0_2", "reference", np.inf, 0), ("ppo_defaults_0_3", "default", 20, 0.6)],
)
def test_stored_default_model_keeps_its_outputs_and_settings(name, recipe, value_threshold, min_std_ratio):
    path = STORED / "models" / f"{name}.zip"
    expected = json.loads(path.with_suffix(".json").read_text())
    observations = np.float32(expected["observations"])
    model = SeparateClipPPO.load(path, gym.make(ENV_ID))
    for policy in (model.policy, StoredRun.open(path).load_policy()):
        assert policy.predict(observations, deterministic=True)[0][:, 0] == pytest.approx(expected["actions"], abs=1e-5)
        values = policy.predict_values(policy.obs_to_tensor(observations)[0])
        assert values[:, 0].tolist() == pytest.approx(expected["values"], rel=1e-4)
    assert model.selected_recipe == recipe
    assert model.value_threshold == value_threshold
    assert model.min_std_ratio == min_std_ratio
    parameters = model.policy.parameters_to_vector()
    assert not np.array_equal(model.learn(1).policy.parameters_to_vector(), parameters)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("format_1", "--links 1"),
        ("format_1_long_chain", "--seed 1"),
        ("format_1_reference", "--links 1 --recipe reference"),
        ("format_2", "--rig rig.toml"),
        ("format_2_equilibria", "--links 1 --task equilibria"),
        ("format_3", "--links 1 --seed 100"),
        ("format_3_equilibria", "--links 1 --task equilibria"),
    ],
)
@pytest.mark.usefixtures("skip_media")
def test_train_keeps_finished_stored_run(name, command, cli):
    shutil.copy(STORED.parent.parent / "examples" / "rigs" / "stepper_single.toml", "rig.toml")
    run = StoredRun.open(STORED / name)
    task_directory = Path("runs/equilibria" if "equilibria" in name else "runs")
    directory = Path(task_directory, f"links_{run.rig.links}", f"seed_{run.record['seed']}")
    shutil.copytree(STORED / name, directory)
    (directory / "video.mp4").touch()
    status, output, _ = cli("train", *command.split())
    assert status == 0
    assert "already finished" in output
    assert run.record["result"]["summary"] in output
    assert all((directory / path.name).read_bytes() == path.read_bytes() for path in (STORED / name).iterdir())


@pytest.mark.parametrize("name", ["format_1_unfinished", "format_2_unfinished", "format_3_unfinished"])
@pytest.mark.usefixtures("skip_media", "small_trial")
def test_train_resumes_unfinished_stored_run(name, cli, monkeypatch):
    rollout_starts = record_rollout_starts(monkeypatch)
    directory = shutil.copytree(STORED / name, Path("runs/links_1/seed_0"))
    saved_step_count = read_progress(directory)["steps"]
    Path("rig.toml").write_text("link_length = 0.2\nrail_length = 1\n")
    status, output, _ = cli("train", "--rig", "rig.toml", "--robust")
    assert status == 0
    assert "resumes from its last checkpoint" in output
    assert ": solved" in output
    assert rollout_starts[0] == saved_step_count
    assert StoredRun.open(directory).rig == Rig(link_length=0.2, rail_length=1)


def test_evaluate_accepts_stock_ppo_and_rejects_unsupported_models(cli):
    model = PPO("MlpPolicy", gym.make(ENV_ID, links=2, cart_mass=3))
    model.save("stock")
    assert StoredRun.open("stock").rig == Rig(2, cart_mass=3)
    assert "held 0 of 50" in cli("evaluate", "stock.zip")[1]
    del model.observation_space.made_for
    model.save("without_spec")
    assert "--links N" in cli("evaluate", "without_spec.zip")[2]
    assert StoredRun.open("without_spec.zip", 2).rig == Rig(2)
    SAC("MlpPolicy", ENV_ID, buffer_size=1).save("sac")
    assert "not a PPO model" in cli("evaluate", "sac.zip")[2]
