"""Home a rig over its board's serial port, test its signs, scales and timing, and correct its rig file."""

import argparse
from pathlib import Path

from sb3_pendulum.atomic_io import Outputs, write_text
from sb3_pendulum.cli import arguments, ports
from sb3_pendulum.cli.output import print_diagnostic
from sb3_pendulum.model.rig import Rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ports.add_port_selection(parser)
    parser.add_argument("--rig", type=Path, required=True, help="a TOML file with the measured masses and lengths")
    parser.add_argument("--out", type=Path, metavar="FILE.toml", help="write the corrected rig file")
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    arguments.require_hardware_extra()
    rig = Rig.of(args.rig)
    if args.out and args.out.suffix.lower() != ".toml":
        raise ValueError(f"a rig file's name must end in .toml, got {args.out.name!r}")
    outputs = Outputs("check", [args.out] if args.out else [], args.overwrite, inputs=[args.rig])
    outputs.check()
    from sb3_pendulum.hardware.compatibility import list_differences
    from sb3_pendulum.hardware.rig_check import diagnose_rig, format_corrected_rig, measure_rig, merge_changes
    from sb3_pendulum.hardware.serial_plant import open_plant

    rig_text = args.rig.read_text(encoding="utf-8-sig")
    with open_plant(ports.open_port(args, rig), rig) as plant:
        measurements = measure_rig(plant, ports.print_stage)
    findings = diagnose_rig(rig, measurements)
    print(f"Timing: {measurements.timing}")
    if measurements.wiring.measured_range is None:
        print_diagnostic("note", "the board has no end switches, so the middle is wherever the base starts")
    for finding in findings:
        print(f"Found: {finding}")
    if not all(finding.changes for finding in findings):
        raise ValueError("no key of the rig file corrects all of that, so none was written. Fix it, and check again")
    if not findings:
        print("Signs, scales and zeros are right")
    if not args.out:
        if findings:
            raise ValueError(f"{args.rig} does not describe this rig: add --out FILE.toml to write one that does")
        return 0
    with outputs.stage() as staged:
        write_text(staged[args.out], format_corrected_rig(rig_text, findings))
    print(f"rig: {args.out}")
    if list_differences(plant.connection.description, rig.updated(**merge_changes(findings))):
        print_diagnostic("note", f"the board's limits have changed: write the sketch for {args.out}, and flash it")
    return 0
