"""The state of a batch of rigs."""

from functools import cached_property
from typing import Any, Self

import numpy as np

#: A NumPy array, or an object with the same operators: a node of an ONNX graph, or a wrapped torch tensor.
type Array = Any


class State:
    """Positions and velocities in SI units. Each array has one row per coordinate and one column per rig.

    Attributes:
        base_position: x, shaped `(1, count)`.
        angles: Each link's θ in the world, where 0 is upright, shaped `(links, count)`.
        base_velocity: v.
        angular_velocities: Each link's ω.
    """

    def __init__(self, positions: Array, velocities: Array) -> None:
        """`positions` is `[x, θ…]` and `velocities` is `[v, ω…]`. They are not copied."""
        self.base_position = positions[:1]
        self.angles = positions[1:]
        self.base_velocity = velocities[:1]
        self.angular_velocities = velocities[1:]

    @classmethod
    def from_vectors(cls, vectors: Array) -> Self:
        """The state with one vector `[x, θ…, v, ω…]` in each column of `vectors`."""
        coordinate_count = vectors.shape[0] // 2
        return cls(vectors[:coordinate_count], vectors[coordinate_count:])

    def to_vectors(self) -> Array:
        """A copy with one vector `[x, θ…, v, ω…]` in each column."""
        return np.concatenate([self.base_position, self.angles, self.base_velocity, self.angular_velocities])

    @property
    def positions(self) -> Array:
        """A copy of `[x, θ…]`."""
        return np.concatenate([self.base_position, self.angles])

    @cached_property
    def cos(self) -> Array:
        return np.cos(self.angles)

    @cached_property
    def sin(self) -> Array:
        return np.sin(self.angles)
