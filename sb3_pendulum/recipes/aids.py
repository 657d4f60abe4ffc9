"""The wrappers of the training env. They read its true state, so it must not reset itself."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from sb3_pendulum.control.safety_filter import SafetyFilter
from sb3_pendulum.control.supervisor import NEAR_GOAL_COS
from sb3_pendulum.envs.vector_env import ChainVectorEnv
from sb3_pendulum.evaluation.disturbances import compute_damping_scale
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.modal_analysis import ModalAnalysis, compute_capturability
from sb3_pendulum.model.rig_batch import RigBatch, get_column_slices
from sb3_pendulum.tasks.continuation import GOAL_VALUE
from sb3_pendulum.tasks.observation import split_fields

type StepResult = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]

#: The units of the privileged observations, each about the size of its required disturbance.
_DELAY_UNIT_SECONDS = 0.01
_DAMPING_UNIT = 0.5
_LENGTH_UNIT_FRACTION = 0.07
_MASS_UNIT_FRACTION = 0.14

#: A reset costs nearly the same for any number of episodes, so truncations are collected over this many steps.
_TRUNCATION_INTERVAL = 4
#: The largest rotation of a link in one step that the integrator resolves, in rad.
_MAX_ROTATION_PER_STEP = 1.5
_SUCCESS_WINDOW = 100

#: The weights of the lowest link and of the mean link in the height, and of calm and energy in the reward for it.
_LOWEST_LINK_WEIGHT = 0.3
_MEAN_LINK_WEIGHT = 0.2
_CALM_WEIGHT = 0.63
_ENERGY_WEIGHT = 0.37
#: The errors that halve those rewards: as a fraction of the position limit, and in units of sqrt(g / L).
_POSITION_SCALE = 0.65
_RATE_SCALE = 0.95
#: The inverse of the energy error that does so.
_ENERGY_SHARPNESS = 3


class SimulatorWrapper(VectorWrapper):
    """A wrapper with access to the simulator."""

    def __init__(self, env: VectorEnv) -> None:
        if env.metadata["autoreset_mode"] is not AutoresetMode.DISABLED:
            raise ValueError(f'{type(self).__name__} needs an env made with autoreset_mode="Disabled"')
        super().__init__(env)
        self.simulator = cast(ChainVectorEnv, env.unwrapped).simulator


class InitialStates(SimulatorWrapper):
    """Starts each episode in a state from `sample_states(count, rng)`."""

    def __init__(self, env: VectorEnv, sample_states: Callable[[int, np.random.Generator], np.ndarray]) -> None:
        super().__init__(env)
        self._sample_states = sample_states
        self._states = np.zeros((self.num_envs, 2 + 2 * self.simulator.rig.links))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            self.env.reset(seed=seed)
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, dtype=bool))
        self._states[mask] = self._sample_states(int(mask.sum()), self.np_random)
        return self.env.reset(options={"state": self._states, **(options or {})})


class PrivilegedObservations(SimulatorWrapper):
    """Replaces the rotation budget by each rig's differences from the nominal one. Only the critic reads them.

    Without them, the critic estimates values for the mean rig, which biases the advantages on all others.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        rig = self.simulator.rig
        base = create_base_joint(rig)
        self._nominal = RigBatch.from_rigs([rig])
        units = {
            "action_delay": _DELAY_UNIT_SECONDS,
            base.damping_key: _DAMPING_UNIT * compute_damping_scale(rig),
            "link_length": _LENGTH_UNIT_FRACTION * rig.mean_length,
            **{key: _MASS_UNIT_FRACTION * self._nominal[key].mean() for key in ("link_mass", base.inertia_key)},
        }
        weights = np.zeros((self._nominal.values.shape[1], rig.links))
        # The field has one value per link, so a short chain gets only the first quantities.
        for index, (key, unit) in enumerate(islice(units.items(), rig.links)):
            weights[get_column_slices(rig.links, rig.base)[key], index] = 1 / (unit * self._nominal[key].size)
        self._weights = np.nan_to_num(weights)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observations, infos = self.env.reset(seed=seed, options=options)
        differences = self.simulator.plant.sampled_rigs.values - self._nominal.values
        self._privileged = np.nan_to_num(differences) @ self._weights
        split_fields(observations.T).extra[:] = self._privileged.T
        return observations, infos

    def step(self, actions: np.ndarray) -> StepResult:
        result = self.env.step(actions)
        split_fields(result[0].T).extra[:] = self._privileged.T
        return result


class Practice(SimulatorWrapper):
    """Ends episodes early, once they carry little further information.

    It truncates after `seconds`, when an episode that started upright has fallen, and about `2 × stay` seconds after
    the chain reaches upright. It terminates when a link turns too fast for the integrator's step, and where the safety
    filter `guard` would brake. It also terminates when a free arm passes its `position_limit`: otherwise a policy
    learns to spin the arm, which holds the links level and so earns half of the reward for height.
    """

    def __init__(self, env: VectorEnv, seconds: float, stay: float, guard: SafetyFilter | None = None) -> None:
        super().__init__(env)
        period = self.simulator.period
        self._safety_filter = guard
        self._base = create_base_joint(self.simulator.rig)
        self._max_episode_steps = round(seconds / period)
        self._hold_steps = stay / period
        self._max_angular_speed = _MAX_ROTATION_PER_STEP / period
        self._episode_steps = np.zeros(self.num_envs, dtype=np.int64)
        self._upright_steps = np.zeros(self.num_envs, dtype=np.int64)
        self._started_upright = np.zeros(self.num_envs, dtype=bool)
        self._successes: deque[bool] = deque(maxlen=_SUCCESS_WINDOW)
        self._step_count = 0

    @property
    def caught(self) -> float:
        """The success rate: the fraction of the last 100 swings that ended upright, with exploration noise."""
        return sum(self._successes) / _SUCCESS_WINDOW

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observations, infos = self.env.reset(seed=seed, options=options)
        mask = (options or {}).get("reset_mask", slice(None))
        if isinstance(mask, slice):
            # Random step counts keep episodes that start together from being truncated together.
            self._episode_steps[:] = self.np_random.integers(self._max_episode_steps, size=self.num_envs)
        else:
            self._episode_steps[mask] = 0
        self._upright_steps[mask] = 0
        self._started_upright[mask] = split_fields(observations[mask].T).cos.min(axis=0) > NEAR_GOAL_COS
        return observations, infos

    def step(self, actions: np.ndarray) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        task = self.simulator.task
        self._episode_steps += 1
        self._step_count += 1
        self._upright_steps = (self._upright_steps + 1) * (task.min_goal_cos > NEAR_GOAL_COS)
        if self._step_count % _TRUNCATION_INTERVAL == 0:
            is_sampled = self.np_random.random(self.num_envs) < _TRUNCATION_INTERVAL / self._hold_steps
            has_balanced = (self._upright_steps > self._hold_steps) & is_sampled
            has_fallen = self._started_upright & (task.min_goal_cos < 0)
            truncated = truncated | (self._episode_steps >= self._max_episode_steps) | has_fallen | has_balanced
        terminated = terminated | (task.max_angular_speed > self._max_angular_speed)
        if not self._base.has_end_stops:
            terminated |= np.abs(self.simulator.plant.state.base_position[0]) > self._base.position_limit
        if self._safety_filter is not None:
            terminated |= self._safety_filter.needs_braking(self.simulator.plant.state)
        has_swing_ended = (terminated | truncated) & ~self._started_upright
        self._successes.extend((self._upright_steps[has_swing_ended] > self._hold_steps / 2).tolist())
        return observations, rewards, terminated, truncated, infos


class ShapedReward(SimulatorWrapper):
    """Mixes the swing-up's reward, which is almost zero until upright, with dense rewards that lead there.

    Height is rewarded when the chain is slow and the base is central, and when the chain has the energy of upright
    rest. The result is scaled so that values are of the order of 1.

    Args:
        env: The env to wrap.
        modes: Of the rig at upright.
        task_share: The weight of the task's own reward.
        capture_share: The weight of capturability in the remainder.
        horizon: The discount's time constant in seconds.
        penalty: The cost of a termination, in horizons of full reward.
    """

    def __init__(
        self,
        env: VectorEnv,
        modes: ModalAnalysis,
        task_share: float,
        capture_share: float,
        horizon: float,
        penalty: float,
    ) -> None:
        super().__init__(env)
        self._modes = modes
        self._task_weight = task_share
        self._capturability_weight = capture_share
        self._reward_scale = GOAL_VALUE * self.simulator.period / horizon
        self._penalty = GOAL_VALUE * penalty
        self._position_scale = _POSITION_SCALE * create_base_joint(self.simulator.rig).position_limit

    def step(self, actions: np.ndarray) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        rewards = self._task_weight * rewards + (1 - self._task_weight) * self._compute_dense_reward()
        return observations, self._reward_scale * rewards - self._penalty * terminated, terminated, truncated, infos

    def _compute_dense_reward(self) -> np.ndarray:
        state, task, modes = self.simulator.plant.state, self.simulator.task, self._modes
        mean_term = _MEAN_LINK_WEIGHT / len(state.cos) * state.cos.sum(axis=0)
        height = 0.5 + _LOWEST_LINK_WEIGHT * task.min_goal_cos + mean_term
        position_cost = 1 + (state.base_position[0] / self._position_scale) ** 2
        calm = 1 / (1 + (task.max_angular_speed / (_RATE_SCALE * modes.frequency_scale)) ** 2) / position_cost
        energy_error = modes.compute_excess_energy(state)[0]
        reward = height * (_CALM_WEIGHT * calm + _ENERGY_WEIGHT / (1 + (_ENERGY_SHARPNESS * energy_error) ** 2))
        if self._capturability_weight:
            capturability = compute_capturability(task.min_goal_cos, modes.project_state(state))
            reward += self._capturability_weight * (np.sqrt(capturability) / position_cost - reward)
        return reward
