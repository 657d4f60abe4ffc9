"""Sampling the uncertain values of a rig from their joint distribution."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sb3_pendulum.model.correlation import build_correlation_matrix, flatten_stds, split_value_name
from sb3_pendulum.model.rig import LIMITS, Rig, get_key_limits
from sb3_pendulum.model.rig_batch import RigBatch, get_column_slices
from sb3_pendulum.validation import validate_float

#: No sampled error exceeds this many standard deviations.
COVERED_STD_COUNT = 2
#: A quantity that must be positive stays within these multiples of its nominal value.
_MIN_RATIO = 0.1
_MAX_RATIO = 1.9
#: The samples that are drawn for each rig. The first one that is physical is used.
_CANDIDATE_COUNT = 12


@dataclass(frozen=True)
class JointUncertainty:
    """A normal distribution of the errors in a rig's values, limited to two standard deviations and to physical rigs.

    Attributes:
        names: The uncertain values, named as in the `[correlation]` section of a rig file.
        stds: The standard deviation of each, in its SI unit.
        correlations: Their correlation matrix. Its negative eigenvalues are taken as 0.
    """

    names: tuple[str, ...]
    stds: tuple[float, ...]
    correlations: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        size = len(self.names)
        if np.shape(self.stds) != (size,) or np.shape(self.correlations) != (size, size):
            raise ValueError(f"{size} uncertain values need {size} stds and {size} × {size} correlations")
        # JSON gives lists, which are not hashable.
        stds = tuple(validate_float("a standard deviation", std, 0, np.finfo(float).max) for std in self.stds)
        rows = tuple(tuple(validate_float("a correlation", value, -1, 1) for value in row) for row in self.correlations)
        vars(self).update(names=tuple(self.names), stds=stds, correlations=rows)

    @classmethod
    def of(cls, uncertainty: JointUncertainty | Mapping[str, Any] | None) -> JointUncertainty | None:
        if uncertainty is None or isinstance(uncertainty, JointUncertainty):
            return uncertainty
        if not isinstance(uncertainty, Mapping) or uncertainty.keys() != {"names", "stds", "correlations"}:
            raise ValueError("the uncertainty of a spread is a JointUncertainty, or a dict of its three attributes")
        return cls(**uncertainty)

    @classmethod
    def from_rig(cls, rig: Rig, keys: Collection[str]) -> JointUncertainty | None:
        """The marginal distribution of the rig keys in `keys`, or None if none of them is uncertain."""
        uncertainty = {key: rig.uncertainty[key] for key in LIMITS if key in keys and key in rig.uncertainty}
        stds = {name: std for name, std in flatten_stds(uncertainty).items() if std > 0}
        if not stds:
            return None
        return cls(tuple(stds), tuple(stds.values()), build_correlation_matrix(rig.correlation, list(stds)).tolist())

    def get_max_error(self, name: str) -> float:
        """The largest sampled error of the value `name`, which is 0 if that value is not uncertain."""
        return COVERED_STD_COUNT * self.stds[self.names.index(name)] if name in self.names else 0.0

    def sample_rigs(self, rigs: RigBatch, rng: np.random.Generator) -> RigBatch:
        """One random rig around each of `rigs`."""
        layout = _compute_layout(self, rigs.links, rigs.base)
        scores = rng.standard_normal((_CANDIDATE_COUNT, len(rigs), len(self.names))) @ layout.factor.T
        # Scaling a whole sample keeps the linear relations between its values, which clipping each one would not.
        scores /= np.maximum(np.abs(scores).max(axis=-1, keepdims=True) / COVERED_STD_COUNT, 1)
        candidates = _add_errors(rigs, scores * self.stds, layout)
        low, high = _compute_bounds(rigs, layout)
        is_physical = ((candidates >= low) & (candidates <= high) | ~layout.is_positive).all(axis=-1)
        return _replace_columns(rigs, candidates[is_physical.argmax(axis=0), np.arange(len(rigs))], layout)

    def interpolate_parameters(self, rigs: RigBatch, quantiles: np.ndarray) -> RigBatch:
        """The rigs at these `quantiles` of the range of each column, without correlation. 0 and 1 bound all samples."""
        layout = _compute_layout(self, rigs.links, rigs.base)
        errors = COVERED_STD_COUNT * (2 * quantiles[:, layout.columns] - 1) * self.stds
        return _replace_columns(rigs, _add_errors(rigs, errors, layout), layout)


class _Layout(NamedTuple):
    """The arrays of a `JointUncertainty` for one link count. The first four have one entry per uncertain value.

    Attributes:
        columns: The value's column in a `RigBatch`.
        is_positive: Whether it is a mass, a length, an inertia or a drive's rating. A friction or a delay may be 0.
        is_inertia: Whether it is a `link_inertia`.
        maxima: The largest value that a rig may have.
        factor: Its product with its transpose is the correlation matrix.
        link_indices: The links of which both `link_com` and `link_inertia` are uncertain.
        com_indices: The index in `names` of the `link_com` of each of those links.
        inertia_indices: The same for `link_inertia`.
    """

    columns: np.ndarray
    is_positive: np.ndarray
    is_inertia: np.ndarray
    maxima: np.ndarray
    factor: np.ndarray
    link_indices: list[int]
    com_indices: list[int]
    inertia_indices: list[int]


@lru_cache(maxsize=16)
def _compute_layout(uncertainty: JointUncertainty, link_count: int, base: str) -> _Layout:
    slices = get_column_slices(link_count, base)
    entries = [split_value_name(name) for name in uncertainty.names]
    for name, (key, index) in zip(uncertainty.names, entries, strict=True):
        if key not in LIMITS or key not in slices or not 0 <= index < slices[key].stop - slices[key].start:
            raise ValueError(f"the uncertain value {name!r} is not simulated on a rig with links = {link_count}")
    is_inertia = np.array([key == "link_inertia" for key, _ in entries])
    minima, maxima = np.array([get_key_limits(key, base)[:2] for key, _ in entries], float).T
    links = [index for key, index in entries if key == "link_com" and ("link_inertia", index) in entries]
    return _Layout(
        columns=np.array([slices[key].start + index for key, index in entries]),
        is_positive=is_inertia | (minima > 0),
        is_inertia=is_inertia,
        maxima=maxima,
        factor=_factor_correlations(np.array(uncertainty.correlations)),
        link_indices=links,
        com_indices=[entries.index(("link_com", index)) for index in links],
        inertia_indices=[entries.index(("link_inertia", index)) for index in links],
    )


def _factor_correlations(matrix: np.ndarray) -> np.ndarray:
    """The symmetric square root of `matrix` without its negative eigenvalues, with each row scaled to unit length."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    # Unlike the eigenvectors, the symmetric root is unique, so a seed gives the same rigs with any LAPACK.
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
    return root / np.linalg.norm(root, axis=1, keepdims=True)


def _add_errors(rigs: RigBatch, errors: np.ndarray, layout: _Layout) -> np.ndarray:
    """The uncertain values of `rigs` with these linearized `errors`.

    The dynamics are linear in the centre of mass c and in the inertia about the hinge, I + m c², so a measurement's
    errors are normal in those. Subtracting m Δc² from I gives that inertia exactly its linearized error.
    """
    values = rigs.values[:, layout.columns] + errors
    masses = rigs["link_mass"][:, layout.link_indices]
    values[..., layout.inertia_indices] -= masses * errors[..., layout.com_indices] ** 2
    return values


def _compute_bounds(rigs: RigBatch, layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    nominal = rigs.values[:, layout.columns]
    # A link's inertia about its centre may be near 0 and still have a large error, so no ratio limits it from above.
    high = np.where(layout.is_positive & ~layout.is_inertia, _MAX_RATIO * nominal, layout.maxima)
    return _MIN_RATIO * nominal * layout.is_positive, high


def _replace_columns(rigs: RigBatch, values: np.ndarray, layout: _Layout) -> RigBatch:
    """A copy of `rigs` with these uncertain `values`, clipped to their bounds."""
    result = rigs.replace_values(rigs.values.copy())
    result.values[:, layout.columns] = np.clip(values, *_compute_bounds(rigs, layout))
    return result
