"""Planned trajectories with their feedback gains, in the form in which they are tracked and stored."""

import io
import json
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_pendulum.atomic_io import write_bytes
from sb3_pendulum.control.damper import DamperTuning
from sb3_pendulum.control.safety_filter import SafetyTuning
from sb3_pendulum.migrations import FORMAT_VERSION
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array, State
from sb3_pendulum.tasks.observation import compute_scale
from sb3_pendulum.tasks.policy_spec import PolicySpec


class NodeWeights(NamedTuple):
    """Linear functions of the *features*: the task's observation, with a 1 in place of its last field.

    An angle's error enters as sin(θ - θ_k), which is linear in the observation's cos θ and sin θ.

    Attributes:
        cost_factors: The cost of a node is the squared norm of `cost_factors[:, node] @ features`…
        cost_offsets: …plus `cost_offsets[node] @ features`.
        feedback: The action of a node is `features @ feedback[:, node]`.
    """

    cost_factors: Array
    cost_offsets: Array
    feedback: Array


def compute_feature_scale(rig: Rig) -> np.ndarray:
    """The column by which `compute_features` multiplies all features but the constant."""
    return compute_scale(rig)[: -rig.links]


def compute_features(state: State, scale: np.ndarray) -> Array:
    """The features of `NodeWeights`, with one column per rig."""
    fields = [state.base_position, state.base_velocity, state.cos, state.sin, state.angular_velocities]
    return np.concatenate([np.concatenate(fields) * scale, 0 * state.base_position + 1])


@dataclass(frozen=True)
class FallbackTuning:
    """The constants of the law that acts where no node is near."""

    damper: DamperTuning = field(default_factory=DamperTuning)
    safety: SafetyTuning = field(default_factory=SafetyTuning)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(DamperTuning(**data["damper"]), SafetyTuning(**data["safety"]))


@dataclass(frozen=True, eq=False)
class TrajectoryLibrary:
    """All data of a planned policy.

    Attributes:
        spec: The policy's.
        node_counts: The number of nodes for each goal, such as `"UDU"`, in the order of `weights`.
        weights: Of all nodes.
        fallback: Stored with the nodes, so that retuning the controller does not change this policy. It is None for
            a *clocked* library, whose one trajectory is followed by time, and which has no costs.
    """

    spec: PolicySpec
    node_counts: dict[str, int]
    weights: NodeWeights
    fallback: FallbackTuning | None

    def list_node_slices(self) -> list[slice]:
        """The nodes of each goal in `node_counts`."""
        counts = self.node_counts.values()
        return [slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]

    def save(self, path: str | Path) -> None:
        """Write an `.npz` file of arrays and JSON, without pickles."""
        path = Path(path)
        if path.suffix != ".npz":
            raise ValueError(f"the name of a saved plan must end in .npz, got {path.name!r}")
        header = {
            "format_version": FORMAT_VERSION,
            "spec": self.spec.to_json(),
            "node_counts": self.node_counts,
            "fallback": None if self.fallback is None else asdict(self.fallback),
        }
        buffer = io.BytesIO()
        np.savez_compressed(buffer, header=json.dumps(header), **self.weights._asdict())
        write_bytes(path, buffer.getvalue())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].item())
            if header["format_version"] > FORMAT_VERSION:
                raise ValueError(f"it has format version {header['format_version']}: upgrade sb3_pendulum to read it")
            weights = NodeWeights(*(arrays[name] for name in NodeWeights._fields))
        spec = PolicySpec.from_json(header["spec"])
        expected_shape = (3 + 3 * spec.require_rig().links, sum(header["node_counts"].values()))
        if weights.feedback.shape != expected_shape or not all(np.isfinite(array).all() for array in weights):
            raise ValueError(f"its weights are not finite, or its feedback is not of shape {expected_shape}")
        fallback = None if header["fallback"] is None else FallbackTuning.from_json(header["fallback"])
        return cls(spec, header["node_counts"], weights, fallback)
