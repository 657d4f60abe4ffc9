"""The calls that train a policy, and the choice of their recipe."""

import warnings
from contextlib import nullcontext
from typing import Any

from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.feasibility import require_feasible
from sb3_pendulum.model.rig import Rig, RigLike
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.base import Recipe
from sb3_pendulum.recipes.custom_reward import CustomRewardRecipe
from sb3_pendulum.recipes.fast import FastRecipe
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.planned import PlannedEquilibriaRecipe, PlannedRecipe
from sb3_pendulum.recipes.progress import Progress
from sb3_pendulum.recipes.progress_bar import open_progress_bar
from sb3_pendulum.recipes.reference import ReferenceRecipe
from sb3_pendulum.recipes.warm_start import count_network_links, create_warm_start, get_network_base, get_source_network
from sb3_pendulum.seeding import MAX_SEED
from sb3_pendulum.tasks.custom_reward import RewardFunction
from sb3_pendulum.validation import validate_integer

RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe for recipe in (FastRecipe, ReferenceRecipe, PlannedRecipe, PlannedEquilibriaRecipe)
}


def is_hardware(rig: Rig) -> bool:
    """Whether the rig has encoders, or a drive other than an ideal force."""
    return bool(rig.encoder_counts or getattr(rig, create_base_joint(rig).resolution_key) or rig.drive != "force")


def select_recipe(task: str, rig: Rig, steps: int | None, robust: bool, trial: bool, **changes: Any) -> Recipe:
    """The quickest recipe for this task and rig. It raises for a rig that cannot pass the `trial`."""
    if trial:
        require_feasible(rig)
    if (reward := changes.pop("reward", None)) is not None:
        if task == "equilibria":
            raise ValueError(
                "train_equilibria takes no reward, because it plans its moves and learns nothing from reward: "
                "give reward to the equilibria env, and train SeparateClipPPO on that"
            )
        return CustomRewardRecipe.for_reward(reward, rig, steps, robust, trial, **changes)
    if task == "equilibria":
        return PlannedEquilibriaRecipe.for_rig(rig, steps, robust, trial, **changes)
    recipe = FastRecipe if rig.links <= FastRecipe.tuned_links else PlannedRecipe
    return recipe.for_rig(rig, steps, robust, trial, **changes)


def train_swingup(
    links: int | None = None,
    seed: int = 0,
    *,
    rig: RigLike = None,
    robust: bool = False,
    trial: bool | None = None,
    steps: int | None = None,
    reward: RewardFunction | None = None,
    start_from: Predictor | None = None,
    callback: MaybeCallback = None,
    tensorboard_log: str | None = None,
    verbose: int = 0,
    progress_bar: bool = False,
    **changes: Any,
) -> SeparateClipPPO:
    """Train a swing-up policy until it is reliably solved. It warns if the budget runs out first.

    One to five links are learned from reward alone. Longer chains are planned, and so is a real rig on which
    learning stalls.

    Args:
        links: The number of links: by default the rig's, or 3 if no rig is given.
        seed: The same seed gives the same run on the same machine.
        rig: A `Rig`, a dict of its quantities or a TOML file.
        robust: Train on rigs that vary widely, and continue until the policy withstands the required disturbances.
        trial: Train for the controller of a real rig, until that passes the trial. By default this is so for a rig
            with encoders, or with an acceleration or voltage drive.
        steps: The budget, in steps of 10 ms.
        reward: `reward(state, action)` replaces the task's reward. It takes a `RewardState` and the actions of n envs,
            and returns n values. The policy is then never planned. It adds the settings `shaping`,
            `must_hold` and `reward_schedules`.
        start_from: A trained model or policy with as many links, such as `load_pretrained(2)`, to continue from.
        callback: SB3's. It is called once per training step of all envs, and returning False ends the training.
        tensorboard_log: SB3's.
        verbose: SB3's.
        progress_bar: Show the progress on stderr.
        **changes: Other values for fields of `FastRecipe`.

    Returns:
        An ordinary SB3 model on the plain task. Its `num_timesteps` counts steps of 10 ms, over all attempts.
    """
    source = None if start_from is None else get_source_network(start_from)
    if source is not None and rig is None:
        rig = Rig(count_network_links(source) if links is None else links, base=get_network_base(source))
    recipe = _resolve_recipe("swingup", links, seed, rig, steps, robust, trial, {**changes, "reward": reward})
    progress = Progress()
    model = None
    if source is not None:
        recipe, model = create_warm_start(recipe, source, seed, progress)
    return _run_recipe(recipe, seed, progress, model, Hooks(None, callback, verbose, tensorboard_log), progress_bar)


def train_equilibria(
    links: int | None = None,
    seed: int = 0,
    *,
    rig: RigLike = None,
    robust: bool = False,
    trial: bool | None = None,
    steps: int | None = None,
    callback: MaybeCallback = None,
    tensorboard_log: str | None = None,
    verbose: int = 0,
    progress_bar: bool = False,
    **changes: Any,
) -> SeparateClipPPO:
    """Train one policy for every move between equilibria. It takes `train_swingup`'s arguments, but no reward."""
    recipe = _resolve_recipe("equilibria", links, seed, rig, steps, robust, trial, changes)
    return _run_recipe(recipe, seed, Progress(), None, Hooks(None, callback, verbose, tensorboard_log), progress_bar)


def _resolve_recipe(
    task: str,
    links: int | None,
    seed: int,
    rig: RigLike,
    steps: int | None,
    robust: bool,
    trial: bool | None,
    changes: dict[str, Any],
) -> Recipe:
    validate_integer("seed", seed, 0, MAX_SEED)
    rig = Rig.asked_for(rig, links)
    recipe = select_recipe(task, rig, steps, robust, is_hardware(rig) if trial is None else trial, **changes)
    if (warning := recipe.get_warning()) is not None:
        warnings.warn(warning, stacklevel=3)
    return recipe


def _run_recipe(
    recipe: Recipe, seed: int, progress: Progress, model: SeparateClipPPO | None, hooks: Hooks, progress_bar: bool
) -> SeparateClipPPO:
    with open_progress_bar(recipe) if progress_bar else nullcontext() as show_progress:
        if show_progress is not None:
            hooks.report = lambda _, progress: show_progress(progress)
        model = recipe.train(int(seed), progress, model, hooks)
    if not progress.passed and not hooks.is_stopped:
        reason = "" if progress.failure is None else f": the best policy {progress.failure.message}"
        warnings.warn(f"training did not succeed within the budget of {recipe.steps:,} steps{reason}", stacklevel=3)
    return model
