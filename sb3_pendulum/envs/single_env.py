"""The tasks as plain Gymnasium envs."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_pendulum.envs.env_arguments import create_env_simulator
from sb3_pendulum.envs.runtime_parameters import RuntimeParameters
from sb3_pendulum.render.renderer import RENDER_MODES, Renderer
from sb3_pendulum.tasks import observation
from sb3_pendulum.tasks.custom_reward import RewardFunction, compute_custom_rewards, validate_reward_function
from sb3_pendulum.validation import validate_choices

_EPISODE_INDICES = np.arange(1)


class ChainEnv(RuntimeParameters, gym.Env[np.ndarray, np.ndarray]):
    """A single env for the task `task_name` on the base `base_name`, which each subclass sets."""

    task_name: ClassVar[str]
    base_name: ClassVar[str] = "cart"
    metadata = {"render_modes": RENDER_MODES, "render_fps": 100}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, reward: RewardFunction | None = None, **settings: Any) -> None:
        self.reward = None if reward is None else validate_reward_function(reward)
        self.simulator = create_env_simulator(self.task_name, self.base_name, 1, settings)
        self.observation_space = self.simulator.task.observation_space
        self.action_space = observation.create_action_space()
        self.render_mode = render_mode
        self.renderer = Renderer(self.simulator, render_mode)
        self.metadata = {**self.metadata, **self.renderer.get_metadata()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        validate_choices("reset option", options or {}, self.simulator.task.reset_options)
        self.simulator.reset(_EPISODE_INDICES, self.np_random, **(options or {}))
        self.renderer.update_viewer()
        return self.simulator.observe()[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        simulator = self.simulator
        reward, terminated = simulator.step(action, (1,), self.np_random)
        if self.reward is not None:
            reward = compute_custom_rewards(self.reward, simulator, action, terminated)
        self.renderer.update_viewer()
        return simulator.observe()[0], reward.item(), terminated.item(), False, {}

    def copy_arguments(self) -> dict[str, Any]:
        """Return the `gym.make_vec` arguments that replicate this env's current parameters, for `SeparateClipPPO`."""
        simulator = self.simulator
        arguments = {"rig": simulator.rig, "actual": simulator.actual[0], "reward": self.reward}
        return {**arguments, **simulator.settings, **simulator.task.settings()}

    def render(self) -> np.ndarray | None:
        frames = self.renderer.draw_frames()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.renderer.close()
        self.simulator.close()


class CartPoleSwingupEnv(ChainEnv):
    """`CartPoleSwingup-v0`: a cart on a rail has to swing up a chain of links and balance it.

    Angles are world angles: 0 is upright, π hangs, positive tips towards +x. R is half the rail (2.4 m) and L the
    mean link length (0.4 m). The action is one number from -1 to 1: the fraction of the maximum command (10 N).

    | values | observation | from |
    | --- | --- | --- |
    | 1 | x / R | m |
    | 1 | v / sqrt(9.81 L) | m/s |
    | links | cos θ | rad |
    | links | sin θ | rad |
    | links | ω / sqrt(9.81 / L) | rad/s |
    | links | rotation budget, max(0, 1 - travel / 4π) | rad |

    An episode terminates near the end of the rail, when a link has exhausted its rotation budget, or if the simulation
    diverges. `reset(options={"state": [x, θ…, v, ω…]})` starts from an exact state.

    It takes `render_mode` (`"rgb_array"` or `"human"`), `rig`, any field of `Rig`, and the arguments of `Swingup`
    and of `Simulator`. `reward(state, action)` replaces the task's reward: see `RewardState`.
    """

    task_name = "swingup"


class CartPoleEquilibriaEnv(ChainEnv):
    """`CartPoleEquilibria-v0`: the cart has to bring each link up or down, as the goal specifies.

    The observation is that of `CartPoleSwingupEnv`, with the goal (+1 up, -1 down) in place of the rotation budget.
    Rotation is unlimited. `reset` takes the options `"state"` and `"goal"`, and `env.unwrapped.goal = "UDU"` changes
    the goal during an episode.
    """

    task_name = "equilibria"


class FurutaSwingupEnv(CartPoleSwingupEnv):
    """`FurutaSwingup-v0`: a rotary arm has to swing up a chain of links and balance it.

    It is `CartPoleSwingupEnv` with the arm's angle as x, half of `arm_range` as R, and the speed of the arm's tip as v
    in the observation and the reward. Without `arm_range` the arm turns freely: its angle neither lowers the reward
    nor terminates an episode, and is observed with R = π, wrapped unless the arm has a spring.
    """

    base_name = "rotary"


class FurutaEquilibriaEnv(CartPoleEquilibriaEnv):
    """`FurutaEquilibria-v0`: `CartPoleEquilibriaEnv` on the arm of `FurutaSwingupEnv`."""

    base_name = "rotary"
