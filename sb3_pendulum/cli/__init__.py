"""The command line: one module per command, with its arguments and its output.

Each imports the rest of the package lazily, so that `--help` and argument errors do not wait for torch.
"""

import argparse
import gc
import warnings
from collections.abc import Sequence
from typing import NoReturn

from sb3_pendulum import __version__
from sb3_pendulum.cli import (
    check,
    classics,
    compare,
    evaluate,
    excite,
    export,
    firmware,
    identify,
    record,
    run,
    train,
    watch,
)
from sb3_pendulum.cli.output import print_diagnostic

#: The number of allocations between collections of the youngest generation.
_GC_THRESHOLD = 100_000
_COMMAND_MODULES = (train, evaluate, watch, export, firmware, check, record, run, excite, identify, classics, compare)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _Parser(prog="sb3-pendulum", description="Swing up and balance a chain of links on a cart or an arm.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in _COMMAND_MODULES:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(function=module.run)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", message)
            return args.function(args)
    except (ValueError, OSError, ImportError, RuntimeError, FloatingPointError) as error:
        print_diagnostic("error", error)
        return 1
    except KeyboardInterrupt:
        print_diagnostic(
            "stopped", "the same command resumes from the last checkpoint" if args.command == "train" else "by Ctrl-C"
        )
        return 130


def program() -> int:
    """Run `main` as a process, with fewer garbage collections. They would spend 0.5 s on torch's live objects."""
    gc.set_threshold(_GC_THRESHOLD)
    status = main()
    gc.freeze()
    return status
