"""An oblique view of a rotary rig from above, drawn without OpenGL."""

import numpy as np
from PIL import ImageDraw

from sb3_pendulum.model.state import State
from sb3_pendulum.render.side_view import BASE_COLOR, TRACK_COLOR, SideView

#: The camera is this far above the arm's plane, and this far to the left of the arm at an angle of 0.
CAMERA_ELEVATION_DEGREES = 22
CAMERA_AZIMUTH_DEGREES = 35
COLUMN_COLOR = "#8b919c"
FLOOR_COLOR = "#ebebe6"
#: In mean link lengths.
ARM_RADIUS = 0.05
_COLUMN_RADIUS = 0.14
_FLOOR_CLEARANCE = 0.15
_END_STOP_HALF_HEIGHT = 0.1
_MARGIN = 0.2
#: The column's radius is at most this fraction of the arm's length.
_MAX_COLUMN_FRACTION = 0.4

_ELEVATION, _AZIMUTH = np.radians([CAMERA_ELEVATION_DEGREES, CAMERA_AZIMUTH_DEGREES])
#: The orthographic projection from `[right, back, up]` in the world to `[right, up]` in the picture.
_PROJECTION = np.array(
    [
        [np.cos(_AZIMUTH), -np.sin(_AZIMUTH), 0],
        [np.sin(_AZIMUTH) * np.sin(_ELEVATION), np.cos(_AZIMUTH) * np.sin(_ELEVATION), np.cos(_ELEVATION)],
    ]
)


def compute_column_size(arm_length: float, link_lengths: tuple[float, ...]) -> tuple[float, float]:
    """The radius and the height in metres of the column that carries the arm. The hanging chain clears the floor."""
    unit = float(np.mean(link_lengths))
    return min(_COLUMN_RADIUS * unit, _MAX_COLUMN_FRACTION * arm_length), sum(link_lengths) + _FLOOR_CLEARANCE * unit


class ArmView(SideView):
    """Draws the arm on its column, the circle of its tip with any end stops, and the chain."""

    def _project_points(self, points: np.ndarray) -> np.ndarray:
        return points @ _PROJECTION.T

    def _compute_half_extent(self) -> np.ndarray:
        arm_length, chain_length = self._base.lever_arm, self._lengths.sum()
        # Every point of the chain is within this distance of the top of the column.
        reach = np.hypot(arm_length, chain_length)
        floor_depth = self._get_column_size()[1] * np.cos(_ELEVATION) + arm_length * np.sin(_ELEVATION)
        height = chain_length + arm_length * np.sin(_ELEVATION)
        return np.array([reach, max(height, floor_depth)]) + _MARGIN * self._base.rig.mean_length

    def _draw_background(self, canvas: ImageDraw.ImageDraw) -> None:
        hub, foot = self._convert_to_pixels(np.array([[0, 0, 0], [0, 0, -self._get_column_size()[1]]]))
        self._draw_disc(canvas, foot, self._base.lever_arm, FLOOR_COLOR)
        self._draw_track(canvas, self._convert_to_pixels(self._base.locate_track()))
        if self._base.has_end_stops:
            offsets = _END_STOP_HALF_HEIGHT * self._base.rig.mean_length * np.array([[0, 0, -1], [0, 0, 1]])
            for position in (-self._base.end_stop, self._base.end_stop):
                ends = self._convert_to_pixels(self._base.locate_hinge(position)[0] + offsets)
                canvas.line(ends.ravel().tolist(), TRACK_COLOR, round(self._unit / 16))
        self._draw_column(canvas, hub)

    def _locate_points(self, state: State) -> np.ndarray:
        """The top of the column, and then the hinges and the tip."""
        return np.vstack([np.zeros(3), super()._locate_points(state)])

    def _draw_shapes(self, canvas: ImageDraw.ImageDraw, points: np.ndarray) -> None:
        """The plane of the chain is normal to the arm, so all of the chain is in front of it or all is behind it."""
        hub, joints = points[0], points[1:]
        is_chain_behind = joints[0, 1] < hub[1]
        if is_chain_behind:
            self._draw_links(canvas, joints)
            self._draw_column(canvas, hub)
        canvas.line(points[:2].ravel().tolist(), BASE_COLOR, round(2 * ARM_RADIUS * self._unit))
        for end in points[:2]:
            canvas.ellipse(self._compute_box(end, ARM_RADIUS, ARM_RADIUS), BASE_COLOR)
        if not is_chain_behind:
            self._draw_links(canvas, joints)

    def _get_column_size(self) -> tuple[float, float]:
        return compute_column_size(self._base.lever_arm, self._base.rig.link_length)

    def _draw_column(self, canvas: ImageDraw.ImageDraw, hub: np.ndarray) -> None:
        radius, height = self._get_column_size()
        foot = hub + np.array([0, height * np.cos(_ELEVATION) * self._pixels_per_metre])
        half_width = np.array([radius * self._pixels_per_metre, 0])
        canvas.rectangle([*(hub - half_width), *(foot + half_width)], COLUMN_COLOR)
        self._draw_disc(canvas, foot, radius, COLUMN_COLOR)
        self._draw_disc(canvas, hub, radius, BASE_COLOR)
        offsets = self._convert_to_pixels(self._base.locate_track()) - self._convert_to_pixels(np.zeros((1, 3)))
        # The near half of the track passes in front of the column.
        self._draw_track(canvas, hub + offsets[offsets[:, 1] > 0])

    def _draw_track(self, canvas: ImageDraw.ImageDraw, points: np.ndarray) -> None:
        canvas.line(points.ravel().tolist(), TRACK_COLOR, round(self._unit / 30), "curve")

    def _draw_disc(self, canvas: ImageDraw.ImageDraw, centre: np.ndarray, radius: float, color: str) -> None:
        """Draw a level disc whose `radius` is in metres."""
        half_width = radius / self._base.rig.mean_length
        canvas.ellipse(self._compute_box(centre, half_width, half_width * np.sin(_ELEVATION)), color)
