"""The envs' entries in Gymnasium's registry. This module imports neither MuJoCo nor torch."""

import gymnasium as gym
from gymnasium.envs.registration import WrapperSpec

#: The env id for each base and task.
BASE_ENV_IDS = {
    "cart": {"swingup": "CartPoleSwingup-v0", "equilibria": "CartPoleEquilibria-v0"},
    "rotary": {"swingup": "FurutaSwingup-v0", "equilibria": "FurutaEquilibria-v0"},
}


class DefaultStepLimit(int):
    """The type of the registered `max_episode_steps`, which distinguishes it from an equal explicit value."""


#: The number of steps in an episode at the default control rate.
DEFAULT_STEP_LIMIT = DefaultStepLimit(1500)


class _SingleEnvWrappers(tuple[WrapperSpec, ...]):
    """`additional_wrappers` that `gym.make` applies and that a native vector env does not need.

    `gym.make` does not pass `max_episode_steps` to the env, so only an additional wrapper can detect whether it was
    given. But `gym.make_vec` rejects a `vector_entry_point` if `len(additional_wrappers) > 0`. `gym.make` slices the
    tuple, which does not call `__len__`.
    """

    def __len__(self) -> int:
        return 0


def register_env(env_id: str) -> None:
    """Register the single env and the vector env whose class names start with the name in `env_id`."""
    class_prefix = env_id.removesuffix("-v0")
    duration_limit = WrapperSpec("DurationLimit", "sb3_pendulum.envs.time_limit:apply_duration_limit", {})
    gym.register(
        env_id,
        entry_point=f"sb3_pendulum.envs.single_env:{class_prefix}Env",
        vector_entry_point=f"sb3_pendulum.envs.vector_env:{class_prefix}VectorEnv",
        max_episode_steps=DEFAULT_STEP_LIMIT,
        additional_wrappers=_SingleEnvWrappers([duration_limit]),
    )
