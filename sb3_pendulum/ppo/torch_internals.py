"""Every private torch API that PPO uses. `tests/test_ppo_update.py` fails if torch changes one of them.

The gains are in CPU time, measured with torch 2.16 on one thread:

- `torch._fused_adam_` takes 30 µs where `Adam.step` takes 128 µs. That is 8% of a training with `recipe="reference"`.
- The undecorated `state_dict` and `load_state_dict` avoid the import of `torch._dynamo`, which takes 2.6 s. The fast
  recipe trains one link in 0.5 s.
- Calling one autograd node directly avoids starting the engine, for the activations other than tanh and ReLU.
- The hook registries have no public query. They decide whether the NumPy passes and the direct optimizer step are
  equivalent to torch's. Without those, the default recipe takes 3.7 times as long.
"""

from collections.abc import Callable
from inspect import unwrap
from operator import attrgetter, itemgetter
from typing import Any

import torch as th
from torch import nn
from torch.optim import optimizer as optimizer_module

_MODULE_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_get_instance_hooks = itemgetter(*_MODULE_HOOK_NAMES)
_get_global_hooks = attrgetter(*(f"_global{name}" for name in _MODULE_HOOK_NAMES))

#: `Optimizer.state_dict` and `Optimizer.load_state_dict`, without the decorator that imports `torch._dynamo`.
get_optimizer_state = unwrap(th.optim.Optimizer.state_dict)
load_optimizer_state = unwrap(th.optim.Optimizer.load_state_dict)


def has_module_hooks(*modules: nn.Module) -> bool:
    """Return whether a forward or backward hook is registered globally or on one of `modules`."""
    return any(_get_global_hooks(nn.modules.module)) or any(map(any, map(_get_instance_hooks, map(vars, modules))))


def has_gradient_hooks(parameter: th.Tensor) -> bool:
    """Return whether `register_hook` or `register_post_accumulate_grad_hook` is in effect on `parameter`."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: th.optim.Optimizer) -> bool:
    """Return whether a step hook is registered globally or on `optimizer`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )


@th.no_grad()
def backpropagate_last_operation(outputs: th.Tensor, d_outputs: th.Tensor) -> th.Tensor:
    """Return the derivative with respect to the single input of the operation that computed `outputs`."""
    return outputs.grad_fn(d_outputs)  # type: ignore[misc, operator]


def create_fused_adam_step(optimizer: th.optim.Optimizer) -> Callable[[], None] | None:
    """Return a direct call of the kernel behind `optimizer.step`, or None if `optimizer` does not support it.

    It requires a fused Adam on the CPU with one parameter group, whose first step has initialized its state. The
    function is valid while the hyperparameters and the parameters' `grad` tensors stay the same.
    """
    group = optimizer.param_groups[0]
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) > 1 or not group["fused"]:
        return None
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    is_initialized = parameters and all(parameter.is_cpu and optimizer.state.get(parameter) for parameter in parameters)
    if not is_initialized or group["amsgrad"] or group["decoupled_weight_decay"]:
        return None
    states = [optimizer.state[parameter] for parameter in parameters]
    tensor_lists: tuple[list[Any], ...] = (
        [parameter.detach() for parameter in parameters],
        [parameter.grad for parameter in parameters],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],  # max_exp_avg_sq, which only amsgrad uses
        [state["step"] for state in states],
    )
    hyperparameters = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    hyperparameters["beta1"], hyperparameters["beta2"] = group["betas"]
    step_counters = [state["step"].numpy().reshape(1).data for state in states]

    def step() -> None:
        for counter in step_counters:
            counter[0] += 1
        th._fused_adam_(*tensor_lists, **hyperparameters)

    return step
