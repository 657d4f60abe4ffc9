"""A controller in real time, in MuJoCo's viewer."""

import math
from contextlib import closing

import numpy as np

from sb3_pendulum.control.predictor import Predictor
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.evaluation.scenarios import Scenario, ScenarioPlant, run_scenario
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.render.viewer import Viewer
from sb3_pendulum.tasks.equilibria import format_goal
from sb3_pendulum.tasks.initial_states import sample_swingup_states


def watch_controller(model: Predictor, duration: float = math.inf) -> None:
    """Run until the viewer is closed, or for `duration` seconds. It restarts if the base is dragged past its limit.

    Each start samples the imperfections of the policy's trial.
    With a policy for equilibria, the keys 1, 2, … toggle the goal of that link.
    """
    pipeline = create_pipeline(model)
    rig = pipeline.rig
    rng = np.random.default_rng()
    position_limit = create_base_joint(rig).end_stop
    goal = np.ones((rig.links, 1)) if pipeline.policy.spec.has_goal else None
    imperfections = [pipeline.policy.spec.get_trial_imperfections()]
    remaining_time = duration

    def toggle_goal(key_code: int) -> None:
        link_index = key_code - ord("1")
        if goal is not None and 0 <= link_index < rig.links:
            goal[link_index] *= -1
            print(f"goal: {format_goal(goal[:, 0])}", flush=True)

    def show_step(time: float, plant: ScenarioPlant) -> bool:
        nonlocal remaining_time
        remaining_time -= plant.period
        viewer.show_plant(plant)
        return viewer.is_closed or abs(plant.state.base_position[0, 0]) >= position_limit

    with closing(Viewer(rig, toggle_goal)) as viewer:
        while not viewer.is_closed and remaining_time >= rig.period / 2:
            states = sample_swingup_states(rig.links, 1, rng)
            scenario = Scenario(rig, states, remaining_time, rng, goal, imperfections=imperfections)
            run_scenario(pipeline, scenario, [show_step])
