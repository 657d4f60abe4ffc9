"""The pixel format and the encoder options of each kind of video file.

Frames reach ffmpeg in the encoder's own pixel format. It would spend most of its time converting the static background
from RGB, and would buffer a whole GIF to choose a palette.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ImageColor import getrgb

from sb3_pendulum.render.arm_view import COLUMN_COLOR, FLOOR_COLOR
from sb3_pendulum.render.side_view import BACKGROUND_COLOR, BASE_COLOR, LINK_COLORS, TRACE_COLOR, TRACK_COLOR

#: The affine 3×4 matrix from RGB to the Y, Cb and Cr of ITU-R BT.601.
_RGB_TO_YUV = (0.2568, 0.5041, 0.0979, 16, -0.1482, -0.2910, 0.4392, 128, 0.4392, -0.3678, -0.0714, 128)
_PALETTE_SIZE = 256


class VideoFormat(NamedTuple):
    """How frames are passed to ffmpeg, and how it encodes them.

    Attributes:
        pixel_format: ffmpeg's name for the raw frames.
        convert_image: From an RGB image to the planes of that format.
        subsampling: The factor of each plane.
        options: Of the encoder.
        palette: Follows the planes of each frame.
        max_fps: Frames are skipped to stay within this rate.
    """

    pixel_format: str
    convert_image: Callable[[Image.Image], list[np.ndarray]]
    subsampling: tuple[int, ...]
    options: str
    palette: bytes = b""
    max_fps: float = math.inf


def _convert_to_yuv(image: Image.Image) -> list[np.ndarray]:
    """Return the luma plane of `image`, and its two chroma planes at half the resolution."""
    y, cb, cr = image.convert("RGB", _RGB_TO_YUV).split()
    return [np.asarray(plane) for plane in (y, cb.reduce(2), cr.reduce(2))]


@cache
def _create_palette_image() -> Image.Image:
    """An image whose palette has the colours of the views, and blends of them for anti-aliased edges."""
    names = (BACKGROUND_COLOR, BASE_COLOR, TRACK_COLOR, TRACE_COLOR, COLUMN_COLOR, *LINK_COLORS)
    background, *others = np.array([getrgb(name) for name in names])
    colors = [background, getrgb(FLOOR_COLOR), *others]
    colors += [background + fraction * (color - background) for color in others for fraction in (1 / 3, 2 / 3)]
    colors += [(first + second) / 2 for first, second in combinations(others, 2)]
    image = Image.new("P", (1, 1))
    image.putpalette(np.rint(colors).astype(np.uint8).tobytes())
    return image


def _convert_to_indices(image: Image.Image) -> list[np.ndarray]:
    return [np.asarray(image.quantize(palette=_create_palette_image(), dither=Image.Dither.NONE))]


def _pack_palette() -> bytes:
    """The palette as ffmpeg's native-endian ARGB. Its encoder picks an unused entry to mark unchanged pixels."""
    colors = np.resize(_create_palette_image().getpalette() or [], (_PALETTE_SIZE, 3))
    return (0xFF000000 + colors @ [0x10000, 0x100, 1]).astype(np.uint32).tobytes()


#: The format of each suffix. A GIF's frame delays are multiples of 10 ms, so ffmpeg rounds each frame's time to that.
VIDEO_FORMATS = {
    ".mp4": VideoFormat("yuv420p", _convert_to_yuv, (1, 2, 2), "-vcodec libx264 -preset ultrafast -crf 18 -threads 1"),
    ".gif": VideoFormat("pal8", _convert_to_indices, (1,), "-loop 0 -threads 1", _pack_palette(), max_fps=25),
}
