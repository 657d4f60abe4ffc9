"""Continuing from a trained policy, on another rig."""

from dataclasses import replace

import torch as th

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.model_inspection import require_link_count
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import MlpPolicy, SeparateClipPPO
from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.fast import FastRecipe
from sb3_pendulum.recipes.features import LongChainFeatures, SwingupFeatures
from sb3_pendulum.recipes.phases import compute_schedule_length
from sb3_pendulum.recipes.progress import Progress, TrainingState
from sb3_pendulum.tasks.observation import count_links

#: The fraction of the schedule that is skipped. Its noise and learning rate would erase what the policy has learned.
_SKIPPED_FRACTION = 0.3
_FEATURE_NAMES: dict[type, str] = {SwingupFeatures: "swingup", LongChainFeatures: "long_chain"}


def get_source_network(source: Predictor) -> MlpPolicy:
    """The network of `start_from`, which must be one from the fast recipe."""
    network = getattr(source, "policy", source)
    if not isinstance(network, MlpPolicy) or type(network.features_extractor) not in _FEATURE_NAMES:
        raise ValueError("start_from takes a swing-up policy of 1 to 5 links from train_swingup or load_pretrained")
    return network


def count_network_links(network: MlpPolicy) -> int:
    assert network.observation_space.shape is not None
    return count_links(network.observation_space.shape[0])


def get_network_base(network: MlpPolicy) -> str:
    """The base of the rig that the features of `network` are for."""
    return Rig(**network.features_extractor_kwargs["rig"]).base


def create_warm_start(
    recipe: Recipe, network: MlpPolicy, seed: int, progress: Progress
) -> tuple[FastRecipe, SeparateClipPPO]:
    """`recipe` with the architecture of `network`, and a model with its weights. The features follow the new rig."""
    require_link_count(count_network_links(network), recipe.rig.links)
    if not isinstance(recipe, FastRecipe):
        raise ValueError(f"start_from takes a policy of 1 to {FastRecipe.tuned_links} links, got {recipe.rig.links}")
    assert isinstance(network.net_arch, list)
    options = {name: network.features_extractor_kwargs.get(name, False) for name in ("sideways", "informed")}
    features = _FEATURE_NAMES[type(network.features_extractor)]
    recipe = replace(recipe, features=features, width=network.net_arch[0], **options)
    model = recipe.make_model(seed)
    with th.no_grad():
        for parameter, source_parameter in zip(model.policy.parameters(), network.parameters(), strict=True):
            parameter.copy_(source_parameter)
    skipped_steps = round(_SKIPPED_FRACTION * compute_schedule_length(recipe, progress.state))
    progress.state = TrainingState(training_step_count=skipped_steps)
    return recipe, model
