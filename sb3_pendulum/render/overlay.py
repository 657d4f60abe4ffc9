"""What a video can show besides the rig: the time and the command in a status bar, and the trace of the tip."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.render.side_view import BACKGROUND_COLOR, BASE_COLOR, TRACK_COLOR, Patch, SideView
from sb3_pendulum.validation import validate_choices

OVERLAY_NAMES = ("time", "command", "trace")
#: The duration of the trace, for the default rig. It scales with the links' natural period.
_TRACE_SECONDS = 1.5
#: Sizes in pixels.
_BAR_HEIGHT = 32
_FONT_SIZE = 16
_MARGIN = 12
_GAUGE_HALF_SIZE = (60, 5)
#: The distance from the right edge to the gauge, which the command's value occupies.
_VALUE_WIDTH = 140
#: The full command is shown with this many significant digits, and any other with as many decimals.
_COMMAND_DIGITS = 3


def parse_overlay(overlay: bool | str | Iterable[str]) -> tuple[str, ...]:
    """The names that `overlay` selects: all or none for a bool, and otherwise one or several of `OVERLAY_NAMES`."""
    if isinstance(overlay, bool):
        return OVERLAY_NAMES if overlay else ()
    names = tuple(overlay) if isinstance(overlay, Iterable) and not isinstance(overlay, str) else (overlay,)
    validate_choices("overlay", names, OVERLAY_NAMES)
    return names


class Overlay:
    """The overlays with these `names`, for a video of `view` with `fps` scenes per second and one command per scene.

    Attributes:
        background: That of `view`, with room for the status bar below it, where it never hides the rig.
        trace: The recent positions of the tip, for `SideView.draw_patches`.
    """

    def __init__(self, names: Collection[str], view: SideView, rig: Rig, fps: float, commands: Sequence[float]) -> None:
        self._names = parse_overlay(names)
        if "command" in names and not len(commands):
            raise ValueError('the overlay "command" needs the commands of the scenes')
        self._view = view
        self._rig = rig
        self._fps = fps
        self._commands = commands
        self._has_status = "time" in names or "command" in names
        self._trace_length = max(2, round(_TRACE_SECONDS * rig.time_scale * fps))
        self.trace = np.empty((0, 2))
        self.background = ImageOps.expand(view.background, (0, 0, 0, _BAR_HEIGHT if self._has_status else 0))

    def extend_trace(self, state: np.ndarray) -> None:
        if "trace" in self._names:
            self.trace = np.vstack([self.trace, self._view.locate_tip(state)])[-self._trace_length :]

    def draw_status(self, scene_index: int) -> list[Patch]:
        if not self._has_status:
            return []
        width, top = self._view.background.size
        image = Image.new("RGB", (width, _BAR_HEIGHT), BACKGROUND_COLOR)
        canvas = ImageDraw.Draw(image)
        if "time" in self._names:
            _draw_text(canvas, _MARGIN, f"{scene_index / self._fps:.2f} s")
        if "command" in self._names:
            self._draw_command(canvas, width - _VALUE_WIDTH, self._commands[scene_index])
        return [Patch(0, top, image)]

    def _draw_command(self, canvas: ImageDraw.ImageDraw, right: int, command: float) -> None:
        """Draw a gauge that spans the drive's range and ends at the column `right`, and then the value."""
        half_width, half_height = _GAUGE_HALF_SIZE
        zero = right - half_width
        top, bottom = _BAR_HEIGHT // 2 - half_height, _BAR_HEIGHT // 2 + half_height
        canvas.rectangle([zero - half_width, top, right, bottom], outline=TRACK_COLOR)
        start, end = sorted([zero, zero + round(half_width * command / self._rig.max_command)])
        canvas.rectangle([start, top, end, bottom], BASE_COLOR)
        decimals = max(0, _COMMAND_DIGITS - 1 - int(np.floor(np.log10(self._rig.max_command))))
        # Pillow's built-in font has no superscripts.
        _draw_text(canvas, right + _MARGIN, f"{command:+z.{decimals}f} {self._rig.command_unit.replace('²', '^2')}")


def _draw_text(canvas: ImageDraw.ImageDraw, left: int, text: str) -> None:
    canvas.text((left, _BAR_HEIGHT // 2), text, BASE_COLOR, _load_font(), anchor="lm")


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(_FONT_SIZE)
