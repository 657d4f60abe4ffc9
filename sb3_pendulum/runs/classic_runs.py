"""Training a classic method on a Gymnasium env into a run directory."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_pendulum.atomic_io import Outputs
from sb3_pendulum.classics import HillClimbing, MonteCarlo, QLearning, RandomSearch, Sarsa
from sb3_pendulum.classics.base import Classic
from sb3_pendulum.classics.tabular import Tabular
from sb3_pendulum.runs.classic_picture import plot_learned_policy
from sb3_pendulum.runs.classic_video import record_episode
from sb3_pendulum.runs.progress_table import TABLE_NAMES
from sb3_pendulum.runs.run_callback import RunCallback
from sb3_pendulum.runs.run_record import RECORD_NAME, read_record

CLASSICS: tuple[type[Classic], ...] = (RandomSearch, HillClimbing, QLearning, Sarsa, MonteCarlo)
#: An env counts as solved when the mean return of this many consecutive episodes reaches its `reward_threshold`.
WINDOW_EPISODE_COUNT = 100
MODEL_NAME = "model.zip"
PICTURE_NAME = "learned.png"
VIDEO_NAME = "video.mp4"
#: The episode limit of an env that has none. A greedy policy may never reach a terminal state.
_DEFAULT_STEP_LIMIT = 200
#: By default, a bounded observation gets as many equal bins per dimension as these two limits allow.
_MAX_BIN_COUNT = 20
_MAX_STATE_COUNT = 4096


class ClassicResult(NamedTuple):
    #: The number of training episodes until the env first counted as solved, or None.
    episodes_to_solve: int | None
    #: The final policy's mean return over new episodes: 100, or the score's on this package's envs.
    final_mean_return: float
    #: The wall time of training.
    seconds: float


def make_classic_env(env_id: str, **kwargs: Any) -> Monitor:
    """Return the env with an episode limit. Raise `ValueError` if it is not registered, or lacks a dependency."""
    try:
        # Gymnasium warns that CartPole-v0 is out of date, but it is the standard benchmark for these methods.
        with warnings.catch_warnings(action="ignore"):
            env = gym.make(env_id, **kwargs)
    except (gym.error.Error, TypeError) as error:
        raise ValueError(f"cannot make the env {env_id!r}: {error}") from None
    has_limit = env.spec is not None and env.spec.max_episode_steps is not None
    return Monitor(env if has_limit else gym.wrappers.TimeLimit(env, _DEFAULT_STEP_LIMIT))


@dataclass(frozen=True)
class ClassicJob:
    """The training of one method with one seed.

    Attributes:
        algorithm: One of `CLASSICS`.
        env_id: A Gymnasium id.
        seed: The training seed.
        steps: The length of the training.
        output_directory: The root of all run directories.
        is_plain: The algorithm's `plain`.
        bin_count: For a table, the number of equal bins in each dimension of a bounded Box observation.
        media_names: Which of `PICTURE_NAME` and `VIDEO_NAME` to write.
        overwrite: Also replace files that were edited.
    """

    algorithm: type[Classic]
    env_id: str
    seed: int
    steps: int
    output_directory: Path
    is_plain: bool = False
    bin_count: int | None = None
    media_names: tuple[str, ...] = ()
    overwrite: bool = False

    @property
    def method_name(self) -> str:
        return f"{self.algorithm.__name__}_plain" if self.is_plain else self.algorithm.__name__

    @property
    def run_directory(self) -> Path:
        env_name = self.env_id.rpartition(":")[2]
        return self.output_directory / "classics" / env_name / self.method_name / f"seed_{self.seed}"

    @property
    def outputs(self) -> Outputs:
        """All files of the run. The picture and the video of an earlier run are removed unless they are written."""
        names = (RECORD_NAME, TABLE_NAMES[0], MODEL_NAME, PICTURE_NAME, VIDEO_NAME)
        return Outputs("classics", [self.run_directory / name for name in names], self.overwrite)

    def create_model(self, env: Monitor) -> Classic:
        """Return the untrained model. Raise `ValueError` with the reason if the method does not support `env`."""
        options: dict[str, Any] = {"seed": self.seed, "plain": self.is_plain}
        if issubclass(self.algorithm, Tabular):
            options["thresholds"] = self._compute_thresholds(env)
        return self.algorithm(next(iter(self.algorithm.policy_aliases)), env, **options)

    def _compute_thresholds(self, env: Monitor) -> list[list[float]] | None:
        """Return equal bins for a flat Box observation, or None to leave the observation to the algorithm."""
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            return None
        if getattr(env.spec, "name", None) == "CartPole" and self.bin_count is None:
            return None
        if not isinstance(env.action_space, gym.spaces.Discrete):
            return None
        if not space.is_bounded():
            raise ValueError(
                "equal bins need a bounded observation, but this one is unbounded: pass thresholds= in Python"
            )
        default_count = math.floor(_MAX_STATE_COUNT ** (1 / space.shape[0]) + 1e-9)
        bin_count = self.bin_count or min(max(default_count, 2), _MAX_BIN_COUNT)
        return np.linspace(space.low, space.high, bin_count + 1, dtype=float)[1:-1].T.tolist()

    def run(self) -> ClassicResult:
        """Train and score the method. The files of an earlier run stay until all new ones are written."""
        with make_classic_env(self.env_id) as env, TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            model = self.create_model(env)
            model.learn(self.steps, RunCallback(directory, n_eval_episodes=WINDOW_EPISODE_COUNT, name=self.method_name))
            model.save(directory / MODEL_NAME)
            if PICTURE_NAME in self.media_names:
                title = f"{self.method_name} on {self.env_id}, seed {self.seed}"
                plot_learned_policy(model, env, title, directory / PICTURE_NAME)
            if VIDEO_NAME in self.media_names:
                with make_classic_env(self.env_id, render_mode="rgb_array") as video_env:
                    record_episode(model, video_env, self.seed, directory / VIDEO_NAME)
            with self.outputs.stage() as staged_paths:
                for staged_path in staged_paths.values():
                    if (directory / staged_path.name).exists():
                        (directory / staged_path.name).copy(staged_path)
            result = read_record(directory)["result"]
            episode_count = count_episodes_to_solve(env.episode_returns, getattr(env.spec, "reward_threshold", None))
        return ClassicResult(episode_count, result.get("mean_return", math.nan), result["seconds"])


def count_episodes_to_solve(returns: list[float], reward_threshold: float | None) -> int | None:
    if reward_threshold is None or len(returns) < WINDOW_EPISODE_COUNT:
        return None
    window_sums = np.convolve(returns, np.ones(WINDOW_EPISODE_COUNT), "valid")
    solved_indices = np.flatnonzero(window_sums >= reward_threshold * WINDOW_EPISODE_COUNT)
    return int(solved_indices[0]) + WINDOW_EPISODE_COUNT if len(solved_indices) else None
