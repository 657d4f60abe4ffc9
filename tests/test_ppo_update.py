"""The PPO update and the rollout, compared with SB3's PPO and with autograd."""

import copy
import math
import subprocess
import sys
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import open_onnx_session
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sb3_pendulum import ENV_ID, Rig, SeparateClipPPO, load_pretrained
from sb3_pendulum.ppo import Soap, torch_internals
from sb3_pendulum.ppo.backprop import TorchBackprop
from sb3_pendulum.ppo.loss import Outputs, Targets, compute_ppo_loss
from sb3_pendulum.ppo.numpy_backprop import NumpyBackprop
from sb3_pendulum.ppo.ppo import create_optimizer_step
from sb3_pendulum.recipes.fast import FastRecipe

SETTINGS = {"learning_rate": 1e-3, "n_steps": 64, "batch_size": 32, "n_epochs": 3, "gamma": 0.99, "gae_lambda": 0.9}
SETTINGS |= {"ent_coef": 0.01, "target_kl": None, "seed": 0}


class TrainableExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = th.nn.Linear(space.shape[0], 8)

    def forward(self, observations):
        return self.layer(observations).tanh()


def wrap_dict_observation(env):
    space = gym.spaces.Dict({"all": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda observation: {"all": observation}, space)


def collect_rollout(model):
    callback = model._setup_learn(1000)[1]
    th.manual_seed(1)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model


def get_weights(model, name_filter=""):
    return th.cat(
        [parameter.detach().flatten() for name, parameter in model.policy.named_parameters() if name_filter in name]
    )


def run_update(model, name_filter=""):
    before = get_weights(model, name_filter)
    np.random.seed(0)
    model.train()
    return get_weights(model, name_filter) - before


CASES = {
    "box": ("Pendulum-v1", {}),
    "four actions": ("Swimmer-v5", {}),
    "discrete": ("CartPole-v1", {}),
    "value clip": ("Pendulum-v1", {"clip_range_vf": 0.05, "clip_range": 0.01, "normalize_advantage": False}),
    "kl stop": ("Pendulum-v1", {"target_kl": 1e-4}),
    "sde": ("Pendulum-v1", {"use_sde": True, "sde_sample_freq": 8}),
    "squashed": ("Pendulum-v1", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "shared": ("Pendulum-v1", {"policy_kwargs": {"features_extractor_class": TrainableExtractor}}),
    "dict": ("Pendulum-v1", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_update_matches_sb3_with_joint_clipping(case):
    task, settings = CASES[case]
    settings = {**SETTINGS, **settings, "policy_kwargs": {"net_arch": [32, 32], **settings.get("policy_kwargs", {})}}
    models = []
    for algorithm, extra_kwargs in ((PPO, {}), (SeparateClipPPO, {"separate_clip": False, "recipe": "reference"})):
        env = make_vec_env(
            lambda: gym.make(task, max_episode_steps=20),
            2,
            wrapper_class=wrap_dict_observation if case == "dict" else None,
        )
        models.append(
            collect_rollout(
                algorithm("MultiInputPolicy" if case == "dict" else "MlpPolicy", env, **settings, **extra_kwargs)
            )
        )
    stock, actual_model = models
    for name in ("actions", "rewards", "values", "log_probs", "advantages"):
        np.testing.assert_allclose(
            getattr(actual_model.rollout_buffer, name), getattr(stock.rollout_buffer, name), 1e-4, 1e-4
        )
    actual_model.rollout_buffer = copy.deepcopy(stock.rollout_buffer)
    expected = run_update(stock)
    assert expected.abs().max() > 5e-4
    th.testing.assert_close(run_update(actual_model), expected, rtol=0, atol=3e-6)
    for name in ("value_loss", "entropy_loss", "clip_fraction", "n_updates"):
        assert actual_model.logger.name_to_value[f"train/{name}"] == pytest.approx(
            stock.logger.name_to_value[f"train/{name}"], 1e-3
        )


@pytest.mark.parametrize("policy", ["MlpPolicy", ActorCriticPolicy])
@pytest.mark.parametrize("separate", [True, False])
def test_policy_update_depends_on_value_scale_only_with_joint_clipping(policy, separate):
    steps = []
    for scale in (1, 1000):
        model = collect_rollout(
            SeparateClipPPO(policy, "Pendulum-v1", recipe="reference", separate_clip=separate, **SETTINGS)
        )
        model.rollout_buffer.returns *= scale
        steps.append(run_update(model, "policy_net"))
    assert steps[0].any()
    if separate:
        assert th.equal(*steps)
    else:
        assert steps[1].norm() < steps[0].norm() / 2


def test_shared_extractor_gets_sum_of_clipped_gradients():
    kwargs = {"features_extractor_class": TrainableExtractor, "optimizer_class": th.optim.SGD}
    settings = {**SETTINGS, "batch_size": 64, "n_epochs": 1, "learning_rate": 1.0, "ent_coef": 0}
    model = SeparateClipPPO(
        "MlpPolicy", "Pendulum-v1", max_grad_norm=0.01, max_value_grad_norm=0.03, policy_kwargs=kwargs, **settings
    )
    batch = next(collect_rollout(model).rollout_buffer.get())
    values, log_probs, _ = model.policy.evaluate_actions(batch.observations, batch.actions)
    advantages = (batch.advantages - batch.advantages.mean()) / batch.advantages.std()
    losses = {
        "policy": -(advantages * log_probs).mean(),
        "value": 0.5 * (values.flatten() - batch.returns).square().mean(),
    }
    parameters = list(model.policy.parameters())
    policy, value = (
        th.nn.utils.parameters_to_vector(th.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True))
        for loss in losses.values()
    )
    th.testing.assert_close(
        run_update(model), -0.01 * policy / policy.norm() - 0.03 * value / value.norm(), rtol=0, atol=1e-6
    )
    logged = [model.logger.name_to_value[f"train/{side}_grad_norm"] for side in losses]
    assert logged == pytest.approx([policy.norm().item(), value.norm().item()], rel=1e-4)


@pytest.mark.parametrize(("shift", "expects_step"), [(0.2350, True), (0.2360, False)])
def test_update_stops_above_kl_limit(shift, expects_step):
    # The approximate KL is exp(shift) - 1 - shift, and the limit is 1.5 * 0.02 = 0.03.
    model = collect_rollout(SeparateClipPPO("MlpPolicy", "Pendulum-v1", n_steps=64, batch_size=64, n_epochs=1, seed=0))
    model.rollout_buffer.log_probs -= shift
    step = run_update(model, "value_net" if expects_step else "")
    assert step.any() == expects_step


@pytest.mark.parametrize(("recipe", "bias"), [("reference", 100), ("default", math.log(101))])
def test_collect_rollouts_bootstraps_only_truncated_episodes(recipe, bias):
    env = gym.make_vec(ENV_ID, 2, max_episode_steps=1)
    model = SeparateClipPPO("MlpPolicy", env, n_steps=1, batch_size=2, gamma=0.9, recipe=recipe)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(bias)
    model.env.set_options([{"state": [0, np.pi, 0, 0]}, {"state": [2.35, np.pi, 0, 0]}])
    assert collect_rollout(model).rollout_buffer.rewards[0] == pytest.approx([90, -1], abs=1e-3)


@pytest.mark.parametrize("informed", [False, True])
def test_numpy_backprop_matches_autograd_with_features_and_scaled_noise(informed):
    model = collect_rollout(
        FastRecipe.for_rig(Rig(2), num_envs=32, batch_size=512, informed=informed).make_model(seed=0)
    )
    for parameter in model.policy.parameters():
        parameter.data += 0.02 * th.randn_like(parameter)
    results = []
    for create_backprop, expected_class in (
        (type(model.policy).create_backprop, NumpyBackprop),
        (TorchBackprop, TorchBackprop),
    ):
        np.random.seed(0)
        backprop = create_backprop(model.policy, model.rollout_buffer)
        assert type(backprop) is expected_class
        outputs, batch = next(backprop.iterate_minibatches(200, 150 if informed else None))
        norms = backprop.backward(compute_ppo_loss(outputs, batch, 0.2, None, 0.1, 0.5, True))
        backprop.combine_gradients(0.7, 0.3)
        results.append([*map(th.tensor, (*outputs, norms)), *(each.grad.clone() for each in model.policy.parameters())])
    th.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    observations = next(model.rollout_buffer.get(200)).observations
    numpy_actions = model.policy.predict(observations.numpy(), deterministic=True)[0]
    torch_actions = model.policy(observations, deterministic=True)[0].detach().clip(-1, 1)
    th.testing.assert_close(th.tensor(numpy_actions), torch_actions, rtol=1e-4, atol=1e-5)


def test_value_loss_averages_over_critic_batch():
    values = np.float32([1, 2])
    returns = np.float32([0, 5, 100, 100])
    zeros = np.zeros(4, np.float32)
    loss = compute_ppo_loss(
        Outputs(values, zeros, 0), Targets(zeros, zeros, zeros + 1, returns), 0.2, None, 0, 0.5, False
    )
    assert loss.metrics["value_loss"] == 5
    assert loss.d_values.tolist() == [0.5, -1.5]
    assert loss.d_log_probs.tolist() == [-0.25] * 4


def test_shared_layer_gets_both_gradients():
    steps = []
    for algorithm, extra_kwargs in ((PPO, {}), (SeparateClipPPO, {"separate_clip": False, "recipe": "reference"})):
        model = algorithm("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [32, 32]}, **SETTINGS, **extra_kwargs)
        model.policy.mlp_extractor.value_net[0] = model.policy.mlp_extractor.policy_net[0]
        steps.append(run_update(collect_rollout(model)))
    th.testing.assert_close(*steps, rtol=0, atol=2e-5)


def test_fused_adam_step_matches_optimizer_step_and_is_disabled_by_hooks():
    models = []
    calls = []
    for hooked in (False, True):
        model = SeparateClipPPO("MlpPolicy", "Pendulum-v1", recipe="reference", **SETTINGS)
        if hooked:
            model.policy.optimizer.register_step_post_hook(lambda *_: calls.append(1))
        models.append(model.learn(3 * 64))
    assert len(calls) == 3 * 3 * 2
    assert create_optimizer_step(models[0].policy.optimizer) != models[0].policy.optimizer.step
    th.testing.assert_close(*map(get_weights, models), rtol=0, atol=0)
    th.testing.assert_close(*(model.policy.optimizer.state_dict()["state"] for model in models), rtol=0, atol=0)


def replace_action_head(policy):
    policy.action_net = th.nn.Linear(policy.action_net.in_features, 1)


def assign_weights(policy):
    policy.load_state_dict({name: 0.9 * value for name, value in policy.state_dict().items()}, assign=True)


CHANGES = [
    replace_action_head,
    assign_weights,
    lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, th.nn.ReLU()),
    lambda policy: policy.action_net.register_forward_hook(lambda module, inputs, output: output / 2),
    lambda policy: policy.mlp_extractor.policy_net[1].register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    lambda policy: policy.features_extractor.register_forward_hook(lambda module, inputs, output: output / 2),
    lambda policy: th.nn.utils.parametrizations.spectral_norm(policy.action_net),
]


@pytest.mark.parametrize("change", CHANGES)
def test_predict_reflects_module_changes(change):
    policy = load_pretrained(1)
    observations = np.float32(np.random.default_rng(0).normal(0, 0.3, (20, 6)))
    before = policy.predict(observations, deterministic=True)[0]
    change(policy)
    after = policy.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(after, ActorCriticPolicy.predict(policy, observations, deterministic=True)[0], atol=1e-5)
    assert np.abs(after - before).max() > 0.01


def test_learn_calls_forward_hooks():
    model = SeparateClipPPO("MlpPolicy", "Pendulum-v1", **SETTINGS)
    calls = []
    model.policy.value_net.register_forward_hook(lambda *_: calls.append(th.is_grad_enabled()))
    model.learn(64)
    assert calls.count(True) == 6
    assert calls.count(False) >= 64


@pytest.mark.parametrize("recipe", ["default", "reference"])
def test_update_applies_gradient_hooks(recipe):
    model = SeparateClipPPO("MlpPolicy", "Pendulum-v1", recipe=recipe, **SETTINGS)
    model.policy.log_std.register_hook(th.zeros_like)
    gradient_norms = []
    model.policy.value_net.weight.register_post_accumulate_grad_hook(
        lambda each: gradient_norms.append(each.grad.norm())
    )
    assert not run_update(collect_rollout(model), "log_std").any()
    assert len(gradient_norms) == 6
    assert min(gradient_norms) > 0


def test_update_uses_torch_for_replaced_method_and_under_torch_modes():
    model = collect_rollout(SeparateClipPPO("MlpPolicy", "Pendulum-v1", **SETTINGS))
    policy = model.policy
    buffer = model.rollout_buffer
    assert type(policy.create_backprop(buffer)) is NumpyBackprop
    for enter_mode in (
        lambda: th.autocast("cpu"),
        lambda: th.autograd.set_detect_anomaly(True),
        th.overrides.BaseTorchFunctionMode,
    ):
        with enter_mode():
            assert type(policy.create_backprop(buffer)) is TorchBackprop
    policy.evaluate_actions = policy.evaluate_actions
    assert type(policy.create_backprop(buffer)) is TorchBackprop


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ReLU])
def test_symlog_critic_matches_linear_critic_on_symlog_returns(activation):
    policy_kwargs = {"activation_fn": activation}
    model = collect_rollout(SeparateClipPPO("MlpPolicy", "Pendulum-v1", policy_kwargs=policy_kwargs, **SETTINGS))
    policy = model.policy
    batch = next(model.rollout_buffer.get())
    latent = policy.mlp_extractor.forward_critic(batch.observations)
    outputs = th.nn.functional.linear(latent, policy.value_net.weight, policy.value_net.bias).flatten()
    values = outputs.sign() * outputs.abs().expm1()
    th.testing.assert_close(policy.predict_values(batch.observations).flatten(), values)
    th.testing.assert_close(batch.old_values, values, rtol=1e-4, atol=1e-5)

    critic = [parameter for name, parameter in policy.named_parameters() if "value_net" in name]
    targets = batch.returns.sign() * batch.returns.abs().log1p()
    expected = th.autograd.grad(0.5 * (outputs - targets).square().mean(), critic)
    model.configure(batch_size=64, n_epochs=1, max_grad_norm=1e9)
    model.train()
    th.testing.assert_close([parameter.grad for parameter in critic], list(expected), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("value", "divisor"), [(5, 1), (100, 5), (-60, 3)])
def test_advantages_are_relative_above_value_threshold(value, divisor):
    model = SeparateClipPPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"symlog_values": False}, **SETTINGS)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(value)
    buffer = collect_rollout(model).rollout_buffer
    np.testing.assert_allclose(buffer.advantages, (buffer.returns - value) / divisor, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("progress_remaining", "std", "expected"), [(1, 0.61, 0.6), (0.5, 0.61, 0.6), (0.25, 0.31, 0.3), (1, 0.2, 0.2)]
)
def test_min_std_ratio_bounds_std_without_increasing_it(progress_remaining, std, expected):
    model = SeparateClipPPO("MlpPolicy", "Pendulum-v1", **{**SETTINGS, "ent_coef": -100, "learning_rate": 0.02})
    model.policy.log_std.data.fill_(math.log(std))
    collect_rollout(model)._current_progress_remaining = progress_remaining
    model.train()
    assert model.policy.log_std.exp().item() == pytest.approx(expected)


class OnnxablePolicy(th.nn.Module):
    """The export wrapper from SB3's docs."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("links", [None, 3, 6])
def test_policy_export_matches_predict(links, tmp_path):
    policy = load_pretrained(links) if links else SeparateClipPPO("MlpPolicy", ENV_ID).policy
    observations = th.rand(5, *policy.observation_space.shape, generator=th.Generator().manual_seed(0)) / 4
    expected = policy.predict(observations.numpy(), deterministic=True)[0]
    with th.no_grad():
        program = th.export.export(OnnxablePolicy(policy), (th.zeros_like(observations),))
        # With dynamo=True, torch cannot convert the argument checks of any SB3 policy's distribution.
        th.onnx.export(
            OnnxablePolicy(policy), th.zeros_like(observations), tmp_path / "p.onnx", input_names=["in"], dynamo=False
        )
        actions = [program.module()(observations)[0].numpy()]
    actions.append(open_onnx_session(tmp_path / "p.onnx").run(None, {"in": observations.numpy()})[0])
    np.testing.assert_allclose(np.clip(actions, -1, 1), [expected] * 2, atol=1e-4)
    assert np.ptp(expected) > 1e-4


def test_predict_uses_reallocated_parameters():
    policy = SeparateClipPPO("MlpPolicy", "Pendulum-v1", seed=0).policy
    observation = np.ones(3, np.float32)
    before = policy.predict(observation, deterministic=True)[0]
    policy_copy = copy.deepcopy(policy)
    policy_copy.action_net.bias.data += 0.5
    assert policy_copy.predict(observation, deterministic=True)[0] == pytest.approx(before + 0.5)
    policy.load_from_vector(policy_copy.parameters_to_vector())
    assert policy.predict(observation, deterministic=True)[0] == pytest.approx(before + 0.5)


def test_soap_outperforms_adam_on_ill_conditioned_regression():
    th.manual_seed(0)
    inputs = th.randn(256, 8) * th.logspace(0, -2, 8) @ th.linalg.qr(th.randn(8, 8))[0]
    targets = inputs @ th.randn(8, 3) + 1
    errors = {}
    for optimizer_class in (Soap, th.optim.Adam):
        layer = th.nn.Linear(8, 3)
        optimizer = optimizer_class(layer.parameters(), lr=0.1)
        for step in range(200):
            if step == 100:  # Restore the state into a new optimizer.
                state = copy.deepcopy(optimizer.state_dict())
                optimizer = optimizer_class(layer.parameters(), lr=0.1)
                optimizer.load_state_dict(state)
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 200)
            optimizer.zero_grad()
            loss = (layer(inputs) - targets).square().mean()
            loss.backward()
            optimizer.step()
        errors[optimizer_class] = loss.item()
    assert errors[Soap] < errors[th.optim.Adam] / 20


def test_soap_applies_lr_multipliers_to_reallocated_parameters():
    th.manual_seed(0)
    first_layer = th.nn.Linear(3, 2)
    layers = th.nn.ModuleList([first_layer, copy.deepcopy(first_layer)])
    optimizer = Soap([{"params": layers.parameters(), "paces": [1, 1, 3, 3]}])
    inputs = th.randn(5, 3)
    for _ in range(2):
        before = th.nn.utils.parameters_to_vector(layers.parameters())
        th.nn.utils.vector_to_parameters(before.clone(), layers.parameters())
        optimizer.zero_grad()
        sum(layer(inputs).sum() for layer in layers).backward()
        optimizer.step()
        base_update, scaled_update = (th.nn.utils.parameters_to_vector(layers.parameters()) - before).split(8)
        assert base_update.abs().max() > 1e-4
        assert th.allclose(scaled_update, 3 * base_update, atol=1e-6)


@pytest.mark.parametrize(
    "register",
    [
        th.nn.Module.register_forward_hook,
        th.nn.Module.register_forward_pre_hook,
        th.nn.Module.register_full_backward_hook,
        th.nn.Module.register_full_backward_pre_hook,
        lambda _, hook: th.nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: th.nn.modules.module.register_module_forward_pre_hook(hook),
        lambda _, hook: th.nn.modules.module.register_module_full_backward_hook(hook),
        lambda _, hook: th.nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_has_module_hooks_detects_every_torch_hook(register):
    module = th.nn.Linear(1, 1)
    with register(module, Mock()):
        assert torch_internals.has_module_hooks(module)
    assert not torch_internals.has_module_hooks(module)


@pytest.mark.parametrize("register", [th.Tensor.register_hook, th.Tensor.register_post_accumulate_grad_hook])
def test_has_gradient_hooks_detects_every_torch_hook(register):
    parameter = th.nn.Parameter(th.zeros(1))
    with register(parameter, Mock()):
        assert torch_internals.has_gradient_hooks(parameter)
    assert not torch_internals.has_gradient_hooks(parameter)


@pytest.mark.parametrize(
    "register",
    [
        Soap.register_step_pre_hook,
        Soap.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_has_step_hooks_detects_every_torch_hook(register):
    optimizer = Soap(th.nn.Linear(1, 1).parameters())
    with register(optimizer, Mock()):
        assert torch_internals.has_step_hooks(optimizer)
    assert not torch_internals.has_step_hooks(optimizer)


def test_soap_state_round_trip_does_not_import_dynamo():
    code = """
import sys, torch
from sb3_pendulum.ppo import Soap
optimizer = Soap(torch.nn.Linear(1, 1).parameters())
optimizer.load_state_dict(optimizer.state_dict())
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
