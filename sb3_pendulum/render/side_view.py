"""An anti-aliased side view, drawn without OpenGL."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.state import State

#: The default width and height of a frame, in pixels.
FRAME_SIZE = (640, 368)
BACKGROUND_COLOR = "#fafaf7"
TRACK_COLOR = "#b9bcc2"
BASE_COLOR = "#2b3240"
#: Half of the width and the height of the base, in mean link lengths.
BASE_HALF_SIZE = (0.38, 0.17)
LINK_COLORS = ("#e4572e", "#f3a712", "#2a9d8f", "#3a7ca5", "#8e5ea2")
TRACE_COLOR = "#7f9fd1"
# Pillow draws hard edges, so shapes are drawn this many times larger and averaged down.
_OVERSAMPLING = 3
#: Sizes in mean link lengths. A tip mass adds up to `_MAX_TIP_GROWTH` to the radius of its link's end.
_LINK_RADIUS = 0.07
_MAX_TIP_GROWTH = 0.1
#: The radius of the dots that mark a hinge and a centre of mass.
_MARKER_RADIUS = 0.032
#: The width of the tip's trace at its newest point, in pixels. It tapers towards the oldest.
_TRACE_WIDTH = 2.5
_NO_TRACE = np.empty((0, 2))


class Patch(NamedTuple):
    """A region of a frame that differs from the background. Its corner and size are even, as YUV 4:2:0 requires."""

    left: int
    top: int
    image: Image.Image


class SideView:
    """Draws states of `rig` as RGB arrays of `size` (width, height) that contain the track and the whole chain."""

    def __init__(self, rig: Rig, size: tuple[int, int] = FRAME_SIZE) -> None:
        self._lengths = np.array(rig.link_length)
        self._size = np.array(size)
        # A tip mass is a ball whose radius grows with its fraction of the link's mass.
        self._tip_radii = [
            _LINK_RADIUS + _MAX_TIP_GROWTH * (tip / (tip + mass)) ** (1 / 3)
            for tip, mass in zip(rig.tip_mass, rig.link_mass, strict=True)
        ]
        self._com_fractions = None if rig.link_com is None else np.array(rig.link_com) / self._lengths
        self._base = create_base_joint(rig)
        self._pixels_per_metre = float((self._size / 2 / self._compute_half_extent()).min()) * _OVERSAMPLING
        # All sizes scale with the mean link length, so that rigs of any size look alike.
        self._unit = rig.mean_length * self._pixels_per_metre
        self._large_background = Image.new("RGB", (size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING), BACKGROUND_COLOR)
        self._draw_background(ImageDraw.Draw(self._large_background))
        self.background = self._large_background.reduce(_OVERSAMPLING)
        self._pixels = np.array(self.background)
        self._cached_chain = (b"", Patch(0, 0, self.background))

    def draw_frame(self, state: np.ndarray, goal: np.ndarray | None = None) -> np.ndarray:
        """Return the frame of one state `[x, θ…, v, ω…]`, with an arrow for each link's `goal` if there is one."""
        frame = self._pixels.copy()
        for left, top, image in self.draw_patches(state, goal):
            paste_pixels(frame, left, top, np.asarray(image))
        return frame

    def draw_patches(
        self, state: np.ndarray, goal: np.ndarray | None = None, trace: np.ndarray = _NO_TRACE
    ) -> list[Patch]:
        """Return the patches that `draw_frame` pastes onto the background. `trace` has rows from `locate_tip`."""
        joints = self._locate_pixels(state)
        # The end of the last link hides a short trace.
        if len(trace) and np.hypot(*(trace - joints[-1]).T).max() < _LINK_RADIUS * self._unit / 2:
            trace = _NO_TRACE
        # A balanced chain has the same pixel coordinates in consecutive frames.
        cache_key, patch = self._cached_chain
        if cache_key != (key := joints.tobytes() + trace.tobytes()):
            patch = self._draw_chain(joints, trace)
            self._cached_chain = (key, patch)
        return [patch] if goal is None else [patch, _draw_goal(tuple(goal))]

    def locate_tip(self, state: np.ndarray) -> np.ndarray:
        """The end of the last link, in oversampled pixels."""
        return self._locate_pixels(state)[-1]

    def _locate_pixels(self, state: np.ndarray) -> np.ndarray:
        return np.rint(self._convert_to_pixels(self._locate_points(State.from_vectors(state[:, None]))))

    def _project_points(self, points: np.ndarray) -> np.ndarray:
        """From `[right, back, up]` in the world to `[right, up]` in the picture, both in metres."""
        return points[:, ::2]

    def _compute_half_extent(self) -> np.ndarray:
        """Half of the width and of the height that the picture must contain, in metres."""
        unit = self._base.rig.mean_length
        return np.array([self._base.position_limit + unit / 2, self._lengths.sum() + unit / 3])

    def _locate_points(self, state: State) -> np.ndarray:
        """The points in the world that `_draw_shapes` takes."""
        return self._base.locate_joints(state)

    def _draw_background(self, canvas: ImageDraw.ImageDraw) -> None:
        points = self._convert_to_pixels(self._base.locate_track())
        canvas.line(points.ravel().tolist(), TRACK_COLOR, round(self._unit / 18))
        for x, y in points[[0, -1]]:
            canvas.line([x, y - self._unit / 5, x, y + self._unit / 5], TRACK_COLOR, round(self._unit / 12))

    def _draw_chain(self, joints: np.ndarray, trace: np.ndarray) -> Patch:
        """Draw the trace, the base and the links. Only their bounding box is oversampled."""
        points = np.vstack([joints, trace])
        margin = self._unit / _OVERSAMPLING / 2 + 3
        low = np.clip(points.min(axis=0) / _OVERSAMPLING - margin, 0, self._size - 2).astype(int) // 2 * 2
        high = np.clip(points.max(axis=0) / _OVERSAMPLING + margin, low + 2, self._size + 1).astype(int) // 2 * 2
        image = self._large_background.crop(tuple((np.concatenate([low, high]) * _OVERSAMPLING).tolist()))
        canvas = ImageDraw.Draw(image)
        _draw_trace(canvas, trace - low * _OVERSAMPLING)
        self._draw_shapes(canvas, joints - low * _OVERSAMPLING)
        return Patch(low[0], low[1], image.reduce(_OVERSAMPLING))

    def _draw_shapes(self, canvas: ImageDraw.ImageDraw, points: np.ndarray) -> None:
        canvas.rounded_rectangle(self._compute_box(points[0], *BASE_HALF_SIZE), self._unit / 14, BASE_COLOR)
        self._draw_links(canvas, points)

    def _draw_links(self, canvas: ImageDraw.ImageDraw, joints: np.ndarray) -> None:
        for link in range(len(self._lengths)):
            color = LINK_COLORS[link % len(LINK_COLORS)]
            canvas.line(joints[link : link + 2].ravel().tolist(), color, round(self._unit * 2 * _LINK_RADIUS))
            for end, radius in zip(joints[link : link + 2], (_LINK_RADIUS, self._tip_radii[link]), strict=True):
                canvas.ellipse(self._compute_box(end, radius, radius), color)
            if self._com_fractions is not None:
                com_position = joints[link] + self._com_fractions[link] * (joints[link + 1] - joints[link])
                canvas.ellipse(self._compute_box(com_position, _MARKER_RADIUS, _MARKER_RADIUS), BASE_COLOR)
        for hinge in joints[:-1]:
            canvas.ellipse(self._compute_box(hinge, _MARKER_RADIUS, _MARKER_RADIUS), BACKGROUND_COLOR)

    def _compute_box(self, centre: np.ndarray, half_width: float, half_height: float) -> list[float]:
        """The corners of a box whose size is in mean link lengths."""
        half = self._unit * np.array([half_width, half_height])
        return [*(centre - half), *(centre + half)]

    def _convert_to_pixels(self, points: np.ndarray) -> np.ndarray:
        """From points in the world to oversampled pixels."""
        return self._size * (_OVERSAMPLING / 2) + self._project_points(points) * [1, -1] * self._pixels_per_metre


def paste_pixels(frame: np.ndarray, left: int, top: int, pixels: np.ndarray) -> None:
    """Copy `pixels` into `frame` at (`left`, `top`), clipped to the frame."""
    box = frame[top : top + pixels.shape[0], left : left + pixels.shape[1]]
    box[...] = pixels[: box.shape[0], : box.shape[1]]


def _draw_trace(canvas: ImageDraw.ImageDraw, points: np.ndarray) -> None:
    max_width = round(_TRACE_WIDTH * _OVERSAMPLING)
    for index in range(max_width):
        section = points[index * len(points) // max_width : (index + 1) * len(points) // max_width + 1]
        if len(section) > 1:
            canvas.line(section.ravel().tolist(), TRACE_COLOR, index + 1)


@lru_cache(maxsize=64)
def _draw_goal(goal: tuple[float, ...]) -> Patch:
    """Draw the word "goal", and an arrow up or down in each link's colour."""
    image = Image.new("RGB", (144 + 72 * len(goal), 72), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    canvas.text((0, 36), "goal", BASE_COLOR, anchor="lm", font_size=54)
    for link, sign in enumerate(goal):
        corners = np.array([[-27, 27], [27, 27], [0, -27]]) * [1, sign] + [164 + 72 * link, 36]
        canvas.polygon(corners.ravel().tolist(), LINK_COLORS[link % len(LINK_COLORS)])
    return Patch(10, 8, image.reduce(_OVERSAMPLING))
