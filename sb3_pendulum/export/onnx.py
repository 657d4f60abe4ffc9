"""Writing a policy or a controller as an ONNX file."""

import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from sb3_pendulum.atomic_io import write_bytes
from sb3_pendulum.control.pipeline import ControlPipeline
from sb3_pendulum.control.policy import PolicyFunction


def export_onnx(function: ControlPipeline | PolicyFunction, path: Path) -> None:
    """Write `function` to `path`, with its rig, control period and command unit as metadata."""
    require_module("onnx")
    from onnx.helper import set_model_props

    from sb3_pendulum.export.tracing import to_onnx

    model = to_onnx(function, function.inputs, function.outputs)
    rig = function.rig
    set_model_props(model, {"rig": json.dumps(asdict(rig)), "period": str(rig.period), "unit": rig.command_unit})
    write_bytes(path, model.SerializeToString())


def require_module(module_name: str) -> None:
    """Raise `ImportError` unless `module_name`, a dependency of the "export" extra, is installed."""
    if find_spec(module_name) is None:
        raise ImportError(f'exporting needs {module_name}: install this package with its "export" extra')
