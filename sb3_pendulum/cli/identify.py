"""Fit a rig to recordings of it, and write the fitted rig file."""

import argparse
from dataclasses import replace
from pathlib import Path

from sb3_pendulum.atomic_io import Outputs, is_unedited
from sb3_pendulum.cli import arguments
from sb3_pendulum.cli.output import print_table
from sb3_pendulum.model.rig import Rig


def _parse_column_mapping(text: str) -> tuple[str, str]:
    column, _, title = text.partition("=")
    if not title:
        raise argparse.ArgumentTypeError(f'must be like time=t or "angle1=theta [deg]", got {text!r}')
    return column.strip(), title


def _expand_pattern(path: Path) -> list[Path]:
    return [path] if path.exists() else sorted(path.parent.glob(path.name)) or [path]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recordings",
        nargs="+",
        type=Path,
        metavar="FILE.csv",
        help="columns time, angle1, …, and optionally x (or arm_angle) and command",
    )
    parser.add_argument("--rig", type=Path, required=True, help="a TOML file with the measured masses and lengths")
    parser.add_argument(
        "--out", type=Path, default=Path("fitted.toml"), metavar="FILE.toml", help="(default: fitted.toml)"
    )
    parser.add_argument(
        "--column",
        type=_parse_column_mapping,
        action="append",
        default=[],
        metavar="NAME=TITLE",
        help="a column with another title, or its number from 1 in a file without a header",
    )
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    rig = Rig.of(args.rig)
    # The shells of Windows do not expand a pattern such as logs/*.csv.
    args.recordings = [match for path in args.recordings for match in _expand_pattern(path)]
    rig_path = args.out
    if rig_path.suffix.lower() != ".toml":
        raise ValueError(f"a rig file's name must end in .toml, got {rig_path.name!r}")
    plot_path = rig_path.with_suffix(".png")
    rejected_path = rig_path.with_suffix(".rejected.png")
    outputs = Outputs(
        "identify", [rig_path, plot_path, rejected_path], args.overwrite, inputs=[args.rig, *args.recordings]
    )
    outputs.check()
    from sb3_pendulum.sysid.identify import identify
    from sb3_pendulum.sysid.result import PoorFitError

    try:
        result = identify(args.recordings, rig, columns=dict(args.column))
    except PoorFitError as error:
        with replace(outputs, paths=[rejected_path]).stage() as staged:
            error.result.plot(staged[rejected_path])
        raise ValueError(f"{error}. No rig file was written; {rejected_path} shows the error") from None
    stale_paths = [rejected_path] if is_unedited(rejected_path, "identify") else []
    with replace(outputs, paths=[rig_path, plot_path, *stale_paths]).stage() as staged:
        result.save(staged[rig_path])
        result.plot(staged[plot_path])
    rows = [
        [name, *map(_format_quantity, (getattr(rig, name), getattr(result.rig, name), std)), rig.get_unit(name)]
        for name, std in result.rig.uncertainty.items()
    ]
    print_table(["key", "given", "fitted", "±", "unit"], rows)
    print(*result.summary(), f"rig: {rig_path}", f"plot: {plot_path}", sep="\n")
    return 0


def _format_quantity(value: float | tuple[float, ...] | None) -> str:
    """None is the `link_com` or `link_inertia` of a uniform capsule."""
    if value is None:
        return "uniform"
    return ", ".join(f"{item:.4g}" for item in (value if isinstance(value, tuple) else [value]))
