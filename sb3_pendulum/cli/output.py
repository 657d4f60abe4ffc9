"""Tables and messages."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_pendulum.evaluation.dispatch import Result

#: The table width in characters if stdout is not a terminal.
_REDIRECTED_WIDTH = 160


def print_diagnostic(kind: str, message: object) -> None:
    """Print `kind: message` as one line on stderr."""
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)


def print_standard_trial(result: Result, prefix: str = "") -> None:
    """Print the `standard_result` of `result` after `prefix`, if it has one, and how to train for that trial."""
    from sb3_pendulum.evaluation.trial import TrialResult

    if isinstance(result, TrialResult) and result.standard_result is not None:
        print(f"{prefix}{result.standard_result}")
        print_diagnostic(
            "note",
            "this policy was not trained for the imperfections of a real rig, so the exit status is that of the trial "
            "without them. To cover them, train again with --rig and --overwrite",
        )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else _REDIRECTED_WIDTH).print(table)
