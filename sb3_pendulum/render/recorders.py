"""Frame subsampling for the video recorders of Gymnasium and SB3."""

from typing import Any

from sb3_pendulum.render.video import FPS


def subsample_frames(recorder: Any) -> Any:
    """Make a recorder capture about 50 frames per simulated second instead of one per step, and return it.

    The video plays in real time. The recorder's `video_length` counts the captured frames.

    Args:
        recorder: Gymnasium's `RecordVideo`, for single or vector envs, or SB3's `VecVideoRecorder`.
    """
    if "frames_per_sec" not in vars(recorder):
        raise TypeError(f"recorder must be a RecordVideo or a VecVideoRecorder, got {type(recorder).__name__}")
    stride = max(1, round(recorder.frames_per_sec / FPS))
    capture_frame = recorder._capture_frame
    step_index = 0

    def capture_frame_at_stride() -> None:
        nonlocal step_index
        step_index = step_index + 1 if recorder.recorded_frames else 0
        if step_index % stride == 0:
            capture_frame()

    recorder._capture_frame = capture_frame_at_stride
    recorder.frames_per_sec /= stride
    return recorder
