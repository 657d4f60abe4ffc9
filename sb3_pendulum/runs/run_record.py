"""Writing and reading a run's `run.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from sb3_pendulum import __version__
from sb3_pendulum.atomic_io import write_text
from sb3_pendulum.migrations import FORMAT_VERSION, Json, migrate_run_record

RECORD_NAME = "run.json"
CHECKPOINT_NAME = "checkpoint.zip"
_VERSIONED_PACKAGES = ("stable_baselines3", "gymnasium", "mujoco", "torch", "numpy")


def write_record(directory: Path, record: Json) -> None:
    write_text(directory / RECORD_NAME, json.dumps(record, indent=2) + "\n")


def read_record(directory: Path) -> Json:
    """Return the record in the current format. That of a `RunCallback` has an `algorithm` in place of a `recipe`."""
    path = directory / RECORD_NAME
    with report_damaged_record(directory):
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format_version"] <= FORMAT_VERSION:
            required_keys = {"seed", "result"} | (set() if "algorithm" in record else {"rig", "recipe", "policy"})
            if missing_keys := required_keys - record.keys():
                raise ValueError(f"it lacks {', '.join(sorted(missing_keys))}")
            return migrate_run_record(record)
    raise ValueError(f"{path} has format version {record['format_version']}: upgrade sb3_pendulum to read it")


@contextmanager
def report_damaged_record(directory: Path) -> Iterator[None]:
    """Re-raise an error from interpreting the record in `directory` as a `ValueError` that names the file."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        path = directory / RECORD_NAME
        raise ValueError(f"{path} is damaged ({error}): restore it, or train again with --overwrite") from None


def get_package_versions() -> dict[str, str]:
    return {"sb3_pendulum": __version__, **{package: version(package) for package in _VERSIONED_PACKAGES}}
