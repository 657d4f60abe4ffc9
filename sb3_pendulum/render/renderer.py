"""The render modes of the envs."""

from typing import Any

import numpy as np

from sb3_pendulum.render.viewer import Viewer, has_display
from sb3_pendulum.render.views import get_cached_view
from sb3_pendulum.sim.simulator import Simulator
from sb3_pendulum.validation import validate_choices

RENDER_MODES = ["rgb_array", "human"]
#: The viewer opens again if one of these rig keys changes.
_SHAPE_KEYS = ("link_length", "arm_length")


class Renderer:
    """Draws a simulator's episodes in the given render mode, or not at all."""

    def __init__(self, simulator: Simulator[Any], mode: str | None) -> None:
        validate_choices("render_mode", [] if mode is None else [mode], RENDER_MODES)
        self._simulator = simulator
        self._mode = mode
        self.viewer: Viewer | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "viewer": None}

    def get_metadata(self) -> dict[str, list[str] | float]:
        """Return the rendering keys of `metadata`. Env checkers try every mode, so "human" requires a display."""
        modes = RENDER_MODES if self._mode == "human" or has_display() else ["rgb_array"]
        return {"render_modes": modes, "render_fps": self.frame_rate}

    @property
    def frame_rate(self) -> float:
        """The rate at which one frame per step plays in real time. It is an int if it is integral."""
        rate = round(1 / self._simulator.period, 6)
        return int(rate) if rate.is_integer() else rate

    def update_viewer(self) -> None:
        """In the mode "human", show the current state in the viewer, which opens on the first call."""
        if self._mode == "human":
            rig = self._simulator.rig
            if self.viewer is None or any(getattr(self.viewer.rig, key) != getattr(rig, key) for key in _SHAPE_KEYS):
                self.close()
                self.viewer = Viewer(rig)
            self.viewer.show_plant(self._simulator.plant)

    def draw_frames(self) -> tuple[np.ndarray, ...] | None:
        """In the mode "rgb_array", return one frame per episode."""
        if self._mode != "rgb_array":
            return None
        task = self._simulator.task
        goals = task.goals.T if hasattr(task, "goals") else [None] * len(task.rigs)
        scenes = zip(task.rigs, self._simulator.states, goals, strict=True)
        return tuple(get_cached_view(rig).draw_frame(state, goal) for rig, state, goal in scenes)

    def close(self) -> None:
        if self.viewer is not None:
            self.viewer.close()
