"""The values that `SeparateClipPPO` uses for arguments that are omitted."""

from dataclasses import dataclass
from typing import Any

import torch as th
from gymnasium import spaces

from sb3_pendulum.ppo.policies import MlpPolicy
from sb3_pendulum.ppo.schedules import FallingRate, SettlingRate
from sb3_pendulum.ppo.soap import Soap

#: The cost of a SOAP step is cubic in the layer size, so policies with more inputs, outputs or units use Adam.
MAX_SOAP_INPUT_COUNT = 512
MAX_SOAP_WIDTH = 256


@dataclass(frozen=True)
class Preset:
    """Defaults for the constructor arguments of the same names."""

    learning_rate: FallingRate
    batch_size: int
    n_epochs: int
    gamma: float
    gae_lambda: float
    value_threshold: float
    min_std_ratio: float
    policy_kwargs: dict[str, Any]


PRESETS = {
    "default": Preset(
        learning_rate=SettlingRate(4e-3, 0.0, 1.0),
        batch_size=1024,
        n_epochs=3,
        gamma=0.998,
        gae_lambda=0.99,
        value_threshold=20.0,
        min_std_ratio=0.6,
        policy_kwargs={"net_arch": [64, 64], "optimizer_class": Soap, "symlog_values": True},
    ),
    "reference": Preset(
        learning_rate=FallingRate(3e-4, 0.0, 1.0),
        batch_size=512,
        n_epochs=10,
        gamma=0.999,
        gae_lambda=0.98,
        value_threshold=float("inf"),
        min_std_ratio=0.0,
        policy_kwargs={},
    ),
}


def supports_default_preset(
    policy_class: type,
    policy_kwargs: dict[str, Any],
    observation_space: spaces.Space,
    action_space: spaces.Space,
    device: th.device,
) -> bool:
    """Return whether the policy is a small `MlpPolicy` on the CPU, which SOAP can train."""
    if policy_class is not MlpPolicy or device.type != "cpu":
        return False
    has_custom_optimizer = "optimizer_class" in policy_kwargs or "optimizer_kwargs" in policy_kwargs
    if has_custom_optimizer and policy_kwargs.get("optimizer_class") is not Soap:
        return False
    if (
        "features_extractor_class" in policy_kwargs
        or spaces.flatdim(observation_space) > MAX_SOAP_INPUT_COUNT
        or spaces.flatdim(action_space) > MAX_SOAP_WIDTH
    ):
        return False
    net_arch = policy_kwargs.get("net_arch") or []
    networks = net_arch.values() if isinstance(net_arch, dict) else [net_arch]
    return all(isinstance(width, int) and width <= MAX_SOAP_WIDTH for widths in networks for width in widths)
