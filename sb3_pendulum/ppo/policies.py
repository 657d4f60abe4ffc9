"""SB3's actor-critic policies with the reference recipe's networks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    DiagGaussianDistribution,
    Distribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import is_vectorized_observation
from torch import nn

from sb3_pendulum.ppo.activations import Tanh
from sb3_pendulum.ppo.backprop import Backprop, TorchBackprop
from sb3_pendulum.ppo.distributions import ActionDistribution, Bernoulli, Categorical, Gaussian
from sb3_pendulum.ppo.numpy_backprop import NumpyBackprop
from sb3_pendulum.ppo.numpy_features import (
    Observations,
    create_feature_function,
    get_numpy_extractor,
    is_vector_space,
    map_observations,
)
from sb3_pendulum.ppo.numpy_mlp import ActorCritic, ArrayFunction, Network
from sb3_pendulum.ppo.symlog import SymlogHead
from sb3_pendulum.ppo.torch_internals import has_gradient_hooks

type RecurrentState = tuple[np.ndarray, ...] | None
type Predict = Callable[..., tuple[np.ndarray, RecurrentState]]


class MlpPolicy(ActorCriticPolicy):
    """SB3's `MlpPolicy`, by default with two 128 × 128 tanh networks.

    On the CPU, `predict` and `SeparateClipPPO` run it in NumPy, with the same results. Each call checks the conditions
    on the current modules. Images, gSDE, a custom features extractor or activation, any subclass, a module or parameter
    with a hook, and every other method use torch.

    Args:
        symlog_values: The critic predicts sign(v) log(1 + |v|) of the value v. All methods still return v.
    """

    noise_slope = 0.0

    def __init__(
        self,
        *args: Any,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        symlog_values: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("optimizer_class", th.optim.Adam) is th.optim.Adam and kwargs.get("optimizer_kwargs") is None:
            kwargs["optimizer_kwargs"] = {"eps": 1e-5, "fused": True}
        kwargs["net_arch"] = [128, 128] if net_arch is None else net_arch
        super().__init__(*args, **kwargs)
        if symlog_values:
            self.value_net = SymlogHead(self.value_net)

    @property
    def symlog_values(self) -> bool:
        return isinstance(self.value_net, SymlogHead)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "symlog_values": self.symlog_values}

    def create_numpy_actor(self) -> ArrayFunction:
        """Return a traceable function from one observation per column to the unclipped mean actions."""
        extract_features = get_numpy_extractor(self.pi_features_extractor)
        actor = self._create_numpy_network("policy_net", self.action_net)
        if (
            extract_features is None
            or actor is None
            or not all(type(activation) is Tanh for activation in actor.activations)
            or not (is_vector_space(self.observation_space) and is_vector_space(self.action_space))
            or type(self.action_dist) is not DiagGaussianDistribution
        ):
            raise ValueError("only a policy of tanh layers on this package's features can be run as a controller")
        return lambda observations: actor(extract_features(observations))

    def create_numpy_networks(self) -> ActorCritic | None:
        """Return NumPy networks that share memory with the current parameters, or None if torch is required."""
        actor = self._create_numpy_network("policy_net", self.action_net)
        critic = self._create_numpy_network("value_net", self.value_net)
        shares_extractor = self.features_extractor is self.pi_features_extractor is self.vf_features_extractor
        if actor is None or critic is None or not shares_extractor or list(self.features_extractor.parameters()):
            return None
        extract_features = create_feature_function(self.observation_space, self.features_extractor)
        distribution = self._create_numpy_distribution()
        if extract_features is None or distribution is None:
            return None
        return ActorCritic(extract_features, actor, critic, distribution)

    def create_backprop(self, buffer: RolloutBuffer) -> Backprop:
        """Return the fastest `Backprop` that is valid for this policy and the rollout in `buffer`."""
        needs_autograd = th.is_anomaly_enabled() or any(map(has_gradient_hooks, self.parameters()))
        has_default_sampling = getattr(buffer.get, "__func__", None) in (RolloutBuffer.get, DictRolloutBuffer.get)
        if has_default_sampling and not needs_autograd and (networks := self.create_numpy_networks()) is not None:
            # The two lists differ if a layer is frozen or shared.
            parameters = [*networks.actor.get_parameters(), *networks.critic.get_parameters()]
            parameters += networks.distribution.parameters
            trainable = [each for each in self.parameters() if each.requires_grad]
            if sorted(map(id, parameters)) == sorted(map(id, trainable)):
                self.zero_grad()
                return NumpyBackprop(buffer, networks)
        return TorchBackprop(self, buffer)

    def predict(
        self,
        observation: Observations,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, RecurrentState]:
        return (self._create_predictor() if deterministic else super().predict)(
            observation, state, episode_start, deterministic
        )

    def create_loop_predictor(self) -> Predict:
        """Return a `predict` that checks the modules only once. It is valid until a module is replaced or hooked."""
        return (
            self._create_predictor() if getattr(self.predict, "__func__", None) is MlpPolicy.predict else self.predict
        )

    def _create_predictor(self) -> Predict:
        actor = self._create_numpy_network("policy_net", self.action_net)
        predict_with_torch = super().predict
        if actor is None:
            return predict_with_torch
        observation_space = self.observation_space
        action_space = self.action_space
        extract_features = create_feature_function(observation_space, self.pi_features_extractor)
        distribution = self._create_numpy_distribution()
        if extract_features is None or distribution is None:
            return predict_with_torch
        if self.training:
            self.set_training_mode(False)
        observation_types = dict if isinstance(observation_space, spaces.Dict) else (np.ndarray, np.integer, int)

        def predict(
            observation: Observations, state: RecurrentState, episode_start: np.ndarray | None, deterministic: bool
        ) -> tuple[np.ndarray, RecurrentState]:
            # SB3 converts or rejects any other type, such as the tuple that Gymnasium's `reset` returns.
            if not deterministic or not isinstance(observation, observation_types):
                return predict_with_torch(observation, state, episode_start, deterministic)
            observation = map_observations(np.asarray, observation)
            batch_shape = (-1,) if _is_batch(observation, observation_space) else ()
            outputs = actor(extract_features(observation))
            actions = distribution.compute_modes(outputs).T.reshape(batch_shape + (action_space.shape or ()))
            if isinstance(action_space, spaces.Box):
                actions = np.minimum(np.maximum(actions, action_space.low), action_space.high)
            elif np.isnan(outputs).any():
                raise ValueError("the logits of the actions are NaN: check the observation for NaN and overflow")
            return actions, state

        return predict

    def _create_numpy_network(self, hidden_name: str, head: nn.Module) -> Network | None:
        """Return the submodule `hidden_name` of `mlp_extractor`, followed by `head`, or None if torch is required."""
        extractor = self.mlp_extractor
        is_known_policy = type(self) in (MlpPolicy, MultiInputPolicy, ScaledNoisePolicy)
        if not is_known_policy or type(extractor) not in (MlpExtractor, AsymmetricMlp):
            return None
        return Network.from_modules(getattr(extractor, hidden_name), head, self, extractor)

    def _create_numpy_distribution(self) -> ActionDistribution | None:
        distribution = self.action_dist
        if type(distribution) is DiagGaussianDistribution:
            return Gaussian(self.log_std, self.noise_slope)
        if type(distribution) is CategoricalDistribution:
            return Categorical((distribution.action_dim,))
        if type(distribution) is MultiCategoricalDistribution:
            return Categorical(tuple(distribution.action_dims))
        if type(distribution) is BernoulliDistribution:
            return Bernoulli(distribution.action_dims)
        return None


def _is_batch(observation: Any, space: spaces.Space) -> bool:
    """Return whether SB3 treats `observation` as a batch. It raises SB3's error for a wrong shape."""
    if isinstance(space, spaces.Dict):
        return any([is_vectorized_observation(entry, space[key]) for key, entry in observation.items()])  # noqa: C419
    return is_vectorized_observation(observation, space)


class AsymmetricMlp(MlpExtractor):
    """SB3's two networks, with the first `critic_only` features excluded from the actor's input."""

    def __init__(self, critic_only: int, feature_dim: int, *args: Any) -> None:
        super().__init__(feature_dim, *args)
        self.policy_net = MlpExtractor(feature_dim - critic_only, *args).policy_net
        self._critic_only_count = critic_only

    def forward_actor(self, features: th.Tensor) -> th.Tensor:
        return self.policy_net(features[:, self._critic_only_count :])


class ScaledNoisePolicy(MlpPolicy):
    """An `MlpPolicy` with state-dependent exploration noise.

    The log std is `log_std + noise_slope × the last feature`. If the features extractor has an attribute `critic_only`,
    that number of leading features is excluded from the actor's input.
    """

    def __init__(self, *args: Any, noise_slope: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if type(self.action_dist) is not DiagGaussianDistribution:
            raise ValueError(
                f"ScaledNoisePolicy requires a Box action space and use_sde=False, "
                f"got {self.action_space} and use_sde={self.use_sde}"
            )
        self.noise_slope = noise_slope

    def _build_mlp_extractor(self) -> None:
        if critic_only := getattr(self.features_extractor, "critic_only", 0):
            self.mlp_extractor = AsymmetricMlp(
                critic_only, self.features_dim, self.net_arch, self.activation_fn, self.device
            )
        else:
            super()._build_mlp_extractor()

    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        features = super(ActorCriticPolicy, self).extract_features(obs, self.pi_features_extractor)
        means = self.action_net(self.mlp_extractor.forward_actor(features))
        return self.action_dist.proba_distribution(means, self.log_std + self.noise_slope * features[:, -1:])

    def evaluate_actions(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return (
            actions.reshape(-1, *self.action_space.shape or ()),
            self.predict_values(obs),
            distribution.log_prob(actions),
        )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "noise_slope": self.noise_slope}


class MultiInputPolicy(MlpPolicy):
    """The same networks for Dict observations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"features_extractor_class": CombinedExtractor, **kwargs})
