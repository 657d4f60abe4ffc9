"""The model that the fast recipe trains."""

import math
from typing import Any

from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.ppo.threads import use_single_thread
from sb3_pendulum.recipes.policy_config import get_policy_arguments
from sb3_pendulum.recipes.settings import FastSettings
from sb3_pendulum.tasks.continuation import compute_continuation_settings


@use_single_thread()  # otherwise the rounding of the initial weights, and so the whole run, depends on the thread count
def create_training_model(settings: FastSettings, seed: int) -> SeparateClipPPO:
    config = {
        "features": settings.features,
        "net_arch": [settings.width] * 2,
        "noise_slope": -settings.quiet,
        "force": settings.force,
        "sideways": settings.sideways,
        "informed": settings.informed,
    }
    policy_class, policy_kwargs = get_policy_arguments(config, settings.rig)
    model = SeparateClipPPO(
        policy_class,
        settings.make_env(),
        recipe="reference",
        ent_coef=0.0,
        policy_kwargs=policy_kwargs,
        seed=seed,
        **_get_ppo_arguments(settings),
    )
    # SB3's gain of √2 saturates tanh on these features.
    for parameter in model.policy.mlp_extractor.parameters():
        parameter.data /= math.sqrt(2)
    multipliers = [settings.critic_pace if "value_net" in name else 1.0 for name, _ in model.policy.named_parameters()]
    model.policy.optimizer.param_groups[0]["paces"] = multipliers
    model.settings_on_load = compute_continuation_settings(settings.rig)
    return model


def reconfigure_model(settings: FastSettings, model: SeparateClipPPO, seed: int) -> None:
    """Prepare a model that was loaded, or trained in another phase, for training with `settings`."""
    if model.env is not None:
        model.env.close()
    model.set_env(settings.make_env())
    model.set_random_seed(seed)
    model.configure(**_get_ppo_arguments(settings))
    model.settings_on_load = compute_continuation_settings(settings.rig)


def apply_schedule(settings: FastSettings, model: SeparateClipPPO, fraction: float) -> None:
    """Set the learning rate and the noise for this `fraction` of the schedule."""
    model.configure(learning_rate=settings.learning_rate * (1 - min(fraction, 1) * (1 - 1 / settings.rate_fall)))
    settings.set_noise(model, fraction)


def _get_ppo_arguments(settings: FastSettings) -> dict[str, Any]:
    names = ("learning_rate", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "target_kl")
    return {
        **{name: getattr(settings, name) for name in names},
        "reward_scale": None,
        "critic_batch_size": max(1, round(settings.critic_share * settings.batch_size)),
    }
