"""Move a rig over its board's serial port, and write the logs for identify."""

import argparse
from pathlib import Path

from sb3_pendulum.cli import arguments, ports
from sb3_pendulum.model.rig import Rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ports.add_port_selection(parser)
    parser.add_argument("--rig", type=Path, required=True, help="the rig file that check wrote")
    parser.add_argument("--out", type=Path, default=Path("logs"), metavar="DIRECTORY", help="(default: logs)")
    parser.add_argument(
        "--seconds", type=arguments.create_integer_parser(5, 600), default=40, help="of excitation (default: 40)"
    )
    parser.add_argument("--seed", type=arguments.parse_seed, default=0, help="of the excitation (default: 0)")


def run(args: argparse.Namespace) -> int:
    arguments.require_hardware_extra()
    rig = Rig.of(args.rig)
    from sb3_pendulum.hardware.recording import record_logs
    from sb3_pendulum.hardware.serial_plant import open_plant
    from sb3_pendulum.hardware.step_log import create_log
    from sb3_pendulum.sysid.excitation import design_excitation

    prefix = ports.get_log_prefix(args)
    with (
        create_log(args.out, f"{prefix}excitation", rig.links) as excitation_log,
        create_log(args.out, f"{prefix}swing", rig.links) as swing_log,
    ):
        excitation = design_excitation(rig, args.seconds, args.seed)
        try:
            with open_plant(ports.open_port(args, rig), rig) as plant:
                record_logs(plant, excitation, excitation_log, swing_log, ports.print_stage)
        finally:
            for log in (excitation_log, swing_log):
                if log.row_count:
                    print(f"log: {log.path}")
    return 0
