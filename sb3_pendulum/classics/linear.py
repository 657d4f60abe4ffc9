"""Two searches over the weights of a linear policy. Each env evaluates one candidate per episode."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_pendulum.classics.base import Auto, Classic
from sb3_pendulum.classics.policies import LinearPolicy
from sb3_pendulum.validation import validate_float, validate_integer

_BIAS_STD = 0.02
_RESTART_PERTURBATION_COUNT = 100


@dataclass(eq=False)
class Candidate:
    """A weight matrix and its results. `total` is the sum of its episode returns, and `score` is their mean."""

    weights: np.ndarray
    wins: int = 0
    episodes: int = 0
    total: float = 0.0

    @property
    def score(self) -> float:
        return self.total / self.episodes if self.episodes else -math.inf


class LinearSearch(Classic):
    """The base class of both searches. The policy is the candidate with the most wins; ties go to the best score.

    Args:
        win_reward: The minimum episode return that counts as a win. If omitted, it is the step limit on a survival task
            (200 on `CartPole-v0`) and the spec's reward threshold on any other. Without either, no episode is a win.
        bias_std: New weights are sampled from N(0, 1) and new biases from N(0, `bias_std`²). Most good decision
            boundaries pass near the origin, so a small bias finds one several times sooner. `"auto"` is 0.02.
        plain: Use the textbook rule: each candidate gets one episode, and the best return is kept. By default no
            episode is then a win, `bias_std` is 1, and `HillClimbing` never restarts.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"LinearPolicy": LinearPolicy}
    policy: LinearPolicy

    def __init__(
        self,
        policy: str | type[LinearPolicy],
        env: GymEnv | VectorEnv | str | None,
        *,
        win_reward: float | None = None,
        bias_std: float | Auto = "auto",
        plain: bool = False,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, **kwargs)
        if bias_std == "auto":
            bias_std = 1.0 if plain else _BIAS_STD
        if win_reward is None and not plain:
            win_reward = self._get_max_episode_return() or getattr(self._get_env_spec(), "reward_threshold", None)
        self.win_reward = (
            math.inf if win_reward is None else validate_float("win_reward", win_reward, -math.inf, math.inf)
        )
        self.bias_std = validate_float("bias_std", bias_std, 0, math.inf)
        self.best: Candidate | None = None
        if _init_setup_model:
            self._setup_model()

    @abstractmethod
    def _select_candidate(self) -> Candidate:
        """Return the candidate to evaluate next."""

    @abstractmethod
    def _record_result(self, candidate: Candidate, episode_return: float) -> None:
        """Update the search state with the result of an episode of `candidate`."""

    def _restart_search(self, candidate: Candidate) -> None:
        """Restart the search from `candidate`, whose weights the user has assigned to the policy."""
        self.best = candidate

    def _sample_weights(self) -> np.ndarray:
        weights = self.rng.standard_normal(self.policy.weights.shape)
        weights[:, -1] *= self.bias_std
        return weights

    def _start_episodes(self, observations: np.ndarray) -> None:
        weights = self.policy.weights.numpy()
        if weights.any() and (self.best is None or not np.array_equal(weights, self.best.weights)):
            self._restart_search(Candidate(weights.copy()))
        #: The candidate that each env is evaluating.
        self._playing = [self._select_candidate() for _ in observations]
        self._weights = np.stack([candidate.weights for candidate in self._playing])

    def _select_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.policy.compute_actions(observations, self._weights)

    def _update_after_episode(self, env_index: int, episode_return: float) -> None:
        candidate = self._playing[env_index]
        candidate.episodes += 1
        candidate.total += episode_return
        candidate.wins += int(episode_return >= self.win_reward)
        if self.best is None or (candidate.wins, candidate.score) > (self.best.wins, self.best.score):
            self.best = candidate
            self.policy.weights.numpy()[:] = candidate.weights
        self._record_result(candidate, episode_return)
        self._playing[env_index] = self._select_candidate()
        self._weights[env_index] = self._playing[env_index].weights

    def dump_logs(self) -> None:
        if self.best is not None:
            self.logger.record("train/best_wins", self.best.wins)
            self.logger.record("train/best_score", self.best.score)
        super().dump_logs()


class RandomSearch(LinearSearch):
    """Sample new weights each episode and keep the winners. Later, sample only winners, and remove any that fails.

    Args:
        search_episodes: The episode from which winners are replayed. Without winners, new weights are sampled.
        kwargs: See `LinearSearch`.
    """

    def __init__(self, *args: Any, search_episodes: int = 50, **kwargs: Any) -> None:
        self.search_episodes = validate_integer("search_episodes", search_episodes, 0)
        self.winners: list[Candidate] = []
        super().__init__(*args, **kwargs)

    def _select_candidate(self) -> Candidate:
        if self.winners and self.episodes >= self.search_episodes:
            return self.winners[self.rng.integers(len(self.winners))]
        return Candidate(self._sample_weights())

    def _record_result(self, candidate: Candidate, episode_return: float) -> None:
        if episode_return >= self.win_reward and candidate.episodes == 1:
            self.winners.append(candidate)
        elif episode_return < self.win_reward and candidate in self.winners:
            self.winners.remove(candidate)

    def _restart_search(self, candidate: Candidate) -> None:
        super()._restart_search(candidate)
        self.winners = [candidate]
        self.search_episodes = 0


class HillClimbing(LinearSearch):
    """Sample weights until a return exceeds `promising_reward`, then perturb them and keep every improvement.

    A single win may be due to chance, so a winner is replayed, and perturbation resumes when it fails.

    Args:
        promising_reward: The return to exceed before perturbation starts. If omitted, it is 25% below `win_reward`
            (150 on `CartPole-v0`). Without a `win_reward`, perturbation starts from the first candidate.
        noise_std: The scale of a perturbation, relative to newly sampled weights.
        patience: The number of perturbations without improvement after which the search restarts. None disables this.
            `"auto"` is 100.
        kwargs: See `LinearSearch`.
    """

    def __init__(
        self,
        *args: Any,
        promising_reward: float | None = None,
        noise_std: float = 0.3,
        patience: int | Auto | None = "auto",
        plain: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, plain=plain, **kwargs)
        if patience == "auto":
            patience = None if plain else _RESTART_PERTURBATION_COUNT
        if promising_reward is None:
            promising_reward = -math.inf if self.win_reward == math.inf else self.win_reward - abs(self.win_reward) / 4
        self.promising_reward = validate_float("promising_reward", promising_reward, -math.inf, self.win_reward)
        self.noise_std = validate_float("noise_std", noise_std, 0, math.inf)
        self.patience = math.inf if patience is None else validate_integer("patience", patience, 1)
        self._set_incumbent(None, -math.inf)

    def _set_incumbent(self, candidate: Candidate | None, episode_return: float) -> None:
        # Stored models pin these attribute names.
        #: The incumbent: the candidate that is perturbed.
        self.foothold = candidate
        #: The incumbent's most recent return.
        self.height = episode_return
        #: The number of perturbations without improvement.
        self.fruitless = 0

    def _select_candidate(self) -> Candidate:
        if self.foothold is None:
            return Candidate(self._sample_weights())
        if self.height >= self.win_reward:
            return self.foothold
        return Candidate(self.foothold.weights + self.noise_std * self._sample_weights())

    def _record_result(self, candidate: Candidate, episode_return: float) -> None:
        is_improvement = episode_return > max(self.height, self.promising_reward) or episode_return >= self.win_reward
        if candidate is self.foothold or (is_improvement and self.height < self.win_reward):
            self._set_incumbent(candidate, episode_return)
        elif self.height < self.win_reward:
            self.fruitless += 1
            if self.fruitless >= self.patience:
                self._set_incumbent(None, -math.inf)

    def _restart_search(self, candidate: Candidate) -> None:
        super()._restart_search(candidate)
        # An infinite return makes the next episode replay the candidate.
        self._set_incumbent(candidate, math.inf)
