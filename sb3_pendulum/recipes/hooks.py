"""What a caller adds to a training without changing it: SB3's callback and logging, and a progress report."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.progress import Progress

#: Is called whenever the model and the progress can be saved, such as after each update. The planner has no model.
type Report = Callable[[SeparateClipPPO | None, Progress], None]
_LOG_INTERVAL_UPDATES = 5


@dataclass
class Hooks:
    """`callback`, `verbose` and `tensorboard_log` are SB3's. `is_stopped` is set when the callback returns False."""

    report: Report | None = None
    callback: MaybeCallback = None
    verbose: int = 0
    tensorboard_log: str | None = None
    is_stopped: bool = False

    @property
    def has_logging(self) -> bool:
        return bool(self.verbose or self.tensorboard_log)

    def report_progress(self, model: SeparateClipPPO | None, progress: Progress) -> None:
        if self.report is not None:
            self.report(model, progress)

    def configure_logging(self, model: SeparateClipPPO) -> None:
        model.verbose = self.verbose
        model.tensorboard_log = self.tensorboard_log

    @contextmanager
    def open_updates(self, model: SeparateClipPPO, step_count: int) -> Generator[Iterator[None]]:
        """`model.iterate_updates` for `step_count` further steps, with these hooks.

        As in SB3's `learn`, an exception skips the callbacks' `on_training_end`.
        """
        updates = self._iterate_updates(model, step_count)
        try:
            yield updates
        except BaseException as error:
            updates.throw(error)
        updates.close()

    def _iterate_updates(self, model: SeparateClipPPO, step_count: int) -> Generator[None]:
        self.configure_logging(model)
        is_complete = yield from model.iterate_updates(
            step_count,
            self._list_callbacks() or None,
            _LOG_INTERVAL_UPDATES if self.has_logging else None,
            reset_num_timesteps=not model.num_timesteps,
        )
        self.is_stopped = not is_complete

    def report_planned_model(self, model: SeparateClipPPO, progress: Progress) -> None:
        """The planner has no rollouts. So log the latest row, and give the callback one step with `model`."""
        model.num_timesteps = progress.steps
        model.set_logger(configure_logger(self.verbose, self.tensorboard_log, "planned", len(progress.rows) == 1))
        for name, value in progress.rows[-1].items():
            model.logger.record(f"eval/{name}", value)
        model.logger.dump(progress.steps)
        callback = CallbackList(self._list_callbacks())
        callback.init_callback(model)
        callback.on_training_start({"planning_seconds": progress.seconds}, {})
        self.is_stopped = not callback.on_step()
        callback.on_training_end()
        model.logger.close()

    def _list_callbacks(self) -> list[BaseCallback]:
        if self.callback is None:
            return []
        callbacks = self.callback if isinstance(self.callback, list) else [self.callback]
        return [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in callbacks]
