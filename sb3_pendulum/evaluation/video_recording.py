"""Videos of a policy."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.closed_loop import TIME_TOLERANCE, Plant
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.evaluation.metrics import is_at_goal
from sb3_pendulum.evaluation.model_inspection import get_policy_spec, resolve_rigs
from sb3_pendulum.evaluation.scenarios import Scenario, ScenarioPlant, TaskPlant, run_scenario
from sb3_pendulum.evaluation.score import MAX_EVALUATION_SEED
from sb3_pendulum.evaluation.wrappers import WrappedPredictor, list_observation_wrappers
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.imperfections import Imperfections
from sb3_pendulum.model.rig import RigLike
from sb3_pendulum.render.overlay import parse_overlay
from sb3_pendulum.render.video import FPS, Scene, VideoSequence, check_video_path, write_video
from sb3_pendulum.tasks.base import EPISODE_SECONDS
from sb3_pendulum.tasks.equilibria import enumerate_goals
from sb3_pendulum.tasks.initial_states import sample_swingup_states
from sb3_pendulum.validation import validate_float, validate_integer

#: A tour advances to its next goal when the chain has been at the present one for this long.
_TOUR_HOLD_SECONDS = 1.0
_MIN_VIDEO_SECONDS = 0.1
_MAX_VIDEO_SECONDS = 3600


def compute_eulerian_circuit(link_count: int) -> np.ndarray:
    """The goals of a *tour*, one per row: it makes every transition once, from hanging back to hanging."""
    count = 2**link_count
    # Hierholzer's algorithm on the complete directed graph of the equilibria.
    unused_edges = [[(origin + offset) % count for offset in range(1, count)] for origin in range(count)]
    stack = [0]
    circuit = []
    while stack:
        if unused_edges[stack[-1]]:
            stack.append(unused_edges[stack[-1]].pop())
        else:
            circuit.append(stack.pop())
    return enumerate_goals(link_count)[circuit[-2::-1]]


class GoalSequencer:
    """An observer that sets `goal`, a single column, to each row of `sequence` in turn, and stops after the last."""

    def __init__(self, sequence: np.ndarray) -> None:
        self._sequence = sequence
        self.goal = sequence[:1].T.copy()
        self._index = 0
        self._start_time = self._settling_time = 0.0

    def update_goal(self, time: float, plant: Plant) -> bool:
        if not is_at_goal(plant.state, self.goal)[0]:
            self._settling_time = time
        if time - self._settling_time > _TOUR_HOLD_SECONDS or time - self._start_time > EPISODE_SECONDS:
            self._index += 1
            self._start_time = self._settling_time = time
            self.goal[:, 0] = self._sequence[self._index % len(self._sequence)]
        return self._index == len(self._sequence)


class SceneRecorder:
    """An observer that samples the one episode of `scenario` at `fps`, and stops it when it terminates.

    Attributes:
        scenes: Scene i has the state at the start of the control period that contains the time i / `fps`.
        actions: The clipped action of that period.
    """

    def __init__(self, scenario: Scenario, position_limit: float, fps: float) -> None:
        self._scenario = scenario
        self._fps = fps
        self._position_limit = position_limit
        self._previous_state = scenario.initial_states[0]
        self.scenes: list[Scene] = []
        self.actions: list[float] = []

    def record_step(self, time: float, plant: ScenarioPlant) -> bool:
        goals = self._scenario.goals
        while len(self.scenes) / self._fps < time - TIME_TOLERANCE:
            self.scenes.append((self._previous_state, None if goals is None else goals[:, 0].copy()))
            self.actions.append(min(max(float(plant.actions[0]), -1.0), 1.0))
        self._previous_state = plant.state.to_vectors()[:, 0]
        if isinstance(plant, TaskPlant):
            return plant.terminated[0]
        return abs(plant.state.base_position[0, 0]) >= self._position_limit


def validate_seconds(seconds: float) -> float:
    return validate_float("seconds", seconds, _MIN_VIDEO_SECONDS, _MAX_VIDEO_SECONDS)


def simulate_video(
    model: Predictor,
    links: int | None = None,
    rig: RigLike = None,
    seconds: float | None = None,
    seed: int = 0,
    env: object = None,
    samples_each_step: bool = False,
) -> VideoSequence:
    """The scenes of `record_video`. With `samples_each_step`, their rate is the control rate."""
    spec = get_policy_spec(model, env)
    nominal, simulated = resolve_rigs(model, spec.task if spec else "swingup", links, rig, env)
    sequencer = GoalSequencer(compute_eulerian_circuit(nominal.links)) if spec and spec.has_goal else None
    if seconds is None:
        seconds = EPISODE_SECONDS if sequencer is None else _MAX_VIDEO_SECONDS
    seconds = validate_seconds(seconds)
    rng = np.random.default_rng(validate_integer("seed", seed, 0, MAX_EVALUATION_SEED))
    uses_controller = spec and spec.trial and not list_observation_wrappers(model, env)
    subject = create_pipeline(model) if uses_controller else WrappedPredictor(model, env)
    # A controller runs at its own rate, whichever rig it is shown on.
    control_rig = nominal if isinstance(subject, Predictor) else subject.rig
    states = sample_swingup_states(nominal.links, 1, rng)
    scenario = Scenario(
        control_rig,
        states,
        seconds,
        rng,
        sequencer.goal if sequencer else None,
        [simulated],
        imperfections=[spec.get_trial_imperfections() if spec else Imperfections()],
    )
    video_fps = FPS if sequencer is None else FPS / 2
    fps = control_rig.control_rate if samples_each_step else video_fps
    recorder = SceneRecorder(scenario, create_base_joint(simulated).end_stop, fps)
    run_scenario(subject, scenario, [recorder.record_step, *([sequencer.update_goal] if sequencer else [])])
    scene_count = round(seconds * fps)
    commands = [action * simulated.max_command for action in recorder.actions[:scene_count]]
    return VideoSequence(simulated, recorder.scenes[:scene_count], fps, commands)


def record_video(
    model: Predictor,
    path: str | Path,
    links: int | None = None,
    *,
    rig: RigLike = None,
    seconds: float | None = None,
    seed: int = 0,
    env: object = None,
    overlay: bool | str | Iterable[str] = False,
) -> Path:
    """Record one episode from a hanging start, in real time. It needs no display, and stops early if the episode fails.

    A policy that was trained for the trial runs inside its controller, with the imperfections of that trial. One for
    equilibria makes a tour of all its moves.

    Args:
        model: Anything with SB3's `predict`.
        path: Of the video. Its suffix, `.mp4` or `.gif`, selects the format.
        links: As in `evaluate_swingup`.
        rig: As in `evaluate_swingup`.
        seconds: The maximum duration. By default, a swing-up lasts 15 seconds and a tour as long as it takes.
        seed: Determines the initial state.
        env: As in `evaluate_swingup`.
        overlay: Any of `"time"`, `"command"` and `"trace"`, which is the recent path of the tip. True selects all.
    """
    check_video_path(Path(path))
    overlay_names = parse_overlay(overlay)
    return write_video(simulate_video(model, links, rig, seconds, seed, env)._replace(overlay=overlay_names), path)
