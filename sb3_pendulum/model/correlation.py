"""The `[correlation]` section of a rig file: the correlation coefficients between the errors of uncertain values."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_pendulum.validation import validate_choices, validate_float

#: The coefficient of each pair of value names. A pair occurs in one order only, and one that is omitted is 0.
type Correlation = dict[str, dict[str, float]]

#: A file may omit the pairs whose coefficient is below this in magnitude.
MAX_OMITTED_COEFFICIENT = 0.05
#: The error of a coefficient that is rounded to two decimals.
_MAX_ROUNDING_ERROR = 0.005
#: An error names the values whose component of an eigenvector is at least this fraction of the largest one.
_MIN_REPORTED_COMPONENT = 0.3
_SYNTAX_EXAMPLE = "link_com_1 = { link_inertia_1 = -0.9 }"


def flatten_stds(uncertainty: Mapping[str, Any]) -> dict[str, float]:
    """The standard deviations of `Rig.uncertainty` by value name: the key, or for a link `key_1`, `key_2`…"""
    stds = {}
    for key, value in uncertainty.items():
        if isinstance(value, tuple):
            stds.update({f"{key}_{number}": std for number, std in enumerate(value, 1)})
        else:
            stds[key] = value
    return stds


def split_value_name(name: str) -> tuple[str, int]:
    """The rig key of a value name, and the index of its link. That index is 0 for a key with a single value."""
    key, _, number = name.rpartition("_")
    return (key, int(number) - 1) if number.isdecimal() else (name, 0)


def parse_correlation(section: object, uncertainty: Mapping[str, Any]) -> Correlation:
    """Validate `section` against the parsed `uncertainty`, and return a copy that has each pair once."""
    if not isinstance(section, Mapping):
        raise ValueError(f"correlation is a section: write [correlation], and below it lines like {_SYNTAX_EXAMPLE}")
    if not section:
        return {}
    names = list(flatten_stds(uncertainty))
    correlation: Correlation = {}
    for first, row in section.items():
        if not isinstance(row, Mapping):
            raise ValueError(
                f"{first} in [correlation] must be a table, as in {_SYNTAX_EXAMPLE}, got {reprlib.repr(row)}"
            )
        _check_names([first, *row], names)
        for second, value in row.items():
            if first == second:
                raise ValueError(f"[correlation] pairs {first} with itself: remove that entry")
            coefficient = validate_float(f"the correlation of {first} and {second}", value, -1, 1)
            reversed_coefficient = correlation.get(second, {}).get(first)
            if reversed_coefficient is None:
                correlation.setdefault(first, {})[second] = coefficient
            elif reversed_coefficient != coefficient:
                raise ValueError(
                    f"the correlation of {first} and {second} is given as both {reversed_coefficient} and "
                    f"{coefficient}: list each pair once"
                )
    _check_positive_semidefinite(correlation, names)
    return correlation


def select_pairs(correlation: Correlation, keys: Collection[str]) -> Correlation:
    """The pairs of `correlation` in which both values belong to the rig keys in `keys`."""
    return {
        first: selected_row
        for first, row in correlation.items()
        if split_value_name(first)[0] in keys
        if (selected_row := {second: value for second, value in row.items() if split_value_name(second)[0] in keys})
    }


def build_correlation_matrix(correlation: Correlation, names: Sequence[str]) -> np.ndarray:
    """The symmetric matrix of the values in `names`. Pairs with any other value are ignored."""
    matrix = np.array([[correlation.get(first, {}).get(second, 0.0) for second in names] for first in names])
    return matrix + matrix.T + np.eye(len(names))


def _check_names(names: Sequence[str], valid_names: Sequence[str]) -> None:
    if not valid_names:
        raise ValueError(f"{names[0]} is in [correlation], so it needs a standard deviation in [uncertainty]")
    try:
        validate_choices("correlated value", names, valid_names)
    except ValueError as error:
        raise ValueError(f"{error}. Each name in [correlation] needs a standard deviation in [uncertainty]") from None


def _check_positive_semidefinite(correlation: Correlation, names: Sequence[str]) -> None:
    """Raise if an eigenvalue is more negative than rounding and omitted pairs can explain."""
    matrix = build_correlation_matrix(correlation, names)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    max_errors = np.where(matrix == 0, MAX_OMITTED_COEFFICIENT, _MAX_ROUNDING_ERROR)
    for eigenvalue, components in zip(eigenvalues, np.abs(eigenvectors.T), strict=True):
        if eigenvalue + components @ max_errors @ components < 0:
            indices = np.flatnonzero(components >= _MIN_REPORTED_COMPONENT * components.max()).tolist()
            raise ValueError(
                f"the correlations of {', '.join(names[index] for index in indices)} contradict each other: their "
                f"matrix is not positive semi-definite (eigenvalue {eigenvalue:.2g}). An omitted pair counts as 0"
            )
