"""Finding runs, reading their curves and results, and grouping them. No policy is loaded."""

import glob
import json
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from sb3_pendulum.migrations import Json
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.runs.progress_table import Row, read_rows
from sb3_pendulum.runs.run_record import CHECKPOINT_NAME, RECORD_NAME, read_record, report_damaged_record

type Source = str | os.PathLike[str]
type Sources = Source | Iterable[Source]

_RESULT_COLUMNS = ("steps", "seconds", "held", "starts", "mean_return")


@dataclass(frozen=True)
class LoggedRun:
    """What a comparison needs of a run.

    Attributes:
        path: The run directory.
        task: Describes the env and how it is scored. Only runs with equal values are comparable.
        method: The recipe or the algorithm.
        seed: The training seed, if there is one.
        rows: Of `progress.csv`.
        result: The final score as a row, or None if the run is unfinished.
    """

    path: Path
    task: str
    method: str
    seed: int | None
    rows: list[Row]
    result: Row | None


class RunGroup(NamedTuple):
    name: str
    runs: list[LoggedRun]


def read_run(directory: Path) -> LoggedRun:
    record = read_record(directory)
    rows = read_rows(directory) or _read_checkpoint_rows(directory)
    with report_damaged_record(directory):
        result = None
        if (stored := record["result"]) is not None:
            result = {name: float(stored[name]) for name in _RESULT_COLUMNS if stored.get(name) is not None}
            if not {"steps", "seconds"} <= result.keys():
                raise ValueError("its result lacks steps or seconds")
        return LoggedRun(directory, _describe_task(record), _describe_method(record), record["seed"], rows, result)


def _read_checkpoint_rows(directory: Path) -> list[Row]:
    path = directory / CHECKPOINT_NAME
    if not path.is_file():
        return []
    try:
        with ZipFile(path) as archive:
            return json.loads(archive.read("progress.json"))["rows"]
    except (BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}): delete it to start this run again") from None


def _describe_task(record: Json) -> str:
    if "env" in record:
        return str(record["env"])
    description = f"{record['task']} ({Rig(**record['rig']).describe_changes()})"
    if not record.get("recipe", record).get("trial"):
        return description
    # An unfinished swing-up finishes for the trial with imperfections.
    has_imperfections = record.get("covers_imperfections") or (not record["result"] and record["task"] == "swingup")
    return f"{description}, trial {'with' if has_imperfections else 'without'} imperfections"


def _describe_method(record: Json) -> str:
    if "algorithm" in record:
        return str(record["algorithm"])
    return f"robust {record['recipe']['name']}" if record["recipe"].get("robust") else record["recipe"]["name"]


def find_groups(groups: Sources | Mapping[str, Sources]) -> list[RunGroup]:
    """Return the groups that the argument of `compare_runs` describes. Each has one task, and a run is in one only."""
    pairs: list[tuple[str | None, Source]]
    if isinstance(groups, Mapping):
        pairs = [(str(name), source) for name, sources in groups.items() for source in _list_sources(sources)]
    else:
        pairs = [_split_name(source) for source in _list_sources(groups)]
    # The key of an unnamed group is its runs' parent directory, method and task.
    runs_by_key: dict[str | tuple[Path, str, str], list[LoggedRun]] = defaultdict(list)
    names_by_path: dict[Path, str | None] = {}
    for name, source in pairs:
        for directory in _find_run_directories(source):
            if (path := directory.resolve()) not in names_by_path:
                names_by_path[path] = name
                run = read_run(directory)
                runs_by_key[(path.parent, run.method, run.task) if name is None else name].append(run)
            elif names_by_path[path] != name:
                raise ValueError(f"the run {directory} is in two groups: name each run once")
            else:
                warnings.warn(f"the run {directory} is named twice, and counts once", stacklevel=3)
    parent_counts = Counter(key[0] for key in runs_by_key if isinstance(key, tuple))
    found_groups = []
    for key, runs in runs_by_key.items():
        label = key if isinstance(key, str) else _name_group(runs[0], has_siblings=parent_counts[key[0]] > 1)
        found_groups.append(_validate_group(RunGroup(label, runs)))
    return found_groups


def _list_sources(sources: Sources) -> list[Source]:
    if isinstance(sources, str | os.PathLike):
        return [sources]
    if not (source_list := list(sources)):
        raise ValueError("a list of runs is empty: pass at least one directory")
    return source_list


def _split_name(source: Source) -> tuple[str | None, Source]:
    """Split `name=path` at the first `=` that a path follows. A directory such as `lr=0.1` stays a path."""
    if not isinstance(source, str) or "=" not in source or _expand_source(source):
        return None, source
    splits = [(source[:index], source[index + 1 :]) for index, character in enumerate(source) if character == "="]
    name, path = next((split for split in splits if _expand_source(split[1])), splits[0])
    if not name or not path:
        raise ValueError(f"a named group must have the form name=path, got {source!r}")
    return name, path


def _expand_source(source: Source) -> list[Path]:
    """Return `source` if it exists, and otherwise its matches as a glob pattern."""
    path = Path(source).expanduser()
    if not os.fspath(source):
        return []
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def _find_run_directories(source: Source) -> list[Path]:
    if not (paths := _expand_source(source)):
        raise FileNotFoundError(f"{source} does not exist: pass a directory of runs, a glob or name=path")
    directories = dict.fromkeys(directory for path in paths for directory in _walk_to_runs(path))
    if not directories:
        raise FileNotFoundError(f"{source} contains no {RECORD_NAME}: pass a directory such as runs/links_3")
    return list(directories)


def _walk_to_runs(path: Path) -> Iterator[Path]:
    """Yield the run directories at or under `path`, but none inside a hidden directory or inside another run."""
    if path.name == RECORD_NAME:
        path = path.parent
    if (path / RECORD_NAME).is_file():
        if not (path.name == "replacement" and (path.parent / RECORD_NAME).is_file()):
            yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            is_link_cycle = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not child.name.startswith(".") and not is_link_cycle:
                yield from _walk_to_runs(child)


def _name_group(run: LoggedRun, has_siblings: bool) -> str:
    """Return the parent directory of `run`, and its method if that directory holds several groups."""
    parent = run.path.absolute().parent
    if parent == Path.cwd():
        return run.method
    name = str(parent.relative_to(Path.cwd()) if parent.is_relative_to(Path.cwd()) else parent)
    return f"{name} ({run.method})" if has_siblings else name


def _validate_group(group: RunGroup) -> RunGroup:
    first = group.runs[0]
    if other := next((run for run in group.runs if run.task != first.task), None):
        raise ValueError(
            f"the group {group.name!r} mixes tasks: {first.path} is for {first.task}, and {other.path} is for "
            f"{other.task}. Give each task its own group"
        )
    (method, seed), count = Counter((run.method, repr(run.seed)) for run in group.runs).most_common(1)[0]
    if count > 1 and seed != "None":
        warnings.warn(
            f"the group {group.name!r} has {count} runs of {method} with seed {seed}: "
            "its intervals assume independent runs",
            stacklevel=4,
        )
    return group
