"""`TrajectoryTracker` as an SB3 features extractor. Stored models contain this import path and these names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_pendulum.control.policy import NeuralPolicy, Policy
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.control.trajectory_library import FallbackTuning, NodeWeights, TrajectoryLibrary
from sb3_pendulum.migrations import FORMAT_2_FALLBACK
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import Array
from sb3_pendulum.ppo import MlpPolicy
from sb3_pendulum.recipes.torch_dispatch import TorchArray
from sb3_pendulum.tasks.observation import compute_scale, decode_state
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec

#: The only key of `experts` in a swing-up policy.
SWINGUP_KEY = ""


class TrackingNetwork(BaseFeaturesExtractor):
    """Its one feature is the tracker's action. Its buffers `errors`, `offsets` and `actions` are the `NodeWeights`.

    Args:
        observation_space: The task's.
        rig: The fields of the `Rig`.
        experts: The number of nodes for each goal.
        fallback: The fields of the `FallbackTuning`.
    """

    method = Method.PLANNED
    errors: th.Tensor
    offsets: th.Tensor
    actions: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        rig: dict[str, Any],
        experts: Mapping[str, int],
        fallback: dict[str, Any] = FORMAT_2_FALLBACK,
    ) -> None:
        super().__init__(observation_space, features_dim=1)
        spec = PolicySpec("swingup" if SWINGUP_KEY in experts else "equilibria", Rig(**rig), method=self.method)
        link_count = spec.require_rig().links
        node_counts = {goal or "U" * link_count: count for goal, count in experts.items()}
        node_count = sum(experts.values())
        feature_count = 3 + 3 * link_count
        self.register_buffer("errors", th.zeros(2 + 2 * link_count, node_count, feature_count))
        self.register_buffer("offsets", th.zeros(node_count, feature_count))
        self.register_buffer("actions", th.zeros(feature_count, node_count))
        self._scale = compute_scale(spec.require_rig())
        # The buffers may be replaced, so each call passes the current weights to this tracker.
        library = TrajectoryLibrary(
            spec, node_counts, NodeWeights(None, None, None), FallbackTuning.from_json(fallback)
        )
        self._tracker = TrajectoryTracker(library)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        weights = NodeWeights(*map(TorchArray, self.buffers()))
        return self._compute_action(TorchArray(observations.T), weights).tensor.T

    def compute_numpy_features(self, observations: Array) -> Array:
        """`forward` for one observation per column."""
        return self._compute_action(observations, self._get_numpy_weights())

    def create_policy(self, spec: PolicySpec, network: MlpPolicy) -> Policy:
        """The tracker itself, unless further learning has changed the actor or the rig."""
        library = self._tracker.library
        actor_parameters = [parameter.item() for parameter in network.action_net.parameters()]
        if actor_parameters != [1, 0] or spec.rig != library.spec.rig:
            return NeuralPolicy(spec, network.create_numpy_actor(), is_global=True)
        return TrajectoryTracker(replace(library, spec=spec, weights=self._get_numpy_weights()))

    def _get_numpy_weights(self) -> NodeWeights:
        return NodeWeights(self.errors.numpy(), self.offsets.numpy(), self.actions.numpy())

    def _compute_action(self, observations: Array, weights: NodeWeights) -> Array:
        state, goal = decode_state(observations, self._scale)
        return self._tracker.compute_nearest_action(state, goal if self._tracker.spec.has_goal else None, weights)
