"""No command replaces a user's file, or leaves an inconsistent set of its own."""

import csv
import errno
import os
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import assert_error_line

from sb3_pendulum import Rig
from sb3_pendulum.atomic_io import MANIFEST_NAME, Outputs, format_csv
from sb3_pendulum.evaluation import dispatch, exported
from sb3_pendulum.evaluation.score import Score
from sb3_pendulum.evaluation.video_recording import simulate_video
from sb3_pendulum.render import video
from sb3_pendulum.runs import media_artifacts, training_job, workers
from sb3_pendulum.runs.checkpoints import Checkpoints
from sb3_pendulum.runs.progress_table import read_rows, write_rows
from sb3_pendulum.sysid.result import Identification

STORED = Path(__file__).parent / "stored"
RUN_DIRECTORY = Path("runs/links_1/seed_0")
EXPORT = ["export", "--pretrained", "--links", 1, "--out", "board/policy.onnx"]
TRAIN = ["train", "--links", 1, "--recipe", "reference", "--steps", 8192]
IDENTIFY = ["identify", "log.csv", "--rig", "rig.toml"]


def create_identification(notes=()):
    validation = SimpleNamespace(stretches=[], seconds=1, angle_error=0.01, x_error=0)
    return Identification(Rig(), Rig(cart_mass=2), validation, [], np.zeros(1), list(notes))


@pytest.fixture
def mocked_computations(cli, monkeypatch):
    """Replace the long computations with mocks, and return those that must not run before the outputs are checked."""
    mocks = SimpleNamespace(score=Mock(return_value=Score(50, 50, 0)), fit=Mock(return_value=create_identification()))
    for module, name in [
        (exported, "score_policy_file"),
        (exported, "score_controller_file"),
        (dispatch, "evaluate_policy_on_task"),
        (training_job, "evaluate_policy_on_task"),
    ]:
        monkeypatch.setattr(module, name, mocks.score)
    monkeypatch.setattr(import_module("sb3_pendulum.sysid.identify"), "identify", mocks.fit)
    monkeypatch.setattr(Identification, "plot", lambda _, path: path.write_text("plot"))
    monkeypatch.setattr(media_artifacts, "simulate_video", lambda policy, **_: simulate_video(policy, seconds=0.1))
    monkeypatch.setattr(media_artifacts, "plot_progress", lambda *arguments: arguments[-1].write_text("plot"))
    monkeypatch.setattr(workers, "start_render_worker", ThreadPoolExecutor)
    Path("rig.toml").write_text("links = 1")
    Path("log.csv").write_text("time,angle1\n")
    return mocks


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_outputs(paths, text, **options):
    with Outputs("export", paths, **options).stage() as staged_paths:
        for path in paths:
            staged_paths[path].write_text(text)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(([*EXPORT, "--c"], f"board/{name}") for name in ("controller.c", "controller.h", "policy.c", "policy.onnx")),
        *((IDENTIFY, f"fitted.{suffix}") for suffix in ("toml", "png", "rejected.png")),
        (["excite", "--rig", "rig.toml"], "excitation.csv"),
        (["classics"], "runs/classics.png"),
        (["evaluate", "--pretrained", "--links", 1, "--video", "holiday.mp4"], "holiday.mp4"),
        (["evaluate", "--pretrained", "--links", 1, "--robustness"], "pretrained_links_1_robustness.png"),
        (["evaluate", "--pretrained", "--links", 1, "--task", "equilibria"], "pretrained_equilibria_links_1_moves.csv"),
    ],
)
def test_command_rejects_user_file_before_computing(cli, mocked_computations, command, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("user data")
    expected = read_files()
    outcome = cli(*command)
    assert outcome[0] == 1
    assert_error_line(outcome, str(Path(name)))
    assert_error_line(outcome, "--overwrite")
    assert read_files() == expected
    assert not mocked_computations.score.called
    assert not mocked_computations.fit.called


@pytest.mark.parametrize(("command", "name"), [([*EXPORT, "--c"], "board/controller.c"), (IDENTIFY, "fitted.toml")])
def test_command_replaces_edited_output_only_with_overwrite(cli, mocked_computations, command, name):
    assert cli(*command)[0] == cli(*command)[0] == 0
    original = Path(name).read_bytes()
    Path(name).write_bytes(original + b"\n")
    assert cli(*command)[0] == 1
    assert Path(name).read_bytes() == original + b"\n"
    assert cli(*command, "--overwrite")[0] == 0
    assert Path(name).read_bytes() == original


def test_export_without_c_removes_only_unedited_generated_c(cli, mocked_computations):
    assert cli(*EXPORT, "--c")[0] == 0
    Path("board/policy.c").write_text("int policy;")
    header = Path("board/controller.h").read_bytes()
    Path("board/controller.h").write_bytes(header + b"\n")
    expected = read_files()
    assert cli(*EXPORT, "--links", 2)[0] == 1
    assert read_files() == expected
    Path("board/controller.h").write_bytes(header)
    assert cli(*EXPORT, "--links", 2)[0] == 0
    assert set(os.listdir("board")) == {MANIFEST_NAME, "policy.onnx", "controller.onnx", "policy.c"}  # noqa: PTH208


def test_export_overwrite_removes_stale_c_without_manifest(cli, mocked_computations):
    cli(*EXPORT, "--c")
    Path("board", MANIFEST_NAME).unlink()
    assert cli(*EXPORT)[0] == 1
    assert cli(*EXPORT, "--overwrite")[0] == 0
    assert not list(Path("board").glob("*.[ch]"))


def test_manifest_applies_to_copied_directory(tmp_path):
    write_outputs([tmp_path / "first" / "a.c"], "old")
    path = shutil.copytree(tmp_path / "first", tmp_path / "second") / "a.c"
    write_outputs([path], "new")
    assert path.read_text() == "new"
    with pytest.raises(FileExistsError):
        Outputs("identify", [path]).check()


def test_outputs_never_write_symlink_target(tmp_path):
    link = tmp_path / "a.c"
    write_outputs([link], "old")
    target = link.rename(tmp_path / "target.c")
    link.symlink_to(target)
    with pytest.raises(FileExistsError):
        write_outputs([link], "new")
    write_outputs([link], "new", overwrite=True)
    assert (link.read_text(), target.read_text()) == ("new", "old")


def test_identify_rejects_output_that_is_also_input(cli, mocked_computations):
    cli(*IDENTIFY)
    assert "also an input" in cli("identify", "log.csv", "--rig", Path("fitted.toml").absolute())[2]


def test_outputs_keep_file_created_during_staging(tmp_path):
    path = tmp_path / "a.c"
    with pytest.raises(FileExistsError), Outputs("export", [path]).stage() as staged_paths:
        staged_paths[path].write_text("generated")
        path.write_text("user data")
    assert read_files(tmp_path) == {path: b"user data"}


def test_export_keeps_previous_files_if_disk_is_full(cli, mocked_computations, monkeypatch):
    cli(*EXPORT, "--c")
    expected = read_files("board")
    del expected[Path("board", MANIFEST_NAME)]
    for call_count in range(100):
        failure = OSError(errno.ENOSPC, "No space left on device")
        monkeypatch.setattr(os, "fsync", Mock(side_effect=[*[None] * call_count, failure]))
        status, _, errors = cli(*EXPORT, "--links", 2)
        if status == 0:
            break
        assert errors.count("\n") == 1
        assert "policy.onnx" in errors
        assert "No space" in errors
        assert "partial" not in errors
        assert {path: path.read_bytes() for path in Path("board").iterdir() if path.name != MANIFEST_NAME} == expected
    assert status == 0
    assert call_count >= 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_write_video_reports_full_disk_once(tmp_path, capfd):
    (tmp_path / ".video.partial.mp4").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"cannot write .*video.mp4: No space left"):
        video.write_video(video.VideoSequence(Rig(), [(np.zeros(4), None)] * 5, 50), tmp_path / "video.mp4")
    assert not capfd.readouterr().err
    assert not list(tmp_path.iterdir())


def test_train_overwrite_removes_only_unedited_derived_files(cli, mocked_computations):
    cli(*TRAIN)
    cli("export", RUN_DIRECTORY, "--c", "--name", "left")
    (RUN_DIRECTORY / "replacement").mkdir()
    user_paths = [RUN_DIRECTORY / name for name in ("controller.c", "moves.csv", "left.h", "replacement/notes.txt")]
    for path in user_paths:
        path.write_text("user data")
    assert cli(*TRAIN, "--overwrite")[0] == 0
    assert not user_paths[1].exists()
    user_paths[1] = RUN_DIRECTORY / "previous_1" / "moves.csv"
    assert [path.read_text() for path in user_paths] == ["user data"] * 4
    assert not any((RUN_DIRECTORY / name).exists() for name in ("left.c", "left.onnx", "policy.c", "policy.onnx"))
    (RUN_DIRECTORY / "checkpoint.zip").write_text("user data")
    assert cli(*TRAIN)[0] == 0
    assert (RUN_DIRECTORY / "checkpoint.zip").exists()


@pytest.mark.parametrize("is_edited", [False, True])
def test_write_rows_keeps_edited_table_without_manifest(tmp_path, is_edited):
    directory = shutil.copytree(STORED / "format_2_unfinished", tmp_path / "run")
    write_rows(directory, Checkpoints(directory).load(link_count=1)[1].rows)
    (directory / MANIFEST_NAME).unlink()
    table = directory / "progress.csv"
    if is_edited:
        table.write_text("user data")
    progress = Checkpoints(directory).load(link_count=1)[1]
    progress.rows.append({"steps": 123})
    write_rows(directory, progress.rows)
    assert read_rows(directory)[-1] == {"steps": 123}
    assert (table.read_text() == "user data") == is_edited
    assert (directory / "progress.new.csv").exists() == is_edited


def test_format_csv_escapes_spreadsheet_formulas():
    row = ["=1+1", "@SUM(A1)", "-2+3", "\t+cmd", 'a,"b"\nc', "-0.5", "-1e-05", -3]
    expected = ["'=1+1", "'@SUM(A1)", "'-2+3", "'\t+cmd", 'a,"b"\nc', "-0.5", "-1e-05", "-3"]
    assert list(csv.reader(format_csv([row]).splitlines(keepends=True))) == [expected]


def test_identification_save_keeps_notes_inside_toml_comments(tmp_path):
    create_identification(["log\x1b\x7f\udcff\ngravity = 1\n.csv"]).save(tmp_path / "fitted.toml")
    keys = tomllib.loads((tmp_path / "fitted.toml").read_text(encoding="utf-8"))
    assert keys["cart_mass"] == 2
    assert "gravity" not in keys


def test_train_writes_fallback_plot_if_seeds_png_is_user_file(cli, trained):
    plot_path = shutil.copytree(trained, Path("runs/links_1/seed_100")).with_name("seeds.png")
    plot_path.write_text("user data")
    assert cli("train", "--links", 1, "--seeds", 100, "--jobs", 1)[0] == 0
    assert plot_path.read_text() == "user data"
    assert plot_path.with_name("seeds.new.png").read_bytes().startswith(b"\x89PNG")
