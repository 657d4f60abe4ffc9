"""Reading the `PolicySpec` of a model in memory. It may be an SB3 model, an SB3 policy or any other `Predictor`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from gymnasium.spaces import Box, Space

from sb3_pendulum.control.policy import Policy
from sb3_pendulum.evaluation.wrappers import check_wrappers, count_wrapper_frames, list_env_chain
from sb3_pendulum.migrations import read_policy_spec_data
from sb3_pendulum.model.rig import MAX_LINKS, Rig, RigLike
from sb3_pendulum.tasks.observation import compute_observation_size
from sb3_pendulum.tasks.policy_spec import Method, PolicySpec
from sb3_pendulum.validation import validate_integer

_EVALUATOR_NAMES = {"swingup": "evaluate_swingup", "equilibria": "evaluate_equilibria"}


@runtime_checkable
class RecipeExtractor(Protocol):
    """The features extractor of a model that one of this package's recipes made."""

    method: Method

    def create_policy(self, spec: PolicySpec, network: Any) -> Policy:
        """`network`, which is the SB3 policy that contains this extractor, as a `Policy`."""


def get_recipe_extractor(model: object) -> RecipeExtractor | None:
    extractor = getattr(getattr(model, "policy", model), "features_extractor", None)
    return extractor if isinstance(extractor, RecipeExtractor) else None


def get_policy_spec(model: object, env: object = None) -> PolicySpec | None:
    """The spec of `model`, or None if it was not trained on one of this package's tasks as it is.

    The rigs of `env`, or else of an attached env, take precedence over the stored ones, which stock SB3 never updates.
    """
    spec = PolicySpec.from_space(getattr(model, "observation_space", None))
    if spec is None and (data := read_policy_spec_data(getattr(model, "__dict__", {}))):
        spec = PolicySpec.from_json(data)
    chain = list_env_chain(model, env)
    env_spec = PolicySpec.from_space(getattr(chain[0], "observation_space", None)) if chain else None
    if spec is None:
        spec = env_spec
    elif env_spec is not None and (env_spec.rig, env_spec.simulated_rig) != (spec.rig, spec.simulated_rig):
        spec = replace(env_spec, task=spec.task)
    # Further training copies the env's spec, which does not know the method.
    if spec is not None and (extractor := get_recipe_extractor(model)) is not None:
        spec = replace(spec, method=extractor.method)
    return spec


def require_policy_spec(model: object) -> PolicySpec:
    spec = get_policy_spec(model)
    if spec is None:
        raise ValueError("this policy has no stored rig: it was not trained on this package's env as it is")
    return spec


def resolve_rigs(
    model: object, task: str, links: int | None = None, rig: RigLike = None, env: object = None
) -> tuple[Rig, Rig]:
    """The nominal and the simulated rig for an evaluation of `model`. It raises if they are ambiguous.

    Args:
        model: Anything with SB3's `predict`.
        task: The task of the evaluation.
        links: For a model without a stored rig, this selects the default rig with that many links.
        rig: A dict changes the model's own rig. A `Rig` or a file replaces it.
        env: A `VecEnv` that counts as attached to `model`.
    """
    if not callable(getattr(model, "predict", None)):
        raise TypeError(f"model must have SB3's predict method, got {type(model).__name__}")
    check_wrappers(model, env)
    spec = get_policy_spec(model, env)
    if spec is not None and spec.task != task:
        raise ValueError(f"this policy is for the {spec.task} task: score it with {_EVALUATOR_NAMES[spec.task]}")
    if links is not None:
        validate_integer("links", links, 1, MAX_LINKS)
    if spec is not None and spec.rig is not None:
        require_link_count(spec.rig.links, links)
        nominal = simulated = spec.rig.changed_to(rig)
        if spec.simulated_rig is not None and isinstance(rig, Mapping | None):
            simulated = spec.simulated_rig.changed_to(rig)
    elif rig is not None or (spec is None and links is not None):
        nominal = simulated = Rig.of(rig, links)
    elif spec is not None:
        raise ValueError("this policy was trained on several rigs, so name the rig: rig=…")
    else:
        raise ValueError(
            "this policy was not trained on this package's env as it is, so name the rig: rig=…, "
            "or links=… for the default one"
        )
    expected_shape = (compute_observation_size(nominal.links) * count_wrapper_frames(model, env),)
    shape = getattr(getattr(model, "observation_space", None), "shape", None)
    if shape not in (None, expected_shape):
        raise ValueError(
            f"this policy takes observations of shape {shape}, but {nominal.links} links give {expected_shape}"
        )
    action_space = getattr(model, "action_space", None)
    if isinstance(action_space, Space) and not _is_task_action_space(action_space):
        raise ValueError(f"this policy's action space is {action_space}, but the task takes one action from -1 to 1")
    return nominal, simulated


def _is_task_action_space(space: Space) -> bool:
    return isinstance(space, Box) and space.low.tolist() == [-1] and space.high.tolist() == [1]


def require_link_count(policy_link_count: int, requested_link_count: int | None) -> None:
    if requested_link_count not in (None, policy_link_count):
        raise ValueError(
            f"this policy is for {policy_link_count} links, not {requested_link_count}: use links={policy_link_count}"
        )
