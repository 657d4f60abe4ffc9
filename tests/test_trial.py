"""The trial with imperfections, its diagnosis and the sweep, on episodes of a few steps."""

import csv
import json
import math
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from sb3_pendulum import Rig, SeparateClipPPO
from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.evaluation import dispatch, exported, metrics, robustness, scenarios, tolerance, trial
from sb3_pendulum.evaluation.model_inspection import get_policy_spec
from sb3_pendulum.evaluation.video_recording import simulate_video
from sb3_pendulum.model.imperfections import Imperfections, get_standard_imperfections
from sb3_pendulum.recipes import planned
from sb3_pendulum.recipes.fast import FastRecipe
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.runs import live_simulation
from sb3_pendulum.runs.run_directory import StoredRun
from sb3_pendulum.tasks.policy_spec import PolicySpec

FORMAT_2_RUN = Path(__file__).parent / "stored" / "format_2"
RIG = Rig(1, encoder_counts=4096)
STANDARD_IMPERFECTIONS = get_standard_imperfections(RIG)
ZERO_DIAGNOSIS = (
    "Without imperfections, the controller holds 150 of 150. It does not tolerate zero ±3° (tolerates ±0.75°). "
    "With all at once, it tolerates 25% of the amounts."
)


class ThresholdController:
    """Commands 0, and reports a fault while the angle reading exceeds `max_degrees`."""

    def __init__(self, rig=RIG, max_degrees=0.9):
        self.rig = rig
        self.inputs = {"readings": 1 + rig.links, "memory": 1}
        self._max_angle = math.radians(max_degrees)

    def __call__(self, readings, memory, goal=None):
        return 0 * memory, Fault.READING_JUMP * (abs(readings[1:2]) > self._max_angle), memory


@pytest.fixture
def short_episodes(monkeypatch):
    """Episodes last 20 ms, hang at rest and count as at their goal. So only a fault makes one fail."""

    def create_hanging_states(rig, swingup_count, recovery_count, rng):
        return np.tile([0, *[np.pi] * rig.links, *[0] * (1 + rig.links)], (swingup_count + recovery_count, 1))

    monkeypatch.setattr(metrics, "is_at_goal", lambda state, goals: np.ones(state.cos.shape[1], dtype=bool))
    monkeypatch.setattr(trial, "RECOVERY_SECONDS", 0.02)
    for module in (trial, robustness):
        monkeypatch.setattr(module, "SWINGUP_SECONDS", 0.02)
        monkeypatch.setattr(module, "TRIAL_HOLD_SECONDS", 0.01)
        monkeypatch.setattr(module, "sample_trial_states", create_hanging_states)


@pytest.fixture
def threshold_pipeline(short_episodes, skip_media, monkeypatch):
    """The commands evaluate a `ThresholdController` in place of a policy's controller, and record no video."""

    def create_pipeline(model):
        return ThresholdController(get_policy_spec(model).rig)

    monkeypatch.setattr(dispatch, "create_pipeline", create_pipeline)
    monkeypatch.setattr(tolerance, "create_pipeline", create_pipeline)
    monkeypatch.setattr(exported, "_ExportedController", lambda path, rig: ThresholdController(rig))
    monkeypatch.setattr("sb3_pendulum.evaluation.video_recording.record_video", lambda _, path: path.touch())


@pytest.mark.usefixtures("short_episodes")
def test_trial_samples_standard_imperfections_and_counts_faults_as_failures():
    result = trial.run_trial(ThresholdController())
    fault_count = 150 - result.held - result.recovered
    assert result.imperfections == STANDARD_IMPERFECTIONS
    # An offset that is uniform in ±3° exceeds 0.9° in 70% of the episodes.
    assert fault_count == pytest.approx(105, abs=15)
    assert result.faults == {Fault.READING_JUMP: fault_count}
    assert result.summary().startswith("with imperfections, ")
    assert f"{fault_count} faults ({fault_count} × {FAULT_DESCRIPTIONS[Fault.READING_JUMP]}): not" in result.summary()


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.parametrize(
    ("rig", "imperfections", "prefix"),
    [(RIG, Imperfections(), "without imperfections, "), (Rig(1), None, ""), (Rig(4, encoder_counts=4096), None, "")],
)
def test_trial_without_imperfections_has_no_faults(rig, imperfections, prefix):
    assert trial.run_trial(ThresholdController(rig), 0, imperfections).summary() == (
        f"{prefix}the controller swung up 50 of 50, recovered 100 of 100 and never left the rail: solved"
    )


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.parametrize(
    ("rig", "covers_imperfections", "expected_solved", "expected_episode_count"),
    [(RIG, True, False, 150), (RIG, False, True, 300), (Rig(1), False, True, 150)],
)
def test_evaluate_controller_runs_trial_of_spec_in_one_batch(
    rig, covers_imperfections, expected_solved, expected_episode_count, monkeypatch
):
    monkeypatch.setattr(trial, "run_scenario", run_scenario := Mock(wraps=trial.run_scenario))
    spec = PolicySpec("swingup", rig, trial=True, covers_imperfections=covers_imperfections)
    result = dispatch.evaluate_controller(ThresholdController(rig), spec)
    assert result.solved == expected_solved
    assert (result.standard_result is not None) == (expected_episode_count == 300)
    assert [call.args[1].episode_count for call in run_scenario.call_args_list] == [expected_episode_count]


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.parametrize(
    ("max_degrees", "expected_text"),
    [
        (0.9, ZERO_DIAGNOSIS),
        (0.1, "zero ±3° (also fails at ±0.75°). With all at once, it fails even at 25% of the amounts."),
        (4, "It tolerates each imperfection alone. With all at once, it tolerates 75% of the amounts."),
        (-1, "The controller also fails the trial without imperfections."),
    ],
)
def test_describe_tolerances_reports_largest_tolerated_amounts(max_degrees, expected_text):
    message = tolerance.describe_tolerances(ThresholdController(RIG, max_degrees), STANDARD_IMPERFECTIONS)
    assert message.endswith(expected_text)


def test_format_amount_shows_range_and_unit():
    assert STANDARD_IMPERFECTIONS.format_amount("jitter") == "±20%"
    assert STANDARD_IMPERFECTIONS.scale_amounts(0.5).format_amount("backlash") == "up to 0.5 mm"


def test_diagnose_result_simulates_nothing_unless_trial_with_imperfections_fails(monkeypatch):
    monkeypatch.setattr(tolerance, "create_pipeline", Mock(side_effect=AssertionError))
    passed = trial.TrialResult(50, 50, 100, 100, 0, RIG, STANDARD_IMPERFECTIONS)
    failed_without = trial.TrialResult(0, 50, 0, 100, 0, RIG, standard_result=replace(passed, held=0))
    assert tolerance.diagnose_result(None, passed) == tolerance.diagnose_result(None, failed_without) == ""


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.parametrize(
    ("rig", "expected_names"),
    [
        (Rig(1), []),
        (RIG, ["zero", "eccentricity", "slope", "period", "jitter", "backlash"]),
        (Rig(3, encoder_counts=4096), ["zero", "eccentricity", "slope", "period", "jitter"]),
    ],
)
def test_sweep_has_rows_for_applicable_imperfections(rig, expected_names):
    rows = list(robustness.sweep_controller(ThresholdController(rig)))[len(robustness.list_levels(rig)) :]
    assert [row.name for row in rows] == [name for name in expected_names for _ in range(4)]
    assert {row.name for row in rows if row.success_count < 50} == set(expected_names[:1])


@pytest.mark.usefixtures("threshold_pipeline")
def test_evaluate_reports_both_trials_and_sweep_for_format_2_run(cli, monkeypatch):
    controller = ThresholdController(StoredRun.open(FORMAT_2_RUN).rig)
    monkeypatch.setattr("sb3_pendulum.evaluation.control_policies.create_pipeline", lambda _: controller)
    status, output, errors = cli("evaluate", shutil.copytree(FORMAT_2_RUN, "run"), "--robustness")
    assert status == 0
    assert output.startswith("without imperfections, the controller swung up 50 of 50")
    assert "\nwith imperfections, the controller" in output
    assert ZERO_DIAGNOSIS in output
    assert "train again" in errors
    with Path("run/robustness.csv").open(encoding="utf-8") as file:
        rows = [row[1:4] for row in csv.reader(file) if row[0] == "zero"]
    assert [row[:2] for row in rows] == [["0", "°"], ["1.5", "°"], ["3", "°"], ["6", "°"]]
    assert [int(row[2]) for row in rows] == pytest.approx([50, 30, 15, 7], abs=8)


@pytest.mark.usefixtures("threshold_pipeline")
@pytest.mark.parametrize("covers_imperfections", [False, True])
def test_export_status_is_that_of_recorded_trial(covers_imperfections, cli, monkeypatch):
    monkeypatch.setattr("sb3_pendulum.export.onnx.export_onnx", lambda _, path: path.touch())
    record_path = Path(shutil.copytree(FORMAT_2_RUN, "run"), "run.json")
    if covers_imperfections:
        record_path.write_text(json.dumps({**json.loads(record_path.read_text()), "covers_imperfections": True}))
    status, output, errors = cli("export", "run")
    assert status == covers_imperfections
    assert "controller.onnx: with imperfections, " in output
    assert ("controller.onnx: without imperfections, " in output) != covers_imperfections
    assert ("train again" in errors) != covers_imperfections


@pytest.mark.usefixtures("threshold_pipeline")
def test_train_records_and_prints_diagnosis(cli, monkeypatch):
    model = SeparateClipPPO.load(FORMAT_2_RUN / "policy.zip")
    monkeypatch.setattr("sb3_pendulum.recipes.training_loop.TrainingLoop.run_phases", lambda *_: model)
    status, output, _ = cli("train", "--rig", Path(__file__).parents[1] / "examples" / "rigs" / "stepper_single.toml")
    run = StoredRun.open("runs/links_1/seed_0")
    assert status == 1
    assert ZERO_DIAGNOSIS in output
    assert run.record["result"]["diagnosis"] == ZERO_DIAGNOSIS
    assert run.spec.covers_imperfections
    assert StoredRun.open(shutil.copy(run.path / "policy.zip", "alone.zip")).spec == run.spec


@pytest.mark.parametrize("is_trial", [False, True])
def test_only_swingup_recipes_for_trial_cover_imperfections(is_trial, monkeypatch):
    monkeypatch.setattr(planned, "LibrarySearch", create_search := Mock(side_effect=InterruptedError))
    for recipe_class in (planned.PlannedRecipe, planned.PlannedEquilibriaRecipe):
        with suppress(InterruptedError):
            recipe_class.for_rig(RIG, trial=is_trial).train(0, Progress())
    assert [call.kwargs["spec"].covers_imperfections for call in create_search.call_args_list] == [is_trial, False]
    assert FastRecipe.for_rig(RIG, trial=is_trial).policy_spec.covers_imperfections == is_trial


@pytest.mark.parametrize(("covers_imperfections", "changes"), [(True, {}), (False, {}), (False, {"motor_sign": -1})])
def test_video_and_live_view_simulate_rig_of_trial(covers_imperfections, changes, monkeypatch):
    run = StoredRun.open(FORMAT_2_RUN)
    spec = replace(run.spec, rig=run.rig.updated(**changes), covers_imperfections=covers_imperfections)
    policy = replace(run, spec=spec).load_policy()
    monkeypatch.setattr(scenarios, "ImperfectPlant", create_plant := Mock(wraps=scenarios.ImperfectPlant))
    monkeypatch.setattr(live_simulation, "Viewer", Mock(return_value=Mock(is_closed=False)))
    simulate_video(policy, seconds=0.1)
    live_simulation.watch_controller(policy, 0.1)
    amounts = get_standard_imperfections(run.rig) if covers_imperfections else Imperfections()
    expected = [[amounts]] * 2 if covers_imperfections or changes else []
    assert [call.args[2] for call in create_plant.call_args_list] == expected
