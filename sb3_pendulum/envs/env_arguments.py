"""From the arguments of an env to its simulator."""

from collections.abc import Mapping
from typing import Any

from sb3_pendulum.envs.registration import BASE_ENV_IDS
from sb3_pendulum.sim.simulator import Simulator
from sb3_pendulum.tasks import create_simulator


def create_env_simulator(task: str, base: str, count: int, settings: Mapping[str, Any]) -> Simulator[Any]:
    """The simulator of the env for `task` and `base`. That base is the default of every rig that is not a file."""
    arguments = {**settings, **{name: _set_default_base(settings.get(name), base) for name in ("rig", "actual")}}
    if arguments["rig"] is None:
        arguments.setdefault("base", base)
    simulator = create_simulator(task, count, **arguments)
    if (rig_base := simulator.rig.base) != base:
        simulator.close()
        raise ValueError(
            f'{BASE_ENV_IDS[base][task]} needs base = "{base}", but the rig has base = "{rig_base}": '
            f"use {BASE_ENV_IDS[rig_base][task]}"
        )
    return simulator


def _set_default_base(rig: object, base: str) -> object:
    if isinstance(rig, list):
        return [_set_default_base(item, base) for item in rig]
    # An empty dict is no rig: as `actual`, it stands for the nominal one.
    return ({"base": base, **rig} if rig else None) if isinstance(rig, Mapping) else rig
