"""An env's arguments as attributes that can be read and set while it runs."""

from collections.abc import Sequence
from typing import Any

from sb3_pendulum.model.rig import RIG_NAMES
from sb3_pendulum.render.renderer import Renderer
from sb3_pendulum.sim.simulator import Simulator
from sb3_pendulum.tasks.equilibria import format_goal, parse_goals
from sb3_pendulum.tasks.swingup import LIMITS
from sb3_pendulum.validation import validate_float

#: Parameters that have one value for all envs of a batch.
_BATCH_PARAMETERS = ("physics_steps", "period", "spread", "threads")
#: Parameters that exist only if the task lists them in its `options`.
_TASK_PARAMETERS = ("goal", *LIMITS)
_PARAMETERS = frozenset(["rig", "actual", "state", *RIG_NAMES, *_TASK_PARAMETERS, *_BATCH_PARAMETERS])


class RuntimeParameters:
    """A mixin with which `env.cart_mass = 2` and `env.rig = …` take effect immediately, within the current episode.

    On a vector env, an attribute is read from the first env and set for all. `get_parameter` and `set_parameter`
    address individual envs.
    """

    simulator: Simulator[Any]
    renderer: Renderer
    metadata: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if not self.has_parameter(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self.get_parameter(name, [0])[0]

    def __setattr__(self, name: str, value: object) -> None:
        # The set lookup saves a method call for the ordinary attributes that every step assigns.
        if name in _PARAMETERS and self.has_parameter(name):
            self.set_parameter(name, value, range(self.simulator.count))
        else:
            super().__setattr__(name, value)

    def has_parameter(self, name: str) -> bool:
        return name in _PARAMETERS and (name not in _TASK_PARAMETERS or name in self.simulator.task.options)

    def get_parameter(self, name: str, env_indices: Sequence[int]) -> list[Any]:
        """Return the value of the parameter `name` in each of the envs at `env_indices`."""
        simulator = self.simulator
        if name in _BATCH_PARAMETERS:
            return [simulator.period if name == "period" else simulator.settings[name]] * len(env_indices)
        if name == "goal":
            return [format_goal(simulator.task.goals[:, index]) for index in env_indices]
        if name in RIG_NAMES:
            return [getattr(simulator.task.rigs[index], name) for index in env_indices]
        if name in LIMITS:
            return getattr(simulator.task, name)[list(env_indices)].tolist()
        if name == "state":
            return list(simulator.states[list(env_indices)])
        rigs = simulator.task.rigs if name == "rig" else simulator.actual
        return [rigs[index] for index in env_indices]

    def set_parameter(self, name: str, value: Any, env_indices: Sequence[int]) -> None:
        """Set the parameter `name` in the envs at `env_indices`. A dict for `rig` changes only the keys that it has."""
        simulator = self.simulator
        indices = list(env_indices)
        if name == "state":
            raise AttributeError('state is read-only: set it with env.reset(options={"state": …})')
        if name in _BATCH_PARAMETERS:
            if len(set(indices)) < simulator.count:
                raise ValueError(f"{name} is shared by all {simulator.count} envs of the batch: set it for all of them")
            simulator.change_settings(**{name: value})
        elif name == "goal":
            simulator.task.goals[:, indices] = parse_goals(value, simulator.task.links, len(indices)).T
        elif name in LIMITS:
            getattr(simulator.task, name)[indices] = validate_float(name, value, *LIMITS[name])
        else:
            overrides = {name: value} if name in RIG_NAMES else value
            simulator.change_rigs(indices, lambda rig: rig.changed_to(overrides), nominal=name != "actual")
        self.metadata["render_fps"] = self.renderer.frame_rate
