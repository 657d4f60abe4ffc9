"""The seeds of a training."""

import numpy as np

MAX_SEED = 2**32 - 1


def derive_seed(seed: int, key: int) -> int:
    """An independent seed for each `key`."""
    return int(np.random.SeedSequence([seed, key]).generate_state(1)[0] >> 1)


def derive_check_seed(seed: int, key: int) -> int:
    """The same for an acceptance check. It exceeds `MAX_SEED`, so its episodes are not those of a usual score."""
    return derive_seed(seed, key) + MAX_SEED + 1
