"""`SeparateClipPPO`: its hyperparameters, its update and its training loop."""

import copy
import math
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from dataclasses import fields
from io import BufferedIOBase
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import explained_variance, update_learning_rate

from sb3_pendulum.migrations import migrate_ppo_attributes
from sb3_pendulum.ppo.backprop import GradientNorms, TorchBackprop
from sb3_pendulum.ppo.loss import compute_ppo_loss
from sb3_pendulum.ppo.policies import MlpPolicy, MultiInputPolicy, Predict, ScaledNoisePolicy
from sb3_pendulum.ppo.presets import PRESETS, Preset, supports_default_preset
from sb3_pendulum.ppo.rollouts import DEFAULT_ROLLOUT_SIZE, BatchedRollouts
from sb3_pendulum.ppo.schedules import FallingRate, SettlingRate  # Stored models import FallingRate from this module.
from sb3_pendulum.ppo.soap import Soap
from sb3_pendulum.ppo.threads import use_single_thread
from sb3_pendulum.ppo.torch_internals import create_fused_adam_step, has_step_hooks
from sb3_pendulum.validation import validate_choices, validate_float, validate_integer
from sb3_pendulum.vector_algorithm import read_stored_attributes

#: Below this number of parameters, the overhead of threads exceeds their gain in the matrix products.
MIN_MULTITHREAD_PARAMETER_COUNT = 200_000
#: As in SB3, an update stops when the approximate KL divergence exceeds this multiple of `target_kl`.
_KL_STOP_FACTOR = 1.5
#: The guard against division by zero in `torch.nn.utils.clip_grad_norm_`.
_NORM_EPSILON = 1e-6
#: The optimizer stores the number of env steps trained on, so `learn` keeps it and `set_parameters` copies it.
_STEP_COUNT_KEY = "env_step_count"


class SeparateClipPPO(BatchedRollouts, PPO):
    """PPO that clips the gradients of the policy loss and of the value loss separately.

    With large returns, the value gradient dominates the joint norm, so joint clipping scales each policy step down in
    proportion to the value error. Shared parameters, such as those of a features extractor, get the sum of the two
    clipped gradients.

    Arguments that are not listed have the same meaning as in SB3's `PPO`. `recipe` sets those that default to None.

    Args:
        env: A Gymnasium `VectorEnv`, an SB3 `VecEnv`, an env id or a single env.
        recipe: `"default"` is tuned for small MLPs on the CPU, and any other policy gets `"reference"` instead.
            That is the published recipe for `CartPoleSwingup-v0`. The attribute `selected_recipe` has the result.
        learning_rate: If omitted, it decays linearly to 0 over each call of `learn`, and in the default recipe later
            calls start lower. Schedules are evaluated at the start of each rollout, so the last update has a rate > 0.
        n_steps: Steps per env in a rollout. If omitted, they sum to 8192 over all envs, with at least 32 per env.
        max_grad_norm: The maximum norm of the policy gradient, including the log std and the entropy term.
        max_value_grad_norm: The maximum norm of the value gradient. If omitted, it is `max_grad_norm`.
        separate_clip: False clips the sum of both gradients to `max_grad_norm`, as SB3's `PPO` does.
        target_kl: An update stops before the step of a minibatch whose approximate KL exceeds 1.5 times this.
        reward_scale: Multiplies the rewards in the rollout buffer. Logs and callbacks get the unscaled rewards.
        critic_batch_size: The number of samples of each minibatch that the critic trains on. If omitted, all.
        value_threshold: The advantage in a state of value v is divided by max(1, |v| / value_threshold), so that
            states of large value do not dominate the update. `math.inf` disables this.
        min_std_ratio: An update does not reduce the std of Gaussian actions below this fraction of its initial value.
            The limit decays to 0 over the second half of training, and never increases the std. 0 disables it.
        device: `"auto"` is the CPU for `"MlpPolicy"`.
    """

    derived_attributes: ClassVar[dict[str, tuple[str, ...]]] = {
        **BatchedRollouts.derived_attributes,
        "n_steps": ("n_steps", "_default_n_steps"),
    }
    #: Settings that `load` applies once, for a model whose own are valid only for the env that it is training on.
    settings_on_load: dict[str, float | None] | None = None
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **PPO.policy_aliases,
        "MlpPolicy": MlpPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | VectorEnv | str,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        *,
        recipe: str = "default",
        ent_coef: float = 0.01,
        max_grad_norm: float = 0.5,
        max_value_grad_norm: float | None = None,
        separate_clip: bool = True,
        target_kl: float | None = 0.02,
        reward_scale: float | None = None,
        critic_batch_size: int | None = None,
        value_threshold: float | None = None,
        min_std_ratio: float | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        validate_choices("recipe", [recipe], PRESETS)
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            n_steps=DEFAULT_ROLLOUT_SIZE if n_steps is None else validate_integer("n_steps", n_steps, 1),
            # SB3 checks this against the rollout size. Every preset's batch size divides the default rollout.
            batch_size=PRESETS["reference"].batch_size
            if batch_size is None
            else validate_integer("batch_size", batch_size, 1),
            ent_coef=validate_float("ent_coef", ent_coef, -1e6, 1e6),
            max_grad_norm=_validate_positive("max_grad_norm", max_grad_norm),
            target_kl=None if target_kl is None else _validate_positive("target_kl", target_kl),
            device="cpu" if device == "auto" and policy in ("MlpPolicy", MlpPolicy, ScaledNoisePolicy) else device,
            _init_setup_model=False,
            **kwargs,
        )
        supports_default = self.env is not None and supports_default_preset(
            self.policy_class, self.policy_kwargs, self.observation_space, self.action_space, self.device
        )
        self.selected_recipe = recipe if supports_default else "reference"
        preset = PRESETS[self.selected_recipe]
        self.policy_kwargs = {**copy.deepcopy(preset.policy_kwargs), **self.policy_kwargs}
        if learning_rate is None:
            learning_rate = preset.learning_rate
        self.learning_rate = (
            learning_rate if callable(learning_rate) else validate_float("learning_rate", learning_rate, 0, 10)
        )
        if batch_size is None:
            self.batch_size = preset.batch_size
        self.n_epochs = preset.n_epochs if n_epochs is None else validate_integer("n_epochs", n_epochs, 1)
        self.gamma = preset.gamma if gamma is None else validate_float("gamma", gamma, 0, 1)
        self.gae_lambda = preset.gae_lambda if gae_lambda is None else validate_float("gae_lambda", gae_lambda, 0, 1)
        self.value_threshold = (
            preset.value_threshold
            if value_threshold is None
            else _validate_positive("value_threshold", value_threshold)
        )
        self.min_std_ratio = (
            preset.min_std_ratio if min_std_ratio is None else validate_float("min_std_ratio", min_std_ratio, 0, 1)
        )
        self.max_value_grad_norm = (
            None if max_value_grad_norm is None else _validate_positive("max_value_grad_norm", max_value_grad_norm)
        )
        self.reward_scale = None if reward_scale is None else _validate_positive("reward_scale", reward_scale)
        self.separate_clip = separate_clip
        self.critic_batch_size = (
            None if critic_batch_size is None else validate_integer("critic_batch_size", critic_batch_size, 1)
        )
        self._rate_factor = 1.0
        self._default_n_steps = self.n_steps if n_steps is None else None
        if _init_setup_model:
            if self.verbose >= 1:
                print(f"Using the {self.selected_recipe} recipe")
            self._setup_model()

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Self:
        """`VectorAlgorithm.load`. None keeps the stored value of a setting whose default depends on the recipe."""
        preset_names = {field.name for field in fields(Preset)}
        overrides = {name: value for name, value in kwargs.items() if value is not None or name not in preset_names}
        return super().load(*args, **overrides)

    def configure(self, **settings: Any) -> None:
        """Set new values for the constructor's numeric arguments. `n_steps=None` restores the default."""
        vars(self).update(settings)
        if "n_steps" in settings:
            self._default_n_steps = None
            self._update_default_n_steps()
        self._setup_lr_schedule()

    def create_loop_predictor(self) -> Predict:
        """Return the policy's `create_loop_predictor()`, or `self.predict` if that is overridden."""
        if isinstance(self.policy, MlpPolicy) and getattr(self.predict, "__func__", None) is PPO.predict:
            return self.policy.create_loop_predictor()
        return self.predict

    def _finish_load(self, path: str | Path | BufferedIOBase, given_names: set[str]) -> None:
        settings = migrate_ppo_attributes(read_stored_attributes(path))
        settings |= settings.pop("settings_on_load", None) or self.settings_on_load or {}
        self.configure(**{name: value for name, value in settings.items() if name not in given_names})
        self.settings_on_load = None

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """Measure progress at the start of the rollout, and for a `FallingRate` from the start of this call."""
        first_step = self._num_timesteps_at_start if isinstance(self.learning_rate, FallingRate) else 0
        completed_steps = max(num_timesteps - self.n_steps * self.n_envs - first_step, 0)
        super()._update_current_progress_remaining(completed_steps, total_timesteps - first_step)

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        step_count = max(total_timesteps, 1)
        earlier_step_count = self.policy.optimizer.param_groups[0].get(_STEP_COUNT_KEY, 0)
        self._rate_factor = math.sqrt(step_count / (step_count + earlier_step_count))
        return super()._setup_learn(total_timesteps, *args, **kwargs)

    def _update_learning_rate(self, optimizers: th.optim.Optimizer) -> None:  # type: ignore[override]
        factor = self._rate_factor if isinstance(self.learning_rate, SettlingRate) else 1.0
        learning_rate = factor * self.lr_schedule(self._current_progress_remaining)
        self.logger.record("train/learning_rate", learning_rate)
        update_learning_rate(optimizers, learning_rate)

    def train(self) -> None:
        """Update the policy on the rollout in the buffer."""
        self._sync_observation_space()
        policy = self.policy
        group = policy.optimizer.param_groups[0]
        group[_STEP_COUNT_KEY] = group.get(_STEP_COUNT_KEY, 0) + self.n_steps * self.n_envs
        policy.set_training_mode(True)
        self._update_learning_rate(policy.optimizer)
        clip_range = self.clip_range(self._current_progress_remaining)  # type: ignore[operator]
        clip_range_vf = self.clip_range_vf(self._current_progress_remaining) if callable(self.clip_range_vf) else None
        backprop = (
            policy.create_backprop(self.rollout_buffer)
            if isinstance(policy, MlpPolicy)
            else TorchBackprop(policy, self.rollout_buffer)
        )
        step_optimizer = create_optimizer_step(policy.optimizer)
        symlog_values = isinstance(policy, MlpPolicy) and policy.symlog_values
        min_log_std = self._compute_min_log_std()
        max_kl = math.inf if self.target_kl is None else _KL_STOP_FACTOR * self.target_kl

        batch_metrics = []
        gradient_norms = []
        for _ in range(self.n_epochs):
            self._n_updates += 1
            for outputs, targets in backprop.iterate_minibatches(self.batch_size, self.critic_batch_size):
                loss = compute_ppo_loss(
                    outputs,
                    targets,
                    clip_range,
                    clip_range_vf,
                    self.ent_coef,
                    self.vf_coef,
                    self.normalize_advantage,
                    symlog_values,
                )
                batch_metrics.append(loss.metrics)
                if kl_stop := loss.metrics["approx_kl"] > max_kl:
                    break
                gradient_norms.append(backprop.backward(loss))
                backprop.combine_gradients(*self._compute_clip_scales(gradient_norms[-1]))
                step_optimizer()
            if kl_stop:
                break
        if min_log_std is not None:
            policy.log_std.data.clamp_(min=min_log_std)
        self._record_update(
            batch_metrics, gradient_norms, clip_range=clip_range, clip_range_vf=clip_range_vf, kl_stop=int(kl_stop)
        )

    def _compute_min_log_std(self) -> th.Tensor | None:
        """Return the lower bound on the log std for the next update, or None if there is none."""
        ratio = self.min_std_ratio * min(1.0, 2 * self._current_progress_remaining)
        if ratio <= 0 or not isinstance(self.policy.action_dist, DiagGaussianDistribution):
            return None
        return self.policy.log_std.detach().clamp(max=self.policy.log_std_init + math.log(ratio))

    def _compute_clip_scales(self, norms: GradientNorms) -> tuple[float, float]:
        """Return the factors by which clipping scales the policy gradient and the value gradient."""
        if not math.isfinite(norms.joint):
            raise FloatingPointError(
                f"the gradient is not finite (norm={norms.joint}): check observations and rewards for NaN and overflow"
            )
        if not self.separate_clip:
            scale = _compute_clip_scale(norms.joint, self.max_grad_norm)
            return scale, scale
        return (
            _compute_clip_scale(norms.policy, self.max_grad_norm),
            _compute_clip_scale(norms.value, self.max_value_grad_norm or self.max_grad_norm),
        )

    def _record_update(
        self, batch_metrics: list[dict[str, float]], gradient_norms: list[GradientNorms], **extra_metrics: float | None
    ) -> None:
        metrics = {name: sum(batch[name] for batch in batch_metrics) / len(batch_metrics) for name in batch_metrics[0]}
        if gradient_norms:
            metrics["policy_grad_norm"], metrics["value_grad_norm"], _ = np.mean(gradient_norms, axis=0).tolist()
        metrics["explained_variance"] = explained_variance(
            self.rollout_buffer.values.flatten(), self.rollout_buffer.returns.flatten()
        )
        if hasattr(self.policy, "log_std"):
            metrics["std"] = self.policy.log_std.exp().mean().item()
        for name, value in {**metrics, **extra_metrics, "gradient_steps": len(gradient_norms)}.items():
            if value is not None:
                self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def iterate_updates(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "SeparateClipPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Generator[None, None, bool]:
        """Run the training loop of `learn`, which has the same arguments, and yield after each update.

        The generator ends when `num_timesteps` reaches its target or a callback returns False. Its return value is
        False in the second case. Between updates, the caller may set `num_timesteps` and call
        `configure(learning_rate=...)`. The thread limit stays in effect while the generator is suspended. Closing it
        early also calls `on_training_end` and restores the thread counts.
        """
        if self.env is None:
            raise ValueError("the model has no env: pass env to load, or call set_env")
        self._update_buffer()
        self._update_vectorized_env(callback, force_reset=reset_num_timesteps)
        self._sync_observation_space()
        with use_single_thread() if _is_small_policy(self.policy) else nullcontext():
            # Callbacks read `locals`, so the local variables are exactly those of SB3's `learn`.
            iteration = 0
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            continue_training = True
            with suppress(GeneratorExit):
                while self.num_timesteps < total_timesteps:
                    continue_training = self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps)
                    if not continue_training:
                        break
                    iteration += 1
                    self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                    if log_interval is not None and iteration % log_interval == 0:
                        self.dump_logs(iteration)
                    self.train()
                    yield
            callback.on_training_end()
        return continue_training

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "SeparateClipPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        for _ in self.iterate_updates(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        ):
            pass
        return self


def create_optimizer_step(optimizer: th.optim.Optimizer) -> Callable[[], object]:
    """Return the fastest equivalent of `optimizer.step`. It is valid for one update."""
    if "step" in vars(optimizer) or has_step_hooks(optimizer):
        return optimizer.step
    if type(optimizer) is Soap:
        return optimizer.create_step_function()
    return create_fused_adam_step(optimizer) or optimizer.step


def _is_small_policy(policy: BasePolicy) -> bool:
    return sum(parameter.numel() for parameter in policy.parameters()) < MIN_MULTITHREAD_PARAMETER_COUNT


def _validate_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or value != value:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def _compute_clip_scale(norm: float, max_norm: float) -> float:
    return min(1.0, max_norm / (norm + _NORM_EPSILON))
