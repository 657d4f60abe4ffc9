"""A policy's architecture as JSON data, from which it can be rebuilt without unpickling."""

from dataclasses import asdict
from typing import Any

from torch.nn import Tanh

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import MlpPolicy, ScaledNoisePolicy, Soap
from sb3_pendulum.recipes.features import LongChainFeatures, SwingupFeatures
from sb3_pendulum.recipes.tracking import TrackingNetwork
from sb3_pendulum.validation import validate_choices

EXTRACTORS = {"swingup": SwingupFeatures, "long_chain": LongChainFeatures, "tracking": TrackingNetwork}
#: All other keys of a config are arguments of its extractor.
_POLICY_KEYS = ("features", "net_arch", "noise_slope")


def get_policy_arguments(config: dict[str, Any], rig: Rig) -> tuple[type[MlpPolicy], dict[str, Any]]:
    """The policy class and the `policy_kwargs` for `config`."""
    validate_choices("kind of features", [config["features"]], ["observation", *EXTRACTORS])
    if config["features"] == "observation":
        return MlpPolicy, {"net_arch": config["net_arch"], "symlog_values": config.get("symlog_values", False)}
    extractor_kwargs = {key: value for key, value in config.items() if key not in _POLICY_KEYS}
    return ScaledNoisePolicy, {
        "net_arch": config["net_arch"],
        "noise_slope": config["noise_slope"],
        "features_extractor_class": EXTRACTORS[config["features"]],
        "features_extractor_kwargs": {"rig": asdict(rig), **extractor_kwargs},
        "optimizer_class": Soap,
    }


def get_policy_config(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `get_policy_arguments`. A class may be given as its `str`, as in the JSON of an SB3 zip."""
    names = {str(extractor): name for name, extractor in EXTRACTORS.items()}
    extractor = policy_kwargs.get("features_extractor_class")
    net_arch = policy_kwargs.get("net_arch") or [128, 128]
    if str(policy_kwargs.get("activation_fn", Tanh)) != str(Tanh) or (extractor and str(extractor) not in names):
        raise ValueError("its policy is not one of tanh layers on the observation or on this package's features")
    if extractor is None:
        critic_config = {"symlog_values": True} if policy_kwargs.get("symlog_values") else {}
        return {"features": "observation", "net_arch": net_arch, **critic_config}
    return {
        "features": names[str(extractor)],
        "net_arch": net_arch,
        "noise_slope": policy_kwargs["noise_slope"],
        **{key: value for key, value in policy_kwargs["features_extractor_kwargs"].items() if key != "rig"},
    }
