"""Learning curves from the rows of `progress.csv`, and statistics over runs with bootstrap intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE_LEVEL = 0.95
_ESTIMATE_RESAMPLE_COUNT = 10_000
_BAND_RESAMPLE_COUNT = 1000
_BAND_POINT_COUNT = 100
#: The maximum number of resampled values in memory.
_BATCH_VALUE_COUNT = 2_000_000

#: Reduces an array along its keyword argument `axis`.
type Statistic = Callable[..., np.ndarray]


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Estimate(NamedTuple):
    """A statistic over runs, and its 95% bootstrap interval. For one run, `low` and `high` are NaN."""

    value: float
    low: float
    high: float


class Band(NamedTuple):
    """An `Estimate` at each of `x`."""

    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def select_curve(rows: Sequence[Mapping[str, float]], column: str, x_column: str = "steps") -> Curve:
    """Return the finite values of `column`. `held_rate` is `held / starts`, and `caught` is also a `success_rate`."""
    if column == "held_rate":
        values = [row.get("held", math.nan) / (row.get("starts") or math.nan) for row in rows]
    else:
        alias = "caught" if column == "success_rate" else column
        values = [row.get(column, row.get(alias, math.nan)) for row in rows]
    points = np.array([[row.get(x_column, math.nan) for row in rows], values], dtype=float)
    return Curve(*points[:, np.isfinite(points).all(axis=0)])


def compute_interquartile_mean(values: np.ndarray, axis: int) -> np.ndarray:
    from scipy.stats import trim_mean

    return trim_mean(values, 0.25, axis=axis)


def estimate_statistic(values: Sequence[float], statistic: Statistic) -> Estimate:
    """Return `statistic` of `values`, which has one value per run."""
    return Estimate(*map(float, _bootstrap_statistic(np.sort(values), statistic, _ESTIMATE_RESAMPLE_COUNT)))


def aggregate_curves(curves: Sequence[Curve], statistic: Statistic, extends_shorter_curves: bool) -> Band | None:
    """Return `statistic` over `curves` from where all have started, or None if they have no range in common.

    With `extends_shorter_curves`, a curve keeps its last value until the longest ends. Otherwise the shortest sets
    the end.
    """
    start = max(curve.x[0] for curve in curves)
    end = (max if extends_shorter_curves else min)(curve.x[-1] for curve in curves)
    if start > end:
        return None
    grid = np.unique(np.concatenate([curve.x for curve in curves]).clip(start, end))
    if len(grid) > _BAND_POINT_COUNT:
        grid = np.quantile(grid, np.linspace(0, 1, _BAND_POINT_COUNT))
    values = np.column_stack([np.interp(grid, *curve) for curve in curves])
    return Band(grid, *_bootstrap_statistic(values, statistic, _BAND_RESAMPLE_COUNT))


def _bootstrap_statistic(values: np.ndarray, statistic: Statistic, resample_count: int) -> list[np.ndarray]:
    """Return `statistic` over the last axis of `values`, and the limits of its interval."""
    from scipy.stats import bootstrap

    value = statistic(values, axis=-1)
    if values.shape[-1] == 1:
        return [value, value * math.nan, value * math.nan]
    # SciPy's default method, BCa, is undefined if all runs have the same value, as success rates often do.
    result = bootstrap(
        (values,),
        statistic,
        n_resamples=resample_count,
        batch=max(1, _BATCH_VALUE_COUNT // values.size),
        axis=-1,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=0,
    )
    return [value, *result.confidence_interval]
