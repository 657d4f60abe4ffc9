"""The NumPy path of PPO on every space and activation, compared with SB3's PPO, which uses autograd."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from test_ppo_update import SETTINGS, collect_rollout, get_weights
from torch import nn

from sb3_pendulum import SeparateClipPPO
from sb3_pendulum.ppo.backprop import TorchBackprop
from sb3_pendulum.ppo.numpy_backprop import NumpyBackprop

VECTOR = spaces.Box(-2, 2, (3,))
DICT = spaces.Dict(
    speed=spaces.Box(-2, 2, (2, 2), np.float64),
    gear=spaces.Discrete(3),
    lights=spaces.MultiBinary(2),
    cell=spaces.MultiDiscrete([2, 3]),
)
ACTION_SPACES = [
    spaces.Box(-0.3, 0.3, (2, 3)),
    spaces.Box(-1, 1, (7,)),
    spaces.Discrete(1),
    spaces.Discrete(5),
    spaces.MultiDiscrete([3, 3]),
    spaces.MultiDiscrete([2, 5, 1, 3]),
    spaces.MultiBinary(4),
]
OBSERVATION_SPACES = [
    spaces.Discrete(9),
    spaces.MultiDiscrete([2, 4]),
    spaces.MultiBinary((2, 3)),
    spaces.Box(0, 9, (2, 3), np.uint8),
    DICT,
]
ACTIVATIONS = [nn.ReLU, nn.CELU, nn.ELU, nn.GELU, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU, nn.Mish, nn.ReLU6, nn.SELU]
ACTIVATIONS += [nn.SiLU, nn.Sigmoid, nn.Softplus, lambda: nn.LeakyReLU(0.3), lambda: nn.GELU("tanh")]
CASES = [
    *({"action_space": space} for space in ACTION_SPACES),
    *({"observation_space": space} for space in OBSERVATION_SPACES),
    *({"activation_fn": activation} for activation in ACTIVATIONS),
    *({"net_arch": widths} for widths in ([], [5], [8, 16, 4, 8], {"pi": [4], "vf": [8, 8]})),
    {"normalize": True},
    {"normalize": True, "observation_space": spaces.Dict(a=VECTOR, b=VECTOR)},
    {"env_count": 1, "observation_space": DICT},
]


def format_case(case):
    return " ".join(getattr(value, "__name__", str(value)) for value in case.values())


class RandomEnv(gym.Env):
    """Its observations are random, and its episodes end by termination and by truncation."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, end = self.np_random.uniform(size=2)
        return self.observation_space.sample(), reward + np.sum(action), end < 0.1, end > 0.9, {}


def create_model(
    algorithm, observation_space=VECTOR, action_space=ACTION_SPACES[3], normalize=False, env_count=3, **policy_kwargs
):
    env = make_vec_env(lambda: RandomEnv(observation_space, action_space), env_count, seed=0)
    model = algorithm(
        "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy",
        VecNormalize(env) if normalize else env,
        # With SGD, the change of the weights is proportional to the gradient.
        policy_kwargs={"net_arch": [16, 16], "optimizer_class": th.optim.SGD, **policy_kwargs},
        **{**SETTINGS, "n_steps": 16, "batch_size": 16, "n_epochs": 2, "ent_coef": 0.3, "learning_rate": 0.3},
        **({} if algorithm is PPO else {"separate_clip": False}),
    )
    # The initial action distribution is nearly uniform, where the entropy has no gradient.
    model.policy.action_net.weight.data *= 100
    return model


@pytest.mark.parametrize("case", CASES, ids=format_case)
def test_numpy_rollout_update_and_predict_match_sb3(case):
    stock, model = (collect_rollout(create_model(algorithm, **case)) for algorithm in (PPO, SeparateClipPPO))
    assert type(model.policy.create_backprop(model.rollout_buffer)) is NumpyBackprop
    for name in ("observations", "actions", "rewards", "values", "log_probs", "advantages", "returns"):
        buffers = model.rollout_buffer, stock.rollout_buffer
        th.testing.assert_close(*(getattr(buffer, name) for buffer in buffers), rtol=1e-4, atol=1e-4)

    initial_weights = get_weights(stock)
    for each in (stock, model):
        np.random.seed(0)
        each.train()
    assert (get_weights(stock) - initial_weights).abs().max() > 0.01
    th.testing.assert_close(get_weights(model), get_weights(stock), rtol=0, atol=1e-5)
    for name in ("train/entropy_loss", "train/value_loss"):
        assert model.logger.name_to_value[name] == pytest.approx(stock.logger.name_to_value[name], rel=1e-4, abs=1e-6)

    for observation in (model.env.reset(), model.observation_space.sample()):
        expected = ActorCriticPolicy.predict(model.policy, observation, deterministic=True)[0]
        actual = model.predict(observation, deterministic=True)[0]
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


class DropoutExtractor(FlattenExtractor):
    def forward(self, observations):
        return nn.functional.dropout(observations, training=self.training)


class StepReader(BaseCallback):
    def _on_step(self):
        return self.locals["log_probs"].shape == (3,)


@pytest.mark.parametrize("action_space", ACTION_SPACES, ids=str)
def test_callback_that_reads_steps_does_not_change_training(action_space):
    models = [
        create_model(SeparateClipPPO, DICT, action_space).learn(96, callback) for callback in (None, StepReader())
    ]
    assert th.equal(*map(get_weights, models))


@pytest.mark.parametrize("action_space", [spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(3)], ids=str)
def test_update_is_finite_with_saturated_logits(action_space):
    model = create_model(SeparateClipPPO, action_space=action_space)
    model.policy.action_net.weight.data *= 1e4
    with np.errstate(over="raise", divide="raise", invalid="raise"):
        assert get_weights(model.learn(48)).isfinite().all()


@pytest.mark.parametrize(
    "case",
    [
        {"features_extractor_class": DropoutExtractor},
        {"activation_fn": nn.PReLU},
        {"activation_fn": nn.Softsign},
        {"activation_fn": lambda: nn.ELU(inplace=True)},
        {"observation_space": spaces.Box(0, 255, (1, 4, 4), np.uint8)},
        {"observation_space": spaces.Discrete(1025)},
    ],
    ids=format_case,
)
def test_unsupported_policy_trains_with_autograd(case):
    model = create_model(SeparateClipPPO, **case).learn(48)
    assert type(model.policy.create_backprop(model.rollout_buffer)) is TorchBackprop


@pytest.mark.parametrize("observation", [-1, 9])
def test_predict_rejects_category_outside_space(observation):
    with pytest.raises(ValueError, match="invalid entry"):
        create_model(SeparateClipPPO, spaces.Discrete(9)).predict(observation, deterministic=True)


@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.MultiBinary(2)], ids=str)
def test_predict_rejects_nan_observation(action_space):
    model = create_model(SeparateClipPPO, action_space=action_space)
    with pytest.raises(ValueError, match="NaN"):
        model.predict(np.array([np.nan, 0, 0]), deterministic=True)


def test_predict_treats_dict_with_one_batched_entry_as_batch():
    model = create_model(SeparateClipPPO, spaces.Dict(a=VECTOR, b=spaces.Discrete(4)))
    observation = {"a": np.ones(3), "b": np.array([1])}
    expected = ActorCriticPolicy.predict(model.policy, observation, deterministic=True)[0]
    np.testing.assert_array_equal(model.predict(observation, deterministic=True)[0], expected, strict=True)


def test_overridden_advantage_method_is_called():
    class ConstantAdvantageBuffer(RolloutBuffer):
        def compute_returns_and_advantage(self, last_values, dones):
            self.advantages[:] = 7

    model = SeparateClipPPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=ConstantAdvantageBuffer, **SETTINGS)
    assert (collect_rollout(model).rollout_buffer.advantages == 7).all()
