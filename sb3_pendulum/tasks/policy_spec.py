"""What a policy is for: its task, its rig and its method."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from gymnasium import Space

from sb3_pendulum.model.imperfections import Imperfections, get_standard_imperfections
from sb3_pendulum.model.rig import Rig

#: The attribute of an observation space that holds a spec. Stored models contain this name.
SPACE_ATTRIBUTE = "made_for"


class Method(StrEnum):
    LEARNED = "learned from reward"
    PLANNED = "planned"


@dataclass(frozen=True)
class PolicySpec:
    """The identity of a policy.

    A task's observation space carries the spec. That is the only part of an env that every SB3 algorithm keeps and
    saves, so a stock model has the spec too. It is stored as plain data, which can be read without unpickling.

    Attributes:
        task: A key of `TASKS`.
        rig: The nominal rig, or None if the policy was trained on several.
        simulated_rig: The rig that training simulated, if that was one rig other than the nominal one.
        trial: Whether the policy was trained to run inside the controller, which compensates the rig's delay.
        method: How the policy was obtained.
        covers_imperfections: Whether the trial that the policy was trained for has the rig's standard imperfections.
    """

    task: str
    rig: Rig | None
    simulated_rig: Rig | None = None
    trial: bool = False
    method: Method = Method.LEARNED
    covers_imperfections: bool = False

    @property
    def has_goal(self) -> bool:
        """Whether the policy takes a commanded equilibrium."""
        return self.task == "equilibria"

    def require_rig(self) -> Rig:
        if self.rig is None:
            raise ValueError("this policy was trained on several rigs, and a controller needs one")
        return self.rig

    def get_trial_imperfections(self) -> Imperfections:
        """The imperfections of the trial by which the policy's controller is judged."""
        return get_standard_imperfections(self.require_rig()) if self.covers_imperfections else Imperfections()

    def to_json(self) -> dict[str, Any]:
        rig, actual = (None if rig is None else dict(vars(rig)) for rig in (self.rig, self.simulated_rig))
        return {
            "task": self.task,
            "rig": rig,
            "actual": actual,
            "trial": self.trial,
            "method": self.method.value,
            "covers_imperfections": self.covers_imperfections,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`. Keys with a default are optional."""
        rig, actual = (Rig(**data[key]) if data.get(key) else None for key in ("rig", "actual"))
        method = Method(data.get("method", Method.LEARNED))
        return cls(data["task"], rig, actual, bool(data.get("trial")), method, bool(data.get("covers_imperfections")))

    def attach_to(self, space: Space) -> None:
        setattr(space, SPACE_ATTRIBUTE, self.to_json())

    @classmethod
    def from_space(cls, space: Space | None) -> Self | None:
        """The spec that is attached to `space`, if there is one."""
        data = getattr(space, SPACE_ATTRIBUTE, None)
        return cls.from_json(data) if data else None
