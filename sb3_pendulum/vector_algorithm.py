"""The base class of the package's SB3 algorithms."""

import inspect
import json
from contextlib import nullcontext
from io import BufferedIOBase
from pathlib import Path
from typing import Any, ClassVar, Self
from zipfile import ZipFile

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_pendulum.envs.sb3_adapter import as_vec_env
from sb3_pendulum.validation import validate_choices


class VectorAlgorithm(BaseAlgorithm):
    """An algorithm that also accepts a Gymnasium `VectorEnv`, and validates the settings passed to `load`."""

    #: Maps a constructor argument to the attributes that it sets. The default is the attribute of the same name.
    derived_attributes: ClassVar[dict[str, tuple[str, ...]]] = {
        "stats_window_size": ("_stats_window_size", "ep_info_buffer")
    }

    @staticmethod
    def _wrap_env(env: GymEnv | VectorEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_vec_env(env) if isinstance(env, VectorEnv) else env, verbose, monitor_wrapper)

    @classmethod
    def load(
        cls,
        path: str | Path | BufferedIOBase,
        env: GymEnv | VectorEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """SB3's `load`. Each of `kwargs` is validated and applied as in the constructor."""
        names = {name for base in cls.__mro__ for name in inspect.signature(vars(base).get("__init__", cls)).parameters}
        names -= {"self", "args", "kwargs", "policy", "env"}
        validate_choices("setting", kwargs, sorted(name for name in names if not name.startswith("_")))
        given = {**{name: value for name, value in (custom_objects or {}).items() if name in names}, **kwargs}
        given.pop("policy_kwargs", None)
        expected_policy_kwargs = kwargs.pop("policy_kwargs", None) or {}
        if given:
            # An instance without an env or a policy validates the arguments and derives their attributes.
            validated = vars(cls(next(iter(cls.policy_aliases)), None, _init_setup_model=False, **given))  # type: ignore[call-arg]
            for name in given:
                if name not in validated and name not in cls.derived_attributes:
                    raise ValueError(f"{name} cannot be changed when a model is loaded: create a new model")
                kwargs.pop(name, None)
                kwargs.update(
                    {attribute: validated[attribute] for attribute in cls.derived_attributes.get(name, [name])}
                )
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)  # type: ignore[arg-type]
        # SB3 requires equality, but the stored `policy_kwargs` also hold the constructor's defaults.
        if not expected_policy_kwargs.items() <= model.policy_kwargs.items():
            raise ValueError(f"policy_kwargs {expected_policy_kwargs} differ from the stored {model.policy_kwargs}")
        model._finish_load(path, set(given))
        return model

    def _finish_load(self, path: str | Path | BufferedIOBase, given_names: set[str]) -> None:
        """Adjust a model that was loaded from `path`. `given_names` are the settings that the caller passed."""

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may exceed `total_timesteps`, which would make the remaining progress negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)


def read_stored_attributes(path: str | Path | BufferedIOBase) -> dict[str, Any]:
    """Return the JSON of a saved model's attributes. `path` may be an open file, which stays open."""
    file = open_path(path, "r", suffix="zip")
    with nullcontext() if file is path else file, ZipFile(file) as archive:
        return json.loads(archive.read("data"))
