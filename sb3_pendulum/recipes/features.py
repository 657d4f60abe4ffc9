"""The inputs of the fast recipe's networks. Stored models depend on these formulas, names and import paths."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_pendulum.control.policy import NeuralPolicy, Policy
from sb3_pendulum.model.modal_analysis import ModalAnalysis, compute_capturability, compute_energy
from sb3_pendulum.model.rig import STANDARD_GRAVITY, Rig
from sb3_pendulum.model.state import Array
from sb3_pendulum.ppo import MlpPolicy
from sb3_pendulum.tasks.observation import split_fields
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec

#: These gains give each feature a magnitude of about 1 during a swing.
_SIN_GAIN = 2
_RATE_GAIN = 1.4
_BEND_GAIN = 1.7
_BEND_RATE_GAIN = 0.7
_ENERGY_GAIN = 2.3
_MODE_GAIN = 1.4


class SwingupFeatures(BaseFeaturesExtractor):
    """The state, the bends between links, the energy, the unstable-mode coordinates and, last, the capturability.

    The actor does not get the rotation budget.

    Args:
        observation_space: The task's.
        rig: The fields of the `Rig`.
        force: The command, in the drive's unit, that scales the unstable-mode coordinates.
        sideways: Add each link's ω cos θ, which is the effect of the base's acceleration on that link's energy.
        informed: Prepend the last field of the observation, for the critic alone.
    """

    method = Method.LEARNED
    features_per_link = 7
    potential: th.Tensor
    kinetic: th.Tensor
    #: `ModalAnalysis.projection`.
    fall: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        rig: dict[str, Any],
        force: float,
        sideways: bool = False,
        informed: bool = False,
    ) -> None:
        parsed_rig = Rig(**rig)
        link_count = parsed_rig.links
        super().__init__(observation_space, (self.features_per_link + int(sideways) + int(informed)) * link_count + 1)
        self.critic_only = link_count if informed else 0
        self._has_horizontal_velocities = sideways
        # The observation is scaled for standard gravity.
        self._velocity_scale = math.sqrt(STANDARD_GRAVITY / parsed_rig.gravity)
        modes = ModalAnalysis(parsed_rig, force / parsed_rig.max_command)
        for name, values in (("potential", modes.potential), ("kinetic", modes.kinetic), ("fall", modes.projection)):
            self.register_buffer(name, th.tensor(values, dtype=th.float32))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self._compute_features(th, observations.T, self.potential, self.kinetic, self.fall).T

    def compute_numpy_features(self, observations: Array) -> Array:
        """`forward` for one observation per column. These small operations take a third of the time in NumPy."""
        return self._compute_features(np, observations, self.potential.numpy(), self.kinetic.numpy(), self.fall.numpy())

    def create_policy(self, spec: PolicySpec, network: MlpPolicy) -> Policy:
        return NeuralPolicy(spec, network.create_numpy_actor())

    def _compute_features(
        self, xp: ModuleType, observations: Array, potential: Array, kinetic: Array, projection: Array
    ) -> Array:
        x, v, cos, sin, rates, extra = split_fields(observations)
        if self._velocity_scale != 1:
            v, rates = self._velocity_scale * v, self._velocity_scale * rates
        rows = [extra] if self.critic_only else []
        rows += [x, v, cos, _SIN_GAIN * sin, _RATE_GAIN * rates]
        if self._has_horizontal_velocities:
            rows.append(rows[-1] * cos)
        if cos.shape[0] > 1:
            bend_sin = sin[1:] * cos[:-1] - cos[1:] * sin[:-1]
            bend_cos = cos[1:] * cos[:-1] + sin[1:] * sin[:-1]
            rows += [xp.tanh(_BEND_GAIN * bend_sin), bend_cos, _BEND_RATE_GAIN * (rates[1:] - rates[:-1])]
        rows.append(_ENERGY_GAIN * compute_energy(potential, kinetic, 1.0, cos, sin, rates))
        rows += self._compute_mode_features(xp, xp.amin(cos, 0), projection @ xp.concatenate([sin, rates]))
        return xp.concatenate(rows)

    def _compute_mode_features(self, xp: ModuleType, min_cos: Array, coordinates: Array) -> list[Array]:
        capturability = compute_capturability(min_cos, coordinates)
        return [_MODE_GAIN * capturability * coordinates, capturability[None]]


class LongChainFeatures(SwingupFeatures):
    """`SwingupFeatures`, and each unstable-mode coordinate on a logarithmic scale of its own.

    On a common scale, the largest coordinate of a long chain hides the others.
    """

    features_per_link = 8

    def _compute_mode_features(self, xp: ModuleType, min_cos: Array, coordinates: Array) -> list[Array]:
        logarithms = np.asinh(coordinates) if xp is np else _compute_asinh(coordinates)
        return [(0.5 + 0.5 * min_cos) ** 2 * logarithms, *super()._compute_mode_features(xp, min_cos, coordinates)]


def _compute_asinh(x: th.Tensor) -> th.Tensor:
    """Torch's TorchScript-based ONNX exporter has no asinh."""
    sign = 1 - 2 * (x < 0).to(x.dtype)
    return sign * th.log(sign * x + th.sqrt(x * x + 1))
