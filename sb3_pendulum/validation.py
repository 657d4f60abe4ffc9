"""Argument validation, with errors that name the argument, its value and the valid range or choices."""

import difflib
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import cast


def validate_integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Return `value` as an int if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {limits}, got {reprlib.repr(value)}")
    return int(value)


def validate_float(name: str, value: object, low: float, high: float, unit: str = "") -> float:
    """Return `value` as a float if it is a number from `low` to `high`."""
    if type(value) is float and low <= value <= high:
        return value
    # Compared before it is converted, because an int may be too large for a float.
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= cast(float, value) <= high:
        limits = f"{low:g} to {high:g} {unit}".rstrip()
        raise ValueError(f"{name} must be a number from {limits}, got {reprlib.repr(value)}")
    return float(value)


def validate_choices(
    kind: str, names: Iterable[object], valid: Collection[str], synonyms: Mapping[str, Collection[str]] | None = None
) -> None:
    """Raise `ValueError` for the first of `names` not in `valid`. `synonyms` lists aliases, for the suggestion."""
    for name in names:
        if not isinstance(name, str) or name not in valid:
            suggestions = " or ".join(map(repr, _find_similar_names(str(name).lower(), valid, synonyms or {})))
            hint = f": did you mean {suggestions}?" if suggestions else "."
            raise ValueError(f"unknown {kind} {name!r}{hint} Choose from: {', '.join(valid)}")


def _find_similar_names(name: str, valid: Collection[str], synonyms: Mapping[str, Collection[str]]) -> list[str]:
    """Return the valid names with `name` as a synonym, else as a word, else as a prefix, else the most similar one."""
    return (
        [choice for choice in valid if name in synonyms.get(choice, ())]
        or [choice for choice in valid if f"_{name}_" in f"_{choice.lower()}_"]
        or [choice for choice in valid if name and choice.lower().startswith(name)]
        or difflib.get_close_matches(name, valid, n=1)
    )
