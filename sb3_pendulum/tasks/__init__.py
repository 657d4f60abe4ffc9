"""The tasks: observations, rewards and termination."""

from typing import Any

from gymnasium import spaces

from sb3_pendulum.model.rig import RIG_NAMES, SYNONYMS, Rig, RigLike
from sb3_pendulum.sim.simulator import Simulator
from sb3_pendulum.tasks.base import Task
from sb3_pendulum.tasks.equilibria import Equilibria
from sb3_pendulum.tasks.observation import create_observation_space
from sb3_pendulum.tasks.policy_spec import PolicySpec
from sb3_pendulum.tasks.swingup import Swingup
from sb3_pendulum.validation import validate_choices

TASKS: dict[str, type[Task]] = {task.name: task for task in (Swingup, Equilibria)}
_SIMULATOR_OPTIONS = ("physics_steps", "period", "spread", "actual", "threads")
_SYNONYMS = {**SYNONYMS, "period": ("dt", "tau", "timestep"), "physics_steps": ("frame_skip", "substeps")}


def create_policy_space(spec: PolicySpec) -> spaces.Box:
    """The observation space of a policy, which carries its `spec`."""
    space = create_observation_space(spec.require_rig().links, TASKS[spec.task].lowest_extra)
    spec.attach_to(space)
    return space


def create_simulator(task: str, count: int, /, rig: RigLike = None, **settings: Any) -> Simulator[Any]:
    """A simulator of `count` episodes, from an env's arguments: those of the rig, the task and the simulator."""
    task_type = TASKS[task]
    # The envs consume `reward`. It is listed for the error message.
    valid_names = [*RIG_NAMES, "rig", "reward", *task_type.options, *_SIMULATOR_OPTIONS]
    validate_choices("env argument", settings, valid_names, _SYNONYMS)
    quantities, options, simulation = (
        {name: settings[name] for name in names if name in settings}
        for names in (RIG_NAMES, task_type.options, _SIMULATOR_OPTIONS)
    )
    nominal = Rig(**quantities) if rig is None else Rig.of(rig, quantities.get("links"))
    if rig is not None and quantities:
        nominal = nominal.updated(**quantities)
    return Simulator(task_type(nominal, count, **options), **simulation)
