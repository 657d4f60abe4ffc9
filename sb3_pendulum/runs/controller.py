"""The controller as an object that keeps its own memory."""

import reprlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.control.pipeline import PERIOD_INDEX, SPEED_INDEX
from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.model.rig import RigLike
from sb3_pendulum.runs.run_directory import StoredRun
from sb3_pendulum.sysid.log_recorder import DEFAULT_MAX_SAMPLES, LogRecorder
from sb3_pendulum.tasks.equilibria import parse_goals


class Controller:
    """Raw readings in, the drive's command out. It is the code of `controller.onnx`, run in float64.

    Args:
        model: A model or policy of this package. It must record its rig.
        rig: That rig with other calibration keys or drive limits: a `Rig`, a TOML file, or a dict of the changes.

    Attributes:
        rig: The rig that it is for. Call `step` at its `control_rate`.
        fault: 0 without a fault, and otherwise one of the codes in `docs/controller.md`. A fault persists until
            `reset`, and meanwhile the commands brake the base and then go to 0.
        speed: The base's speed in m/s or rad/s once the latest command has taken effect, with the sign of the drive's
            commands. A stepper can be given this in place of the command.
    """

    def __init__(self, model: Predictor, *, rig: RigLike = None) -> None:
        self._pipeline = create_pipeline(model, rig)
        self._pipeline.prepare_replay()
        self.rig = self._pipeline.rig
        self._recorder: LogRecorder | None = None
        self._recording_time = 0.0
        self.reset()

    @classmethod
    def load(cls, run: str | Path | Predictor, links: int | None = None, *, rig: RigLike = None) -> Controller:
        """Return the controller of a run directory, a saved `.zip`, a saved plan (`.npz`), or a model or policy.

        No file is unpickled. The `.zip` of a stock SB3 model needs `rig`, or `links` for the default rig. Any other
        `run` records its rig, and then `rig` may change only the calibration keys and the drive limits.
        """
        if not isinstance(run, str | Path):
            if links is not None:
                raise ValueError("links applies to a saved .zip: a model in memory has its own rig")
            return cls(run, rig=rig)
        stored_run, changed_rig = StoredRun.open_for_controller(run, links, rig)
        return cls(stored_run.load_policy(), rig=changed_rig)

    @property
    def fault_message(self) -> str | list[str]:
        """The description of `fault`, which is empty without a fault. For several rigs, it is a list."""
        messages = [FAULT_DESCRIPTIONS.get(Fault(code), "") for code in np.ravel(self.fault)]
        return messages if np.ndim(self.fault) else messages[0]

    def start_recording(self, max_samples: int = DEFAULT_MAX_SAMPLES) -> LogRecorder:
        """Record the time, the raw readings and the command of each `step` from now on, as a log for `identify`.

        The time starts at 0. Each later step adds its `period` without clipping it, or else the nominal period.

        Returns:
            The recorder, whose `save` writes the CSV file. It keeps the first `max_samples` steps.
        """
        self._recorder = LogRecorder(self.rig.links, max_samples)
        self._recording_time = 0.0
        return self._recorder

    def reset(self) -> None:
        """Clear the memory and any fault, and end a recording that has samples. The base should be at rest."""
        # The time until the next step is unknown, so one log cannot span a reset.
        if self._recorder is not None and self._recorder.sample_count:
            self._recorder = None
        self._memory: np.ndarray | None = None
        self.fault: int | np.ndarray = 0
        self.speed: float | np.ndarray = 0.0

    def step(
        self, readings: ArrayLike, goal: ArrayLike | None = None, period: ArrayLike | None = None
    ) -> float | np.ndarray:
        """Return the command for these readings, in the drive's unit. It is positive towards +x if `motor_sign` is 1.

        Args:
            readings: `[x, q1…qn]` in m and rad, or a row of those for each of several rigs. x is 0 in the middle of the
                rail, each q is relative to the link below, and all are 0 when the chain hangs straight. That holds
                after the rig's calibration keys are applied: pass the raw readings. On an arm, x is its angle in rad.
            goal: For a policy for equilibria, such as `"UDU"` or `[1, -1, 1]`. It may change at any call.
            period: The measured seconds since the previous call, or one value for each rig. None or 0 means the nominal
                period. Any other value is clipped to between a quarter of that and four times that.

        Returns:
            One number, or an array with one for each row.
        """
        values = np.asarray(readings, dtype=float)
        links = self.rig.links
        if values.ndim not in (1, 2) or values.shape[-1] != 1 + links:
            raise ValueError(
                f"the readings of {links} links are {1 + links} numbers, [x, q…], got shape {values.shape}"
            )
        columns = np.atleast_2d(values).T
        rig_count = columns.shape[1]
        if (goal is not None) != self._pipeline.policy.spec.has_goal:
            raise ValueError("a controller for equilibria needs a goal, and one for the swing-up takes none")
        if self._recorder is not None and rig_count != 1:
            raise ValueError(f"a recording is of one rig, got readings of {rig_count}: use one controller for each")
        if self._memory is None:
            self._memory = np.zeros((self._pipeline.inputs["memory"], rig_count))
        if self._memory.shape[1] != rig_count:
            raise ValueError(
                f"this controller runs {self._memory.shape[1]} rigs: call reset before it takes {rig_count}"
            )
        goals = None if goal is None else parse_goals(goal, links, rig_count).T
        periods = _parse_periods(period, rig_count)
        self._memory[PERIOD_INDEX] = periods
        (command,), (fault,), self._memory = self._pipeline(columns, self._memory, goals)
        self.fault = fault.astype(int) if values.ndim == 2 else int(fault[0])
        speed = self._memory[SPEED_INDEX].copy()
        self.speed = speed if values.ndim == 2 else float(speed[0])
        if self._recorder is not None:
            if self._recorder.sample_count:
                self._recording_time += np.asarray(periods).item() or self.rig.period
            self._recorder.record_sample(self._recording_time, columns[:, 0], command[0])
        return command if values.ndim == 2 else float(command[0])


def _parse_periods(period: ArrayLike | None, rig_count: int) -> np.ndarray | float:
    if period is None:
        return 0.0
    periods = np.asarray(period)
    if periods.dtype.kind not in "iuf" or not (np.isfinite(periods) & (periods >= 0)).all():
        raise ValueError(f"period must be a finite number of seconds, at least 0, got {reprlib.repr(period)}")
    if periods.shape not in ((), (rig_count,)):
        raise ValueError(f"period needs one value, or one for each of {rig_count} rigs, got shape {periods.shape}")
    return periods
