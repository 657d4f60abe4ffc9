"""The interface of a recipe."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.ppo import SeparateClipPPO
from sb3_pendulum.recipes.hooks import Hooks
from sb3_pendulum.recipes.progress import Progress


@dataclass(frozen=True)
class Recipe(ABC):
    """The settings of a training, and the method that runs it.

    Attributes:
        rig: The rig to train for.
        steps: The budget, in steps of 10 ms.
    """

    name: ClassVar[str]
    task: ClassVar[str] = "swingup"
    #: The longest chain that it is tuned for.
    tuned_links: ClassVar[int]
    rig: Rig
    steps: int

    @abstractmethod
    def train(
        self, seed: int, progress: Progress, model: SeparateClipPPO | None = None, hooks: Hooks | None = None
    ) -> SeparateClipPPO:
        """Train from the start, or resume from a `model` that was saved with `progress`."""

    @property
    def expected_steps(self) -> int:
        """The initial total of a progress bar."""
        return self.steps

    def get_warning(self) -> str | None:
        """A warning to show before the training starts."""
        if self.rig.links <= self.tuned_links:
            return None
        return (
            f"the {self.name} recipe has no tuned settings for {self.rig.links} links, only for up to "
            f"{self.tuned_links}: it may use all of its {self.steps:,} steps and still fail"
        )

    def to_json(self) -> dict[str, Any]:
        """The name, and all fields but the rig."""
        return {"name": self.name, **{key: value for key, value in asdict(self).items() if key != "rig"}}

    @classmethod
    def from_json(cls, rig: Rig, data: dict[str, Any]) -> Self:
        return cls(rig, **{key: value for key, value in data.items() if key != "name"})
