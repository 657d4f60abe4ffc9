"""The tasks as native Gymnasium vector envs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_pendulum.envs.env_arguments import create_env_simulator
from sb3_pendulum.envs.registration import DEFAULT_STEP_LIMIT, DefaultStepLimit
from sb3_pendulum.envs.runtime_parameters import RuntimeParameters
from sb3_pendulum.envs.time_limit import TRUNCATION_SECONDS
from sb3_pendulum.render.renderer import RENDER_MODES, Renderer
from sb3_pendulum.tasks import observation
from sb3_pendulum.tasks.custom_reward import RewardFunction, compute_custom_rewards, validate_reward_function
from sb3_pendulum.validation import validate_choices, validate_integer

MAX_ENVS = 65_536


class ChainVectorEnv(RuntimeParameters, VectorEnv):
    """`num_envs` copies of a single env, stepped together.

    `reset` takes the single env's options, each with one value or one per env, and `"reset_mask"`. Its `seed` is
    one for the batch, or a list with one for each env.

    Args:
        num_envs: Up to 65,536.
        max_episode_steps: Episodes are truncated after this many steps; -1 or None for no limit. By default, they are
            truncated after 15 simulated seconds.
        autoreset_mode: Any member of Gymnasium's `AutoresetMode`.
        render_mode: `"rgb_array"` draws every env, `"human"` shows the first in MuJoCo's viewer.
        reward: Replaces the task's reward. It is called once per step, for all envs.
        **settings: The arguments of the single env.
    """

    task_name: ClassVar[str]
    base_name: ClassVar[str] = "cart"
    _has_duration_limit = False
    # "reset_mask" tells as_vec_env that individual envs can be reset.
    metadata = {  # noqa: RUF012
        "render_modes": RENDER_MODES,
        "render_fps": 100,
        "autoreset_mode": AutoresetMode.NEXT_STEP,
        "reset_mask": True,
    }

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = DEFAULT_STEP_LIMIT,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        reward: RewardFunction | None = None,
        **settings: Any,
    ) -> None:
        self.reward = None if reward is None else validate_reward_function(reward)
        self.num_envs = validate_integer("num_envs", num_envs, 1, MAX_ENVS)
        if not isinstance(autoreset_mode, AutoresetMode):
            validate_choices("autoreset_mode", [autoreset_mode], [mode.value for mode in AutoresetMode])
        self._autoreset_mode = AutoresetMode(autoreset_mode)
        self.simulator = create_env_simulator(self.task_name, self.base_name, self.num_envs, settings)
        self.max_episode_steps = max_episode_steps
        self.single_observation_space = self.simulator.task.observation_space
        self.single_action_space = observation.create_action_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.render_mode = render_mode
        self.renderer = Renderer(self.simulator, render_mode)
        self.metadata = {**self.metadata, **self.renderer.get_metadata(), "autoreset_mode": self._autoreset_mode}
        self._elapsed_steps = np.zeros(self.num_envs)
        self._done_mask = np.zeros(self.num_envs, dtype=bool)

    @property
    def max_episode_steps(self) -> int | None:
        return None if self._step_limit == np.inf else math.ceil(self._step_limit)

    @max_episode_steps.setter
    def max_episode_steps(self, steps: int | None) -> None:
        if isinstance(steps, DefaultStepLimit):
            self._step_limit = TRUNCATION_SECONDS / self.simulator.period
        else:
            self._step_limit = np.inf if steps in (-1, None) else validate_integer("max_episode_steps", steps, 1)
        self._has_duration_limit = isinstance(steps, DefaultStepLimit)

    @property
    def spec(self) -> EnvSpec | None:
        """The spec that `gym.make_vec` assigned, with the current `max_episode_steps`."""
        spec = vars(self).get("spec")
        if spec is None:
            return None
        kwargs = {**spec.kwargs, "max_episode_steps": self.max_episode_steps}
        return replace(spec, max_episode_steps=self.max_episode_steps, kwargs=kwargs, additional_wrappers=())

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        vars(self)["spec"] = spec

    def set_parameter(self, name: str, value: Any, env_indices: Sequence[int]) -> None:
        previous_period = self.simulator.period
        super().set_parameter(name, value, env_indices)
        if self._has_duration_limit:
            # The elapsed time and the limit are both counted in steps of the current period.
            self._elapsed_steps *= previous_period / self.simulator.period
            self.max_episode_steps = DEFAULT_STEP_LIMIT

    @property
    def state(self) -> np.ndarray:
        """A copy of the true states, one row `[x, θ…, v, ω…]` per env."""
        return self.simulator.states

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict]:
        options = options or {}
        validate_choices("reset option", options, [*self.simulator.task.reset_options, "reset_mask"])
        mask = np.asarray(options["reset_mask"]) if "reset_mask" in options else np.ones(self.num_envs, dtype=bool)
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, got {mask.dtype} of shape {mask.shape}")
        task_options = {name: value for name, value in options.items() if name != "reset_mask"}
        batch_seed, env_seeds = _parse_seeds(seed, mask)
        super().reset(seed=batch_seed)
        self._reset_envs(mask, **task_options)
        for index, env_seed in env_seeds.items():
            self.simulator.reset(np.array([index]), seeding.np_random(env_seed)[0], **task_options)
        self.renderer.update_viewer()
        return self.simulator.observe(), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards, terminated = self.simulator.step(actions, (self.num_envs, 1), self.np_random)
        if self.reward is not None:
            is_resetting = self._autoreset_mode is AutoresetMode.NEXT_STEP and self._done_mask
            rewards = compute_custom_rewards(self.reward, self.simulator, actions, terminated, is_resetting)
        np.add(self._elapsed_steps, 1, out=self._elapsed_steps)
        if self._autoreset_mode is AutoresetMode.NEXT_STEP and np.count_nonzero(self._done_mask):
            rewards[self._done_mask] = 0
            terminated[self._done_mask] = False
            self._reset_envs(self._done_mask)
        truncated = self._elapsed_steps >= self._step_limit
        np.bitwise_or(terminated, truncated, out=self._done_mask)
        observations = self.simulator.observe()
        infos: dict[str, Any] = {}
        if self._autoreset_mode is AutoresetMode.SAME_STEP and np.count_nonzero(self._done_mask):
            done_mask = self._done_mask.copy()
            final_observations = np.full(self.num_envs, None, dtype=object)
            final_observations[done_mask] = np.fromiter(observations[done_mask], dtype=object)
            infos = {
                "final_obs": final_observations,
                "_final_obs": done_mask,
                "final_info": {},
                "_final_info": done_mask.copy(),
            }
            self._reset_envs(done_mask)
            observations[done_mask] = self.simulator.observe()[done_mask]
        self.renderer.update_viewer()
        return observations, rewards, terminated, truncated, infos

    def render(self) -> tuple[np.ndarray, ...] | None:
        return self.renderer.draw_frames()

    def close_extras(self, **kwargs: object) -> None:
        self.renderer.close()
        self.simulator.close()

    def _reset_envs(self, mask: np.ndarray, **options: Any) -> None:
        (env_indices,) = mask.nonzero()
        if len(env_indices):
            self.simulator.reset(env_indices, self.np_random, **options)
            self._elapsed_steps[env_indices] = 0
            self._done_mask[env_indices] = False


def _parse_seeds(seed: Any, mask: np.ndarray) -> tuple[int | None, dict[int, int]]:
    """Return the seed of the batch's generator and, if `seed` is a list, the seeds of the envs in `mask` by index."""
    if not np.ndim(seed):
        return seed, {}
    if len(seed) != len(mask):
        raise ValueError(f"a list of seeds must have num_envs={len(mask)} entries, got {len(seed)}")
    env_seeds = {
        index: validate_integer("seed", env_seed, 0)
        for index, env_seed in enumerate(seed)
        if mask[index] and env_seed is not None
    }
    if not env_seeds:
        return None, {}
    # The spawn key separates the batch's random stream from that of a single env with the same seed.
    sequence = np.random.SeedSequence(list(env_seeds.values()), spawn_key=(0,))
    return int(sequence.generate_state(1, np.uint64)[0]), env_seeds


class CartPoleSwingupVectorEnv(ChainVectorEnv):
    """The vector env of `CartPoleSwingupEnv`."""

    task_name = "swingup"


class CartPoleEquilibriaVectorEnv(ChainVectorEnv):
    """The vector env of `CartPoleEquilibriaEnv`."""

    task_name = "equilibria"


class FurutaSwingupVectorEnv(CartPoleSwingupVectorEnv):
    """The vector env of `FurutaSwingupEnv`."""

    base_name = "rotary"


class FurutaEquilibriaVectorEnv(CartPoleEquilibriaVectorEnv):
    """The vector env of `FurutaEquilibriaEnv`."""

    base_name = "rotary"
