"""Training one seed into its run directory: starting, resuming and replacing a run."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from sb3_pendulum.atomic_io import (
    MANIFEST_NAME,
    Outputs,
    is_unedited,
    list_staging_directories,
    write_bytes,
)
from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task, serialize_result
from sb3_pendulum.evaluation.model_inspection import require_policy_spec
from sb3_pendulum.evaluation.tolerance import diagnose_result
from sb3_pendulum.export.c_source import is_generated_c
from sb3_pendulum.migrations import FORMAT_VERSION, Json
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.policy_config import get_policy_config
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.training import RECIPES
from sb3_pendulum.runs.checkpoints import Checkpoints, serialize_model
from sb3_pendulum.runs.media_artifacts import MEDIA_NAMES, start_rendering, wait_for_rendering
from sb3_pendulum.runs.progress_table import TABLE_NAMES, write_rows
from sb3_pendulum.runs.run_directory import StoredRun, get_run_directory
from sb3_pendulum.runs.run_record import CHECKPOINT_NAME, get_package_versions, write_record

_FINISHED_RUN_FILES = ("policy.zip", "run.json", *MEDIA_NAMES, *TABLE_NAMES)
_TRAIN_FILES = (*_FINISHED_RUN_FILES, CHECKPOINT_NAME)
#: The default names of the files that `evaluate` and `export` derive from a policy.
_EVALUATE_FILES = ("tour.mp4", "moves.csv", "moves.png", "robustness.csv", "robustness.png")
_EXPORT_FILES = ("policy.onnx", "policy.c", "controller.onnx", "controller.c", "controller.h")
#: This file is in the replacement directory while its finished run is being moved into the run directory.
_MOVE_MARKER_NAME = "moving"
_LOCK_TIMEOUT_SECONDS = 2
#: How messages name the boolean options that are not a flag of the same name.
_OPTION_DESCRIPTIONS = {"reference": "--recipe reference", "trial": "the trial of a real rig"}

type ProgressCallback = Callable[[Progress], None]


@dataclass(frozen=True)
class Job:
    """The training of one seed.

    Attributes:
        recipe: The settings of a new run. A resumed run keeps those in its `run.json`.
        seed: The training seed.
        output_directory: The root of all run directories.
        overwrite: Replace a finished run, or one that does not match. It is kept until the new run has finished.
        requested_options: The options as the user gave them. A stored run *matches* this job if these options, the
            task, the rig and the seed are equal.
    """

    recipe: Recipe
    seed: int
    output_directory: Path
    overwrite: bool = False
    requested_options: dict[str, bool | int | None] = field(default_factory=dict)

    @property
    def run_directory(self) -> Path:
        return get_run_directory(self.output_directory, self.recipe.task, self.recipe.rig.links) / f"seed_{self.seed}"

    @property
    def _replacement_directory(self) -> Path:
        return self.run_directory / "replacement"

    @property
    def _is_move_incomplete(self) -> bool:
        return (self._replacement_directory / _MOVE_MARKER_NAME).exists()

    def find_existing_run(self) -> StoredRun | None:
        """Return the run to keep or resume, if any. Raise `FileExistsError` if other files are in conflict."""
        directory = self._replacement_directory if self._is_move_incomplete else self.run_directory
        run, conflict = self._inspect_directory(directory)
        is_resumable = run is not None and not run.is_finished
        if self.overwrite:
            return run if is_resumable else self._inspect_directory(self._replacement_directory)[0]
        if is_resumable:
            self._get_final_outputs(directory).check()
        if conflict is not None:
            raise FileExistsError(
                f"{self.run_directory} contains {conflict}: choose another --out, or replace it with --overwrite"
            )
        return run

    def run(self, on_progress: ProgressCallback | None = None, render_executor: Executor | None = None) -> StoredRun:
        """Start or resume the training. For a finished run, only render its missing media files."""
        with self._lock_directory():
            run = self.find_existing_run() or self._create_run()
            if run.is_finished:
                wait_for_rendering(start_rendering(run, run.load_policy(), render_executor))
            else:
                run = self._train_run(run, on_progress, render_executor)
                (run.path / CHECKPOINT_NAME).unlink(missing_ok=True)
            return self._move_replacement() if run.path == self._replacement_directory else run

    def _get_final_outputs(self, directory: Path) -> Outputs:
        """Return the files that training writes at its end. `run.json` and the checkpoint are state, not outputs."""
        return Outputs("train", [directory / name for name in ("policy.zip", *MEDIA_NAMES)], self.overwrite)

    def _inspect_directory(self, directory: Path) -> tuple[StoredRun | None, str | None]:
        """Return the matching run in `directory` and None, or None and a description of any conflicting files."""
        if not _contains_run_files(directory):
            return None, None
        try:
            run = StoredRun.open(directory)
        except ValueError, FileNotFoundError:
            return None, "files of a run whose run.json is missing, damaged or from a later release"
        requested = {**self.requested_options, **vars(self.recipe.rig), "task": self.recipe.task, "seed": self.seed}
        stored = {**run.record["asked"], **vars(run.rig), "task": run.record["task"], "seed": run.record["seed"]}
        name = next((name for name in requested if name in stored and stored[name] != requested[name]), None)
        if name is None:
            return run, None
        if isinstance(requested[name], bool):
            option = _OPTION_DESCRIPTIONS.get(name, f"--{name}")
            return None, f"a run that was trained {'with' if stored[name] else 'without'} {option}"
        values = ["the default" if value is None else value for value in (stored[name], requested[name])]
        return None, f"a run with other settings ({name} {values[0]}, not {values[1]})"

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """Lock the run directory against other processes, and clean up after a process that was killed in it."""
        directory = self.run_directory
        directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(directory.with_name(f".{directory.name}.lock"), timeout=_LOCK_TIMEOUT_SECONDS):
                for parent in (directory, self._replacement_directory):
                    for staging_directory in list_staging_directories(parent, "train"):
                        shutil.rmtree(staging_directory)
                if self._is_move_incomplete:
                    self._move_replacement()
                yield
        except Timeout:
            raise FileExistsError(f"another process is training in {directory}: wait for it, or stop it") from None

    def _create_run(self) -> StoredRun:
        """Write the `run.json` of a new run: in the replacement directory if the run directory is occupied."""
        is_occupied = _contains_run_files(self.run_directory)
        directory = self._replacement_directory if is_occupied else self.run_directory
        outputs = self._get_replaced_outputs() if is_occupied else self._get_final_outputs(directory)
        outputs.check()
        for name in _TRAIN_FILES:
            (directory / name).unlink(missing_ok=True)
        return _write_record(
            directory,
            {
                "format_version": FORMAT_VERSION,
                "task": self.recipe.task,
                "rig": asdict(self.recipe.rig),
                "asked": self.requested_options,
                "recipe": self.recipe.to_json(),
                "seed": self.seed,
                "versions": get_package_versions(),
                "policy": None,
                "covers_imperfections": None,
                "result": None,
            },
        )

    def _train_run(
        self, run: StoredRun, on_progress: ProgressCallback | None, render_executor: Executor | None
    ) -> StoredRun:
        recipe = RECIPES[run.record["recipe"]["name"]].from_json(run.rig, run.record["recipe"])
        checkpoints = Checkpoints(run.path)
        model, progress = checkpoints.load(run.rig.links)

        def report_progress(model: SeparateClipPPO | None, progress: Progress) -> None:
            checkpoints.save_if_due(model, progress)
            if on_progress is not None:
                on_progress(progress)

        model = recipe.train(self.seed, progress, model, Hooks(report_progress))
        # This also removes the media files of a process that was interrupted during the evaluation.
        with self._get_final_outputs(run.path).stage() as staged_paths:
            write_bytes(staged_paths[run.path / "policy.zip"], serialize_model(model).getvalue())
        write_rows(run.path, progress.rows, self.overwrite)
        render_futures = start_rendering(run, model, render_executor)
        evaluation = evaluate_policy_on_task(model)
        result = {**serialize_result(evaluation), "diagnosis": diagnose_result(model, evaluation)}
        wait_for_rendering(render_futures)
        spec = require_policy_spec(model)
        result.update(
            steps=progress.steps,
            seconds=round(progress.seconds, 2),
            restarts=progress.state.restart_count,
            # The reference recipe trains for a fixed number of steps, and has no required score.
            failed=recipe.name != "reference" and not (progress.passed and result["solved"]),
            missing="" if progress.failure is None else progress.failure.message,
            method=spec.method.value,
        )
        return _write_record(
            run.path,
            {
                **run.record,
                "policy": get_policy_config(model.policy_kwargs),
                "covers_imperfections": spec.covers_imperfections,
                "result": result,
            },
        )

    def _move_replacement(self) -> StoredRun:
        """Move the finished replacement into the run directory. It is safe to repeat after an interruption."""
        source = self._replacement_directory
        (source / _MOVE_MARKER_NAME).touch()
        with self._get_replaced_outputs().stage() as staged_paths:
            for name in _FINISHED_RUN_FILES:
                if (source / name).exists():
                    shutil.copyfile(source / name, staged_paths[self.run_directory / name])
        self._archive_derived_files()
        for name in (_MOVE_MARKER_NAME, "run.json", *_TRAIN_FILES, MANIFEST_NAME):
            (source / name).unlink(missing_ok=True)
        with suppress(OSError):
            source.rmdir()
        return StoredRun.open(self.run_directory)

    def _get_replaced_outputs(self) -> Outputs:
        """Return the files of the old run that its replacement overwrites or removes."""
        paths = [self.run_directory / name for name in _TRAIN_FILES]
        return Outputs("train", [*paths, *self._list_derived_files()], overwrite=True)

    def _archive_derived_files(self) -> None:
        """Move the old policy's remaining files to a new subdirectory. They are stale, but may contain edits."""
        paths = [self.run_directory / name for name in (*_EVALUATE_FILES, *_EXPORT_FILES)]
        paths = [path for path in paths if path.is_file() and (path.suffix not in (".c", ".h") or is_generated_c(path))]
        if paths:
            archive = next(path for i in count(1) if not (path := self.run_directory / f"previous_{i}").exists())
            archive.mkdir()
            for path in paths:
                path.move_into(archive)
            warnings.warn(f"the old policy's {', '.join(path.name for path in paths)} moved to {archive}", stacklevel=1)

    def _list_derived_files(self) -> list[Path]:
        """Return the unedited files that `evaluate` and `export` derived from the policy in the run directory."""
        reports = [path for name in _EVALUATE_FILES if is_unedited(path := self.run_directory / name, "evaluate")]
        return reports + [path for path in self.run_directory.iterdir() if is_unedited(path, "export")]


def _contains_run_files(directory: Path) -> bool:
    return any((directory / name).exists() for name in (*_TRAIN_FILES, *_EVALUATE_FILES, *_EXPORT_FILES))


def _write_record(directory: Path, record: Json) -> StoredRun:
    write_record(directory, record)
    return StoredRun.open(directory)
