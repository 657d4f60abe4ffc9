import os

# Tests run in parallel, so each test and each of its subprocesses is limited to one thread.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from compiled_chain import patch_chain

from sb3_pendulum.cli import main
from sb3_pendulum.evaluation.trial import TrialConfig


@pytest.fixture(scope="session", autouse=True)
def compile_chains():
    """Where gcc is installed, the independent derivation integrates in C."""
    with patch_chain() if shutil.which("gcc") else nullcontext():
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command line in `tmp_path`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def skip_controller_trial(monkeypatch):
    """Skip the slow trial in `export`, for tests that check the written files in another way."""
    monkeypatch.setattr("sb3_pendulum.evaluation.exported.score_controller_file", Mock(return_value=Mock(solved=True)))


@pytest.fixture
def small_trial(monkeypatch):
    """The trial has 5 swing-ups of 15 s and 10 recoveries of 20 s."""
    monkeypatch.setattr(TrialConfig.__new__, "__defaults__", (5, 10))
    monkeypatch.setattr("sb3_pendulum.evaluation.trial.SWINGUP_SECONDS", 15)
    monkeypatch.setattr("sb3_pendulum.evaluation.trial.RECOVERY_SECONDS", 20)


@pytest.fixture
def skip_media(monkeypatch):
    """`train` writes no plot and no video, and starts no process for them."""
    monkeypatch.setattr("sb3_pendulum.runs.workers.start_render_worker", ThreadPoolExecutor)
    monkeypatch.setattr("sb3_pendulum.runs.media_artifacts.MEDIA_NAMES", ())


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Return the run directory of a finished one-link run. Copy it before changing it."""
    output_directory = tmp_path_factory.mktemp("trained")
    assert main(["train", "--links", "1", "--seed", "100", "--out", str(output_directory)]) == 0
    return output_directory / "links_1" / "seed_100"
