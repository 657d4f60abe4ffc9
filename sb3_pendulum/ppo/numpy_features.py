"""SB3's preprocessing of observations and its features extractors, in NumPy."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_pendulum.ppo.numpy_mlp import ArrayFunction, FeatureFunction, is_unmodified

type Observations = np.ndarray | dict[str, np.ndarray]
#: An update holds the one-hot vectors of a whole rollout, so larger spaces use torch, which encodes each minibatch.
MAX_ONE_HOT_SIZE = 1024


def map_observations(function: Callable[[Any], np.ndarray], observations: Any) -> Observations:
    """Apply `function` to `observations`, or to each entry if they are of a Dict space."""
    if isinstance(observations, dict):
        return {key: function(entry) for key, entry in observations.items()}
    return function(observations)


def create_feature_function(space: spaces.Space, extractor: nn.Module) -> FeatureFunction | None:
    """Return the equivalent of `extractor` on observations of `space`, or None if the policy requires torch."""
    if isinstance(space, spaces.Dict):
        return _create_dict_encoder(space, extractor)
    encode = _create_encoder(space)
    if encode is None or _is_flattening(extractor):
        return encode
    # Any other extractor may be random or have state, so its features could not be reused throughout an update.
    extract = get_numpy_extractor(extractor)
    if extract is None or not is_vector_space(space):
        return None
    return lambda observations: extract(encode(observations)).astype(np.float32, copy=False)


def get_numpy_extractor(extractor: nn.Module) -> ArrayFunction | None:
    """Return the NumPy equivalent of `extractor`, for one observation per column, or None if it has none or a hook."""
    if _is_flattening(extractor):
        return lambda observations: observations
    is_supported = _has_numpy_method(cast(type, type(extractor))) and is_unmodified(extractor)
    return cast(ArrayFunction, extractor.compute_numpy_features) if is_supported else None


def is_vector_space(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1


def _is_flattening(extractor: nn.Module) -> bool:
    return type(extractor) is FlattenExtractor and is_unmodified(extractor, extractor.flatten)


@cache
def _has_numpy_method(extractor_class: type) -> bool:
    """Return whether the class that defines `forward` also defines its NumPy version. An inherited one may differ."""
    return "compute_numpy_features" in next(vars(base) for base in extractor_class.__mro__ if "forward" in vars(base))


def _create_encoder(space: spaces.Space) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the equivalent of SB3's `preprocess_obs` and a flattening, or None for an image or a large space."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        size = math.prod(space.shape)
        if is_image_space(space):
            return None
        return lambda observations: np.ascontiguousarray(observations.reshape(-1, size).T, np.float32)
    if isinstance(space, spaces.Discrete):
        category_counts = [int(space.n)]
    elif isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        category_counts = space.nvec.tolist()
    else:
        return None
    return partial(_encode_one_hot, category_counts) if sum(category_counts) <= MAX_ONE_HOT_SIZE else None


def _encode_one_hot(category_counts: list[int], observations: np.ndarray) -> np.ndarray:
    components = observations.reshape(-1, len(category_counts)).T.astype(np.intp)
    sample_count = components.shape[1]
    sample_indices = np.arange(sample_count)
    features = np.zeros((sum(category_counts), sample_count), np.float32)
    first_row = 0
    for categories, count in zip(components, category_counts, strict=True):
        # Unlike indexing, this rejects a negative category.
        flat_indices = np.ravel_multi_index((categories, sample_indices), (count, sample_count))
        features[first_row : first_row + count].put(flat_indices, 1)
        first_row += count
    return features


def _create_dict_encoder(space: spaces.Dict, extractor: nn.Module) -> FeatureFunction | None:
    if type(extractor) is not CombinedExtractor or not is_unmodified(extractor, *extractor.extractors.values()):
        return None
    encoders: dict[str, Any] = {
        key: _create_encoder(space[key]) if type(module) is nn.Flatten else None
        for key, module in extractor.extractors.items()
    }
    if None in encoders.values():
        return None
    return lambda observations: np.concatenate([encode(observations[key]) for key, encode in encoders.items()])
