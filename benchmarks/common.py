"""Utilities of all benchmarks: options, resumable jobs, result files, tables and timers."""

import argparse
import json
import resource
import sys
import time
import timeit
import tomllib
from pathlib import Path

from filelock import FileLock
from joblib import Parallel, delayed

RESULTS_DIRECTORY = Path(__file__).parent / "results"
EXAMPLE_RIGS = Path(__file__).parent.parent / "examples" / "rigs"
#: A policy solves the task if it holds this many of the score's 50 starts.
MIN_HELD_COUNT = 45
_REPEAT_COUNT = 3


def parse_options(description, **defaults):
    """Parse `--jobs`, `--results` and one option for each of `defaults`. A list default takes several values."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in {"jobs": 1, "results": RESULTS_DIRECTORY, **defaults}.items():
        if isinstance(default, list):
            parser.add_argument(f"--{name}", type=type(default[0]), nargs="*", default=default)
        else:
            parser.add_argument(f"--{name}", type=Path if isinstance(default, Path) else type(default), default=default)
    return parser.parse_args()


def list_example_rigs(base):
    """Return the names of the example rigs that have this base."""
    paths = sorted(EXAMPLE_RIGS.glob("*.toml"))
    return [path.stem for path in paths if tomllib.loads(path.read_text("utf-8")).get("base", "cart") == base]


def load_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_missing_cases(function, cases, path, job_count=1):
    """Call `function(**case)` for each case that has no row in `path` yet, and return all rows."""

    def run_case(case):
        row = {**case, **function(**case)}
        with FileLock(f"{path}.lock"), path.open("a") as file:
            print(json.dumps(row), file=file)

    stored_rows = load_rows(path)
    missing_cases = [case for case in cases if not any(case.items() <= row.items() for row in stored_rows)]
    Parallel(job_count, batch_size=1)(delayed(run_case)(case) for case in missing_cases)
    return load_rows(path)


def print_table(header, rows):
    """Print a Markdown table."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def group_rows(rows, *keys):
    """Return the rows of each combination of `keys`, in order of first appearance, each group sorted by seed."""
    groups = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return {key: sorted(group, key=lambda row: row.get("seed", 0)) for key, group in groups.items()}


def format_column(rows, key, spec=""):
    """Join the values of `key` in all rows into one table cell."""
    return ", ".join(format(row[key], spec) for row in rows)


def count_solved(rows):
    return sum(row["held"] >= MIN_HELD_COUNT for row in rows)


def measure_call_seconds(function, total_seconds=0.3):
    """Return the lowest mean time per call of three repeats, which take about `total_seconds` together."""
    call_count = max(1, int(total_seconds / _REPEAT_COUNT / timeit.timeit(function, number=1)))
    return min(timeit.repeat(function, number=call_count, repeat=_REPEAT_COUNT)) / call_count


def time_call(function):
    """Return the result of one call and its duration in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def get_peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
