"""The arguments that several commands share."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pendulum import ENV_IDS
from sb3_pendulum.model.base_keys import BASE_KEYS, DEFAULT_BASE
from sb3_pendulum.model.rig import DEFAULT_LINKS, MAX_LINKS, RigLike
from sb3_pendulum.seeding import MAX_SEED

if TYPE_CHECKING:
    from sb3_pendulum.runs.run_directory import StoredRun

MAX_SEED_COUNT = 1024
_MAX_COUNT = 10**12


def create_integer_parser(low: int, high: int) -> Callable[[str], int]:
    """Return a parser of integers from `low` to `high`, written as 2000000, 2_000_000, 2e6, 2M or 500k."""

    def parse_integer(text: str) -> int:
        with suppress(InvalidOperation):
            value = Decimal(text.lower().replace("k", "e3").replace("m", "e6"))
            if low <= value <= high and value == int(value):
                return int(value)
        raise argparse.ArgumentTypeError(f"must be an integer from {low} to {high}, got {text!r}")

    return parse_integer


parse_link_count = create_integer_parser(1, MAX_LINKS)
parse_seed = create_integer_parser(0, MAX_SEED)
parse_count = create_integer_parser(1, _MAX_COUNT)
parse_baud = create_integer_parser(9600, 12_000_000)


def parse_seeds(text: str) -> list[int]:
    """Return the distinct seeds in `text`, such as `1,4,10-12`, in ascending order."""
    seeds: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_SEED:
            raise argparse.ArgumentTypeError(
                f"must be seeds and ascending ranges, such as 0-7 or 1,4,10-12, got {text!r}"
            )
        seeds.update(range(int(match[1]), int(match[2] or match[1]) + 1)[: MAX_SEED_COUNT + 1])
        if len(seeds) > MAX_SEED_COUNT:
            raise argparse.ArgumentTypeError(f"must be at most {MAX_SEED_COUNT} seeds, got {text!r}")
    return sorted(seeds)


def add_policy_selection(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select a stored policy."""
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "run",
        nargs="?",
        type=Path,
        help="a run directory such as runs/links_3/seed_0, a saved model (.zip) or a saved plan (.npz)",
    )
    source.add_argument("--pretrained", action="store_true", help="use a policy that ships with the package")
    parser.add_argument(
        "--links",
        type=parse_link_count,
        help=f"link count of the shipped policy (default: {DEFAULT_LINKS}), or of the default rig for a saved .zip",
    )
    parser.add_argument("--task", choices=ENV_IDS, help="task of the shipped policy (default: swingup)")
    parser.add_argument("--base", choices=BASE_KEYS, help=f"base of the shipped policy (default: {DEFAULT_BASE})")
    parser.add_argument(
        "--rig",
        type=Path,
        help="the rig of a saved .zip of stock SB3; for export, also new calibration keys and drive limits",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace files that this command did not write, or edited ones"
    )


def require_hardware_extra() -> None:
    """Raise `ImportError` unless all modules of the "hardware" extra are installed."""
    if missing_names := [name for name in ("cobs", "onnx", "serial", "ziglang") if find_spec(name) is None]:
        raise ImportError(f'this command needs {", ".join(missing_names)}: install this package\'s "hardware" extra')


def open_selected_run(args: argparse.Namespace) -> StoredRun:
    """Open the policy that `add_policy_selection`'s arguments select."""
    from sb3_pendulum.runs.run_directory import StoredRun

    if args.pretrained:
        if args.rig is not None:
            raise ValueError("a shipped policy is for the default rig: for yours, run sb3-pendulum train --rig FILE")
        return StoredRun.open_pretrained(args.links or DEFAULT_LINKS, args.task or "swingup", args.base or DEFAULT_BASE)
    return _require_selection(args, StoredRun.open(args.run, args.links, args.rig))


def open_selected_controller(args: argparse.Namespace) -> tuple[StoredRun, RigLike]:
    """`open_selected_run` with the results of `StoredRun.open_for_controller`."""
    from sb3_pendulum.runs.run_directory import StoredRun

    if args.pretrained:
        return open_selected_run(args), None
    run, changed_rig = StoredRun.open_for_controller(args.run, args.links, args.rig)
    return _require_selection(args, run), changed_rig


def _require_selection(args: argparse.Namespace, run: StoredRun) -> StoredRun:
    if args.task not in (None, run.spec.task):
        raise ValueError(f"this policy is for the {run.spec.task} task: omit --task")
    if args.base not in (None, run.rig.base):
        raise ValueError(f'this policy is for base = "{run.rig.base}": omit --base')
    return run


def get_output_path(args: argparse.Namespace, run: StoredRun, name: str) -> Path:
    """Return the default path of the output `name` for `run`.

    It is in a run directory, next to a saved file, or in the working directory for a shipped policy.
    """
    if args.pretrained:
        prefix = "pretrained_equilibria" if run.spec.has_goal else "pretrained"
        if run.rig.base != DEFAULT_BASE:
            prefix += f"_{run.rig.base}"
        return Path(f"{prefix}_links_{run.rig.links}_{name}")
    return run.path.with_name(f"{run.path.stem}_{name}") if run.path.is_file() else run.path / name
