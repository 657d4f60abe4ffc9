"""Many rigs as one array."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from sb3_pendulum.model.base_keys import FOREIGN_KEYS
from sb3_pendulum.model.rig import CONTROLLER_KEYS, LIMITS, PER_LINK, Rig

#: The keys that are simulated on each base.
_KEYS = {
    base: [name for name in LIMITS if name not in (*CONTROLLER_KEYS, *foreign_keys)]
    for base, foreign_keys in FOREIGN_KEYS.items()
}


@cache
def get_column_slices(link_count: int, base: str) -> dict[str, slice]:
    """The columns of each quantity. The last, `encoder_zero`, is not a rig key: only randomization sets it."""
    widths = {name: link_count if name in PER_LINK else 1 for name in _KEYS[base]} | {"encoder_zero": link_count}
    ends = np.cumsum(list(widths.values())).tolist()
    return {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}


class RigBatch:
    """One row per rig. `batch["link_mass"]` is a view with one column per link. NaN represents a rig's None."""

    def __init__(self, links: int, values: np.ndarray, base: str) -> None:
        self.links = links
        self.base = base
        self.values = values
        self._column_slices = get_column_slices(links, base)

    @classmethod
    def from_rigs(cls, rigs: Sequence[Rig]) -> RigBatch:
        """The batch of `rigs`, which all have the same number of links and the same base."""
        first = rigs[0]
        if rigs.count(first) == len(rigs):
            return cls(first.links, _encode_rig(first)[None].repeat(len(rigs), axis=0), first.base)
        return cls(first.links, np.array(list(map(_encode_rig, rigs))), first.base)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[:, self._column_slices[name]]

    def __len__(self) -> int:
        return len(self.values)

    def get_or_default(self, name: str, default: np.ndarray | float) -> np.ndarray:
        """A copy of the quantity `name`, with `default` for the rigs that do not have it."""
        values = self[name]
        return np.where(np.isnan(values), default, values)

    def select_rows(self, rows: np.ndarray | list[int] | slice) -> RigBatch:
        return self.replace_values(self.values[rows])

    def replace_values(self, values: np.ndarray) -> RigBatch:
        """A batch with the same columns that holds `values`, which are not copied."""
        return RigBatch(self.links, values, self.base)


@lru_cache(maxsize=256)
def _encode_rig(rig: Rig) -> np.ndarray:
    slices = get_column_slices(rig.links, rig.base)
    row = np.zeros(slices["encoder_zero"].stop)
    for name in _KEYS[rig.base]:
        row[slices[name]] = getattr(rig, name)
    return row
