import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock
from zipfile import ZipFile

import numpy as np
import pytest
from distributed import LocalCluster
from filelock import FileLock
from helpers import assert_error_line, read_video, record_rollout_starts

from sb3_pendulum import Rig, SeparateClipPPO, evaluate_swingup, load_pretrained, record_video
from sb3_pendulum.atomic_io import MANIFEST_NAME, write_atomically
from sb3_pendulum.evaluation import robustness
from sb3_pendulum.evaluation.video_recording import simulate_video
from sb3_pendulum.render.side_view import SideView
from sb3_pendulum.render.video import VideoSequence, write_video
from sb3_pendulum.runs import media_artifacts, parallel, training_job

SHORT_TRAINING = ["train", "--links", 1, "--recipe", "reference", "--steps", 8192]
RUN_DIRECTORY = Path("runs/links_1/seed_0")


@pytest.fixture
def short_video(monkeypatch):
    def simulate_short_video(policy, *_, **__):
        return simulate_video(policy, seconds=0.1)

    monkeypatch.setattr(media_artifacts, "simulate_video", simulate_short_video)
    monkeypatch.setattr("sb3_pendulum.evaluation.video_recording.simulate_video", simulate_short_video)
    monkeypatch.setattr("sb3_pendulum.runs.workers.start_render_worker", ThreadPoolExecutor)


def read_result(directory=RUN_DIRECTORY):
    return json.loads((directory / "run.json").read_text())["result"]


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def test_train_writes_consistent_run_directory(trained, cli):
    expected_names = {"policy.zip", "run.json", "progress.csv", "progress.png", "video.mp4", MANIFEST_NAME}
    assert list_file_names(trained) == expected_names
    result = read_result(trained)
    score = evaluate_swingup(SeparateClipPPO.load(trained / "policy.zip"))
    assert score.solved
    assert score.held == result["held"]
    assert score.mean_return == result["mean_return"]
    with (trained / "progress.csv").open() as file:
        assert int(list(csv.DictReader(file))[-1]["steps"]) == result["steps"]
    assert str(score) in cli("evaluate", trained)[1]
    metadata, frames = read_video(trained / "video.mp4")
    first_and_last = islice(frames, 0, None, round(14 * metadata["fps"]))
    chain_rows = [np.nonzero(frame[..., 0] - 100.0 > frame[..., 2])[0].mean() for frame in first_and_last]
    assert metadata["duration"] == pytest.approx(15, abs=0.1)
    assert chain_rows[0] > metadata["size"][1] / 2 > chain_rows[1]


def test_evaluate_reads_only_weights_from_policy_zip(trained, cli):
    shutil.copytree(trained, "run")
    with ZipFile(trained / "policy.zip") as source, ZipFile("run/policy.zip", "w") as weights_only:
        weights_only.writestr("policy.pth", source.read("policy.pth"))
    assert "held 50 of 50 starts" in cli("evaluate", "run")[1]


def test_train_skips_unneeded_imports(tmp_path):
    code = f"import sys, sb3_pendulum.cli as c; c.main(['train', '--links', '1', '--out', {str(tmp_path)!r}]); "
    code += "print('loaded:', *{'torch._dynamo', 'matplotlib', 'scipy.linalg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("loaded:\n")
    assert (tmp_path / "links_1/seed_0/progress.png").stat().st_size > 10_000


def test_train_replaces_run_only_with_overwrite(cli, short_video):
    assert cli(*SHORT_TRAINING)[0] == 0
    (RUN_DIRECTORY / "notes.txt").write_text("user data")
    modification_time = (RUN_DIRECTORY / "policy.zip").stat().st_mtime_ns
    assert "already finished" in cli(*SHORT_TRAINING)[1]
    assert_error_line(cli(*SHORT_TRAINING[:-1], 9000), "other settings (steps 8192, not 9000)")
    (RUN_DIRECTORY / "run.json").write_text("{")
    assert_error_line(cli(*SHORT_TRAINING), "--overwrite")
    assert (RUN_DIRECTORY / "policy.zip").stat().st_mtime_ns == modification_time
    assert cli(*SHORT_TRAINING[:-1], 9000, "--overwrite")[0] == 0
    assert read_result()["steps"] == 16384
    assert (RUN_DIRECTORY / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize(
    ("interruption", "arguments"),
    [
        pytest.param(
            "Ctrl-C",
            ["--recipe", "reference", "--steps", "40960"],
            marks=pytest.mark.skipif(sys.platform == "win32", reason="has no SIGINT to send"),
        ),
        ("kill", ["--seed", "0"]),
    ],
)
def test_train_resumes_after_interruption(cli, short_video, monkeypatch, interruption, arguments):
    command = ["train", "--links", "1", *arguments]
    # A shell's background job starts with Ctrl-C ignored.
    launcher = "import signal as s, runpy; s.signal(s.SIGINT, s.default_int_handler); "
    launcher += "runpy.run_module('sb3_pendulum', run_name='__main__')"
    process = subprocess.Popen([sys.executable, "-c", launcher, *command], stderr=subprocess.PIPE, text=True)
    while not (RUN_DIRECTORY / "checkpoint.zip").exists():
        assert process.poll() is None
        time.sleep(0.005)
    if interruption == "kill":
        process.kill()
    else:
        process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert read_result() is None
    assert_error_line(cli("evaluate", RUN_DIRECTORY), "has not finished")

    saved_model = SeparateClipPPO.load(RUN_DIRECTORY / "checkpoint.zip")
    rollout_starts = record_rollout_starts(monkeypatch)
    assert cli(*command)[0] == 0
    assert saved_model.num_timesteps > 0
    assert rollout_starts[0] == saved_model.num_timesteps
    assert not (RUN_DIRECTORY / "checkpoint.zip").exists()
    assert read_result()["steps"] >= 40960


def test_train_overwrite_keeps_old_policy_until_replacement_finishes(cli, short_video, monkeypatch, trained):
    shutil.copytree(trained, RUN_DIRECTORY)
    old_policy = (RUN_DIRECTORY / "policy.zip").read_bytes()
    command = ["train", "--links", 1, "--robust", "--overwrite"]
    for module, name in [(training_job, "evaluate_policy_on_task"), (shutil, "copyfile")]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, Mock(side_effect=KeyboardInterrupt))
            assert cli(*command)[0] == 130
        assert (RUN_DIRECTORY / "policy.zip").read_bytes() == old_policy
        assert read_result() == read_result(trained)
    assert cli(*command[:-1])[0] == 0
    assert (RUN_DIRECTORY / "policy.zip").read_bytes() != old_policy
    assert list_file_names(RUN_DIRECTORY) == list_file_names(trained)
    assert_error_line(cli("train", "--links", 1), "trained with --robust")


def test_train_names_option_that_differs_from_stored_run(cli, trained):
    outcome = cli("train", "--links", 1, "--seed", 100, "--robust", "--out", trained.parent.parent)
    assert_error_line(outcome, "without --robust")


def test_train_writes_fallback_table_if_progress_csv_is_locked(cli, short_video, monkeypatch):
    def replace_unless_locked(path, target):
        if target.name == "progress.csv":
            raise PermissionError(13, "in use by another process")
        return os.replace(path, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    assert cli("train", "--links", 1)[0] == 0
    assert (RUN_DIRECTORY / "progress.png").exists()
    assert (RUN_DIRECTORY / "progress.new.csv").read_text().splitlines()[-1].startswith(f"{read_result()['steps']},")


class CrashingJob(NamedTuple):
    """A job that exits its process for seed 1, and otherwise takes one second."""

    seed: int

    def run(self):
        if self.seed == 1:
            os._exit(1)
        time.sleep(1)
        return f"run {self.seed}"


@pytest.mark.parametrize("uses_dask", [False, True])
def test_run_seeds_isolates_crashing_job(uses_dask, monkeypatch):
    monkeypatch.setattr(parallel, "MAX_ATTEMPTS", 2)
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    jobs = [CrashingJob(seed) for seed in range(4)]
    with LocalCluster(**settings, scheduler_kwargs={"allowed_failures": 0}) if uses_dask else nullcontext() as cluster:
        results = sorted(parallel.run_seeds(jobs, 2, cluster.scheduler_address if uses_dask else None))
    assert [result.run for result in results] == ["run 0", None, "run 2", "run 3"]
    assert "seed=1 exited unexpectedly in all 2 attempts" in results[1].messages[0]


class BlockingJob(NamedTuple):
    """A job that writes `path` atomically. With seed 0 it returns once seed 1 is blocked in the middle of its write."""

    seed: int
    path: Path

    def run(self):
        while self.seed == 0 and not list(self.path.parent.iterdir()):
            time.sleep(0.05)
        if self.seed == 1:
            with write_atomically(self.path) as temporary_path:
                temporary_path.touch()
                time.sleep(600)


def test_run_seeds_interrupts_running_jobs_on_exit(tmp_path):
    results = parallel.run_seeds([BlockingJob(seed, tmp_path / "output.txt") for seed in range(2)], 2)
    assert next(results).seed == 0
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt)
    assert not list(tmp_path.iterdir())


def test_write_atomically_keeps_old_file_if_interrupted(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_train_saves_policy_if_video_fails(cli, short_video, monkeypatch):
    monkeypatch.setattr(media_artifacts, "simulate_video", Mock(side_effect=ZeroDivisionError))
    status, _, errors = cli(*SHORT_TRAINING)
    assert status == 0
    assert "video.mp4 could not be written" in errors
    assert (RUN_DIRECTORY / "policy.zip").exists()
    assert cli("evaluate", RUN_DIRECTORY)[0] == 1
    assert (RUN_DIRECTORY / "video.mp4").stat().st_size > 1000


@pytest.mark.usefixtures("skip_controller_trial")
def test_commands_fail_for_policy_that_exhausted_its_budget(cli, short_video):
    status, _, errors = cli("train", "--links", 3, "--steps", "10k")
    assert status == 1
    assert "not reliably solved. The best policy fails 64 of 64 episodes" in errors
    for command in ("evaluate", "export"):
        status, output, errors = cli(command, "runs/links_3/seed_0")
        assert status == 1
        assert "held 0 of 50" in output
        assert "does not solve its task" in errors


def test_train_finishes_other_seeds_if_one_fails(cli):
    RUN_DIRECTORY.parent.mkdir(parents=True)
    with FileLock(RUN_DIRECTORY.parent / ".seed_1.lock"):
        status, output, errors = cli("train", "--links", 1, "--seeds", "0-2", "--jobs", 2)
    assert status == 1
    assert "seed 1: another process is training" in errors
    assert "these seeds failed: 1\n" in errors
    assert "2 of 3 seeds solved it" in output
    assert read_result(RUN_DIRECTORY.parent / "seed_2")["solved"]
    assert (RUN_DIRECTORY.parent / "seeds.png").exists()


@pytest.mark.usefixtures("small_trial")
def test_evaluate_needs_no_rig_file(cli, short_video):
    Path("rig.toml").write_text("link_length = 0.15\nrail_length = 0.8\nmotor_force = 6")
    assert cli("train", "--rig", "rig.toml", "--seed", 0)[0] == 0
    Path("rig.toml").unlink()
    summary = read_result()["summary"]
    assert "swung up 5 of 5, recovered 10 of 10" in summary
    assert summary in cli("evaluate", RUN_DIRECTORY)[1]


def test_evaluate_robustness_writes_table_and_plot(cli, short_video, monkeypatch):
    levels = robustness.list_levels(Rig(3))
    largest_levels = dict(levels).items()
    levels = [level for level in levels if level in {*largest_levels, ("cart_mass", 0), ("action_delay", 10)}]
    monkeypatch.setattr(robustness, "list_levels", lambda _: levels)
    monkeypatch.setattr(robustness, "score_disturbance", partial(robustness.score_disturbance, episode_count=5))
    status, output, _ = cli("evaluate", "--pretrained", "--links", 3, "--robustness")
    with Path("pretrained_links_3_robustness.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert status == 0
    assert "angle_noise" in output
    assert len({row["disturbance"] for row in rows}) == 7
    success_counts = {(row["disturbance"], float(row["amount"])): int(row["held of 50"]) for row in rows}
    assert success_counts["cart_mass", 0] == success_counts["action_delay", 10] == 5
    assert success_counts["action_delay", 40] == success_counts["push", 1] == 0
    assert Path("pretrained_links_3_robustness.png").exists()
    assert Path("pretrained_links_3_video.mp4").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        *((["train", "--links", links], "from 1 to 10") for links in ("0", "2.5", "1000", "nan", "three")),
        (["train", "--seeds", "7-0"], "such as 0-7"),
        (["train", "--seeds", "0-4000000000"], "at most 1024"),
        (["train", "--seed", "0", "--seeds", "1-2"], "not allowed"),
        (["train", "--recipe", "slow"], "reference"),
        (["train", "--recipe", "reference", "--robust"], "fast only"),
        (["train", "--rig", "absent.toml"], "absent.toml"),
        (["evaluate"], "--pretrained"),
        (["evaluate", "absent"], "absent does not exist"),
        (["evaluate", "--pretrained", "--links", "10", "--task", "equilibria"], "choose from"),
        (["export", "--pretrained", "--out", "policy.zip"], ".onnx"),
    ],
)
def test_cli_rejects_invalid_arguments(cli, arguments, expected_text):
    assert_error_line(cli(*arguments), expected_text)


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_text"),
    [
        ("run.json", lambda data: data[:50], "run.json is damaged"),
        ("run.json", lambda data: b"[]", "run.json is damaged"),
        ("run.json", lambda data: json.dumps({**json.loads(data), "format_version": 99}).encode(), "upgrade"),
        ("run.json", lambda data: data.replace(b"      32,", b"      16,"), "run.json describes"),
        ("policy.zip", lambda data: data[:5000], "policy.zip is damaged"),
        ("policy.zip", None, "policy.zip is missing"),
    ],
)
def test_evaluate_rejects_damaged_run_directory(trained, cli, name, corrupt, expected_text):
    path = shutil.copytree(trained, Path("run")) / name
    if corrupt is None:
        path.unlink()
    else:
        path.write_bytes(corrupt(path.read_bytes()))
    assert_error_line(cli("evaluate", "run"), expected_text)


def test_evaluate_rejects_other_link_count(trained, cli):
    assert_error_line(cli("evaluate", trained, "--links", 3), "not 3")


def test_write_video_encodes_side_view_frames(tmp_path):
    scenes = [(np.array([x, 1, 2, 3, 0, 0, 0, 0]), np.array([1, -1, 1])) for x in (-2.39, 0.31, 0.31, 1.0, 9.0)]
    _, frames = read_video(write_video(VideoSequence(Rig(3), scenes, 10), tmp_path / "video.mp4"))
    for frame, scene in zip(frames, scenes, strict=True):
        errors = np.abs(frame.astype(int) - SideView(Rig(3)).draw_frame(*scene))
        assert errors.mean() < 2
        # Chroma subsampling blurs the colours at edges.
        assert (errors > 60).sum() < 300


def test_record_video_accepts_any_mp4_path(tmp_path):
    path = record_video(load_pretrained(1), tmp_path / "new directory" / "-é 100%.mp4", seconds=0.2)
    assert path.stat().st_size > 1000
    with pytest.raises(ValueError, match="mp4"):
        record_video(load_pretrained(1), tmp_path / "video.txt")
