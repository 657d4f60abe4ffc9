"""An SB3 callback that writes a run directory for `compare_runs`."""

import time
import warnings
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

from sb3_pendulum.atomic_io import Outputs
from sb3_pendulum.evaluation.model_inspection import require_policy_spec
from sb3_pendulum.migrations import FORMAT_VERSION, Json
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.training_metrics import read_training_metrics
from sb3_pendulum.runs.checkpoints import CHECKPOINT_INTERVAL_SECONDS
from sb3_pendulum.runs.progress_table import RUN_COMMAND, TABLE_NAMES, write_rows
from sb3_pendulum.runs.run_record import RECORD_NAME, get_package_versions, read_record, write_record
from sb3_pendulum.runs.scorers import TaskScorer, create_scorer
from sb3_pendulum.validation import validate_integer

#: Evaluations during training take at most this fraction of its time.
_EVALUATION_TIME_FRACTION = 0.04
#: The assumed duration of the first evaluation.
_INITIAL_EVALUATION_SECONDS = 0.1
#: Until the first episode has ended, there is nothing to log, and this is checked again after this many calls.
_RETRY_CALL_COUNT = 16


class RunCallback(BaseCallback):
    """Writes a training of any SB3 algorithm as a run that `compare_runs` reads. It does not change what is learned.

    It logs the statistics of training episodes, and scores the policy at the end of each `learn`. To learn in chunks,
    pass the same callback to each call. It does not save the model.

    Args:
        directory: The run directory, such as `runs/sac/seed_0`.
        eval_env: The env for the score. By default, this package's envs get their task's score, and any other env
            is copied from its spec. An env with wrappers other than `Monitor` and `VecNormalize` needs `eval_env`.
        n_eval_episodes: The number of episodes of `eval_env`, or of that copy.
        name: The name of the method. The default is that of the model's class.
        overwrite: Replace a run that a `RunCallback` wrote. Without it, any existing run is an error.
    """

    #: This keeps the automatic vectorization of `SeparateClipPPO`.
    reads_steps = False

    def __init__(
        self,
        directory: str | Path,
        eval_env: GymEnv | None = None,
        *,
        n_eval_episodes: int = 20,
        name: str | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__()
        self.directory = Path(directory).absolute()
        self._eval_env = eval_env
        self._episode_count = validate_integer("n_eval_episodes", n_eval_episodes, 1)
        self._name = name
        self._overwrite = overwrite
        self._progress = Progress()
        self._record: Json = {}
        self._previous_model: BaseAlgorithm | None = None
        self._evaluation_seconds = _INITIAL_EVALUATION_SECONDS
        self._evaluation_time = 0.0
        self._check_directory()

    def _check_directory(self) -> None:
        paths = [self.directory / name for name in (RECORD_NAME, *TABLE_NAMES)]
        Outputs(RUN_COMMAND, paths, overwrite=True).check()
        if not self._overwrite and (path := next((path for path in paths if path.exists()), None)):
            raise FileExistsError(
                f"{path} exists: choose another directory, or pass overwrite=True. "
                "To learn in chunks, pass the same RunCallback to each learn"
            )
        if paths[0].exists() and "algorithm" not in read_record(self.directory):
            raise FileExistsError(f"{self.directory} contains a run of sb3-pendulum train: choose another directory")

    def _on_training_start(self) -> None:
        model, previous_model, progress = self.model, self._previous_model, self._progress
        # A model that was saved and loaded, or that the fast recipe has restarted, keeps its step count.
        if previous_model is not None and model.num_timesteps < previous_model.num_timesteps:
            raise ValueError(f"this RunCallback logs another model to {self.directory}: create one for each run")
        self._inspect_env()
        if previous_model is None:
            self._check_directory()
            write_rows(self.directory, [], self._overwrite)
            self._record = {
                "format_version": FORMAT_VERSION,
                "algorithm": self._name or type(model).__name__,
                "seed": None if model.seed is None else int(model.seed),
                "versions": get_package_versions(),
            }
        self._previous_model = model
        self._write_record(None)
        # `learn` resets `num_timesteps` by default, but the steps of a run continue.
        self._step_offset = max(progress.steps - round(model.num_timesteps * self._step_ratio), 0)
        self._retry_call = 0
        self._write_time = time.perf_counter()
        self._start_time = self._write_time - self.locals.get("planning_seconds", progress.seconds)

    def _inspect_env(self) -> None:
        env = self.training_env
        self._scorer = create_scorer(self.model, self._eval_env, self._episode_count)
        if not is_vecenv_wrapped(env, VecMonitor) and not env.env_is_wrapped(Monitor)[0]:
            warnings.warn("the env has no Monitor or VecMonitor, so training returns are not logged", stacklevel=1)
        # A recipe converts its own steps and returns to the task's, and its env reports a success rate.
        self._needs_evaluations = isinstance(self._scorer, TaskScorer) and not env.has_attr("swing_returns")
        self._step_ratio = 1.0
        if self._needs_evaluations:
            self._step_ratio = env.get_attr("period", 0)[0] / require_policy_spec(self.model).require_rig().period

    def _write_record(self, result: Json | None) -> None:
        write_record(self.directory, {**self._record, **self._scorer.describe_task(self.model), "result": result})

    def _on_step(self) -> bool:
        progress = self._progress
        progress.steps = self._step_offset + round(self.num_timesteps * self._step_ratio)
        if self.n_calls >= self._retry_call and progress.is_row_due:
            progress.seconds = time.perf_counter() - self._start_time
            evaluation_budget = _EVALUATION_TIME_FRACTION * (progress.seconds - self._evaluation_time)
            is_evaluation_due = self._needs_evaluations and evaluation_budget >= self._evaluation_seconds
            self._append_row(self._score_model() if is_evaluation_due else {})
            if time.perf_counter() - self._write_time >= CHECKPOINT_INTERVAL_SECONDS:
                with suppress(PermissionError, FileExistsError):
                    write_rows(self.directory, progress.rows)
                self._write_time = time.perf_counter()
        return True

    def _on_training_end(self) -> None:
        progress = self._progress
        progress.steps = self._step_offset + round(self.model.num_timesteps * self._step_ratio)
        progress.seconds = time.perf_counter() - self._start_time
        score = self._score_model()
        self._append_row(score)
        write_rows(self.directory, progress.rows)
        self._write_record({**score, "steps": progress.steps, "seconds": round(progress.seconds, 3)})

    def _score_model(self) -> Json:
        """Return the model's score. Its duration does not count as training time."""
        start_time = time.perf_counter()
        score = self._scorer.score_model(self.model)
        self._evaluation_seconds = time.perf_counter() - start_time
        self._evaluation_time = self._progress.seconds
        self._start_time += self._evaluation_seconds
        return score

    def _append_row(self, score: Json) -> None:
        columns = read_training_metrics(self.model)
        threshold = getattr(self._scorer, "reward_threshold", None)
        if threshold is not None and self.model.ep_info_buffer and "success_rate" not in columns:
            columns["success_rate"] = round(fmean(each["r"] >= threshold for each in self.model.ep_info_buffer), 4)
        if self._needs_evaluations and "training_return" in columns:
            # This is not comparable with a recipe's: it includes upright starts, and may have another period or limit.
            columns["episode_return"] = columns.pop("training_return")
        columns.update({name: score[name] for name in ("held", "starts", "mean_return") if score.get(name) is not None})
        if columns:
            self._progress.append_row(None, **columns)
        else:
            self._retry_call = self.n_calls + _RETRY_CALL_COUNT
