"""The controller's exported C, compiled for this PC. A step takes microseconds, so it adds no delay to a real rig."""

import ctypes
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sb3_pendulum.control.pipeline import ControlPipeline
from sb3_pendulum.export.c_source import export_c
from sb3_pendulum.export.onnx import export_onnx
from sb3_pendulum.hardware.native_library import compile_library


def _create_sources(pipeline: ControlPipeline) -> dict[str, str]:
    with TemporaryDirectory() as directory:
        path = Path(directory, "controller.onnx")
        export_onnx(pipeline, path)
        export_c(pipeline, path, "controller")
        return {source.name: source.read_text() for source in (path.with_suffix(".c"), path.with_suffix(".h"))}


class CompiledController:
    """`pipeline` as a `ControlFunction` that calls its C, once for each rig.

    Attributes:
        sources: The text of `controller.c` and `controller.h`, by name.
    """

    def __init__(self, pipeline: ControlPipeline) -> None:
        self.pipeline = pipeline
        self.rig = pipeline.rig
        self.inputs = pipeline.inputs
        self.sources = _create_sources(pipeline)
        self._step = compile_library(self.sources).controller_step

    def __call__(
        self, readings: np.ndarray, memory: np.ndarray, goal: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        commands = np.zeros((1, readings.shape[1]))
        arguments = [memory, readings, *([] if goal is None else [goal]), commands]
        # The C function updates the memory and the command in place.
        rows = [np.array(argument.T, np.float32, order="C") for argument in arguments]
        faults = [
            self._step(*map(ctypes.byref, map(ctypes.c_float.from_buffer, row))) for row in zip(*rows, strict=True)
        ]
        return rows[-1].T, np.array([faults]), rows[0].T
