"""Drawing scenes, and encoding them as an MP4 or a GIF."""

import math
import os
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image

from sb3_pendulum.atomic_io import DISK_FULL_ERRNOS, write_atomically
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.render.overlay import Overlay
from sb3_pendulum.render.side_view import FRAME_SIZE, Patch, SideView, paste_pixels
from sb3_pendulum.render.video_formats import VIDEO_FORMATS, VideoFormat
from sb3_pendulum.render.views import create_view

#: The default frame rate, in frames per second.
FPS = 50
#: The state and the goal that one frame shows.
Scene = tuple[np.ndarray, np.ndarray | None]
_MAX_ERROR_CHARACTERS = 300


class VideoSequence(NamedTuple):
    """The content of a video: `rig` in each of `scenes`, at `fps` frames per second.

    Attributes:
        commands: The drive's command in each scene, in the rig's `command_unit`. Only the overlay "command" needs them.
        overlay: Any of `OVERLAY_NAMES`.
        size: The even width and height of the view, in pixels. A status bar adds to the height.
    """

    rig: Rig
    scenes: Iterable[Scene]
    fps: float
    commands: Sequence[float] = ()
    overlay: Collection[str] = ()
    size: tuple[int, int] = FRAME_SIZE


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in VIDEO_FORMATS:
        raise ValueError(f"a video's name must end in {' or '.join(VIDEO_FORMATS)}, got {path.name!r}")


def write_video(sequence: VideoSequence, path: str | Path) -> Path:
    """Draw and encode the scenes of `sequence` one at a time, and return `path`. No display is needed."""
    path = Path(path)
    check_video_path(path)
    video_format = VIDEO_FORMATS[path.suffix.lower()]
    stride = max(1, math.ceil(sequence.fps / video_format.max_fps))
    view = create_view(sequence.rig, sequence.size)
    overlay = Overlay(sequence.overlay, view, sequence.rig, sequence.fps, sequence.commands)
    frames = _compose_frames(overlay.background, _draw_scenes(view, overlay, sequence.scenes, stride), video_format)
    width, height = overlay.background.size
    options = f"-f rawvideo -pix_fmt {video_format.pixel_format} -s {width}x{height} -r {sequence.fps / stride} -i -"
    with write_atomically(path) as temporary_path:
        command = [
            get_ffmpeg_exe(),
            "-y",
            "-v",
            "error",
            *options.split(),
            *video_format.options.split(),
            temporary_path.absolute(),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as encoder:
            assert encoder.stdin is not None
            # The pipe breaks if the encoder fails. Its own message then names the cause.
            with suppress(BrokenPipeError):
                encoder.stdin.writelines(frames)
            error_output = encoder.communicate()[1].decode(errors="replace").strip()
        for error_number in DISK_FULL_ERRNOS:
            if os.strerror(error_number) in error_output:
                raise OSError(error_number, error_output)
        if encoder.returncode:
            reason = error_output[-_MAX_ERROR_CHARACTERS:]
            raise OSError(f"ffmpeg could not write {path.name}, and exited with {encoder.returncode}: {reason}")
    return path


def _draw_scenes(view: SideView, overlay: Overlay, scenes: Iterable[Scene], stride: int) -> Iterator[list[Patch]]:
    """Yield the patches of every `stride`-th scene. The trace passes through all scenes."""
    for index, (state, goal) in enumerate(scenes):
        overlay.extend_trace(state)
        if index % stride == 0:
            yield [*view.draw_patches(state, goal, overlay.trace), *overlay.draw_status(index)]


def _compose_frames(
    background: Image.Image, frames: Iterable[list[Patch]], video_format: VideoFormat
) -> Iterator[bytes]:
    """Yield each frame in the encoder's pixel format. Consecutive equal frames or patches are converted once."""
    background_planes = video_format.convert_image(background)
    converted_patches: dict[int, tuple[Image.Image, list[np.ndarray]]] = {}
    for patches, repeats in groupby(frames):
        planes = [plane.copy() for plane in background_planes]
        for index, (left, top, image) in enumerate(patches):
            if index not in converted_patches or converted_patches[index][0] is not image:
                converted_patches[index] = (image, video_format.convert_image(image))
            _, patch_planes = converted_patches[index]
            for plane, patch_plane, factor in zip(planes, patch_planes, video_format.subsampling, strict=True):
                paste_pixels(plane, left // factor, top // factor, patch_plane)
        frame = np.concatenate(planes, axis=None).tobytes() + video_format.palette
        for _ in repeats:
            yield frame
