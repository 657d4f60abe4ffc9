"""Reading the file of a policy: an SB3 zip, shipped weights or a saved plan. Nothing here unpickles code."""

import json
import pickle
import zlib
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import torch as th

from sb3_pendulum.control.trajectory_library import TrajectoryLibrary
from sb3_pendulum.evaluation.model_inspection import require_link_count
from sb3_pendulum.evaluation.wrappers import count_stacked_frames
from sb3_pendulum.migrations import Json, read_policy_spec_data
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.ppo import MlpPolicy
from sb3_pendulum.recipes.policy_config import get_policy_arguments, get_policy_config
from sb3_pendulum.tasks import create_policy_space, observation
from sb3_pendulum.tasks.policy_spec import SPACE_ATTRIBUTE, Method, PolicySpec

#: The exceptions that reading a truncated or altered file raises.
CORRUPT_FILE_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    RuntimeError,
    EOFError,
    BadZipFile,
    pickle.UnpicklingError,
    zlib.error,
)
#: The packages whose policies can be rebuilt, with their default layer widths. None leaves them to `get_policy_config`.
_DEFAULT_NET_ARCHS = {"stable_baselines3": [64, 64], "sb3_pendulum": None}


def read_model_metadata(
    path: Path, links: int | None, rig: RigLike, require_certain_rig: bool
) -> tuple[Json, PolicySpec]:
    """Return the policy config and the spec of the SB3 zip `path`. The arguments are those of `StoredRun.open`.

    Next to each pickled attribute, SB3 stores a JSON description of it. Only those descriptions are read.
    """
    try:
        with ZipFile(path) as archive:
            attributes = json.loads(archive.read("data"))
        policy_config = _parse_policy_config(attributes)
        spec_data = attributes["observation_space"].get(SPACE_ATTRIBUTE) or read_policy_spec_data(attributes)
        spec = PolicySpec.from_json(spec_data) if spec_data else PolicySpec("swingup", None)
    except CORRUPT_FILE_ERRORS as error:
        raise ValueError(f"{path} cannot be read as a saved model of this package's tasks: {error}") from None
    is_rig_given = links is not None or rig is not None
    # Only `SeparateClipPPO` has this attribute. A stock model's spec may be out of date.
    if "separate_clip" not in attributes and spec.rig is not None and (is_rig_given or require_certain_rig):
        require_link_count(spec.rig.links, links)
        links = spec.rig.links
        if is_rig_given and rig is None:
            rig = Rig(links, base=spec.rig.base)
        spec = PolicySpec(spec.task, None)
    if spec.rig is None and not is_rig_given:
        raise ValueError(
            f"{path} does not record which rig it was last trained on: "
            "add --rig FILE, or --links N for the default rig (in Python, rig= or links=)"
        )
    if spec.rig is not None and rig is not None:
        raise ValueError(f"{path} records its rig: omit --rig")
    spec = replace(spec, rig=spec.rig or Rig.of(rig, links), method=get_method(policy_config))
    require_link_count(spec.require_rig().links, links)
    return policy_config, spec


def _parse_policy_config(attributes: Json) -> Json:
    """Return the policy config of a model with these `attributes`. Raise if its policy cannot be rebuilt."""
    if "clip_range" not in attributes or attributes["use_sde"]:
        raise ValueError("it is not a PPO model with plain Gaussian actions")
    if attributes["_last_original_obs"] is not None:
        raise ValueError("it was trained inside VecNormalize, whose statistics it does not contain")
    upper_bounds = np.array(attributes["observation_space"].get("high", "").strip("[]").split(), dtype=float)
    if (count_stacked_frames(upper_bounds) or 1) > 1:
        raise ValueError("it was trained inside VecFrameStack: score it with evaluate_swingup(model, env=…)")
    package = attributes["policy_class"]["__module__"].partition(".")[0]
    if package not in _DEFAULT_NET_ARCHS:
        raise ValueError(f"its policy is a class of {package}")
    policy_kwargs = attributes["policy_kwargs"]
    config = get_policy_config({"net_arch": _DEFAULT_NET_ARCHS[package], **policy_kwargs})
    # The extractor keeps the rig that it was created for, also after further training on another rig.
    return {**config, **policy_kwargs.get("features_extractor_kwargs", {})}


def get_method(policy_config: Json | None) -> Method:
    return Method.PLANNED if policy_config and policy_config["features"] == "tracking" else Method.LEARNED


def load_library(path: Path) -> TrajectoryLibrary:
    """Return the saved plan in `path`. Raise a `ValueError` that names `path` if the file is damaged."""
    try:
        # NumPy would report any other file as a pickle, and suggest unpickling it.
        if not is_zipfile(path):
            raise ValueError("it is not a complete .npz archive")
        return TrajectoryLibrary.load(path)
    except CORRUPT_FILE_ERRORS as error:
        raise ValueError(f"{path} cannot be read as a saved plan: {error}") from None


def build_network(policy_config: Json, spec: PolicySpec, weights_path: Path) -> MlpPolicy:
    """Return the SB3 policy of `policy_config`, with the weights of the SB3 zip or `.npz` file `weights_path`."""
    policy_class, policy_kwargs = get_policy_arguments(policy_config, spec.require_rig())
    # The constructor draws random weights, which must not advance the caller's random state.
    with th.random.fork_rng(devices=[]):
        network = policy_class(
            create_policy_space(spec), observation.create_action_space(), lambda _: 0, ortho_init=False, **policy_kwargs
        )
    weights = _read_weights(weights_path)
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise ValueError("the weights are not finite")
    # SB3's state dict lists a shared features extractor under three prefixes. Shipped weights contain it once.
    aliases = {
        prefix + name: tensor
        for prefix in ("pi_", "vf_")
        for name, tensor in weights.items()
        if name.startswith("features_extractor.")
    }
    network.load_state_dict({**aliases, **weights})
    return network


def _read_weights(path: Path) -> dict[str, th.Tensor]:
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {name: th.from_numpy(array) for name, array in arrays.items()}
    with ZipFile(path) as archive, archive.open("policy.pth") as file:
        return th.load(file, map_location="cpu", weights_only=True)
