"""Write commands, a reference and feedback gains to play on the drive while you record the rig."""

import argparse
from itertools import chain
from pathlib import Path

from sb3_pendulum.atomic_io import Outputs, format_csv, write_text
from sb3_pendulum.cli import arguments
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rig", type=Path, required=True, help="a TOML file with the measured masses and lengths")
    parser.add_argument(
        "--out", type=Path, default=Path("excitation.csv"), metavar="FILE.csv", help="(default: excitation.csv)"
    )
    parser.add_argument("--seconds", type=arguments.create_integer_parser(5, 600), default=60, help="(default: 60)")
    parser.add_argument("--seed", type=arguments.parse_seed, default=0, help="(default: 0)")
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_pendulum.sysid.excitation import design_excitation

    rig = Rig.of(args.rig)
    outputs = Outputs("excite", [args.out], args.overwrite, inputs=[args.rig])
    outputs.check()
    excitation = design_excitation(rig, args.seconds, args.seed)
    columns = excitation.to_columns()
    # Adding 0 replaces -0.0, which would be written as "-0".
    rows = (
        [f"{time:.6f}", *(f"{value + 0.0:.8g}" for value in values)]
        for time, *values in zip(*columns.values(), strict=True)
    )
    with outputs.stage() as staged:
        write_text(staged[args.out], format_csv(chain([columns], rows)))
    peak_command = f"{abs(excitation.commands).max():.3g} {rig.command_unit}"
    print(f"{args.out}: {len(excitation):,} commands of up to {peak_command}, one every {1000 * rig.period:g} ms")
    print(f"Start at rest in the middle, with the chain hanging. x: {create_base_joint(rig).describe_position()}")
    print("First move the base by a known amount, and check the scale of x. Then in each period, send and log:")
    print("  command + position_gain * (x_reference - x) + speed_gain * (speed_reference - speed)")
    if limit_keys := [key for key in ("max_current", "max_slew_rate") if getattr(rig, key)]:
        print(f"The feedback can exceed {' and '.join(limit_keys)}: limit that sum before you send it.")
    print("Stop the drive if |x_reference - x| exceeds error_limit, and keep a hand on the emergency stop.")
    return 0
