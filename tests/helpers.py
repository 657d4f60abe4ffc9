"""Shared assertions, and independent readers for the files that the package writes."""

import imageio_ffmpeg
import numpy as np
import pytest

from sb3_pendulum import SeparateClipPPO


def open_onnx_session(path):
    """Return an onnxruntime session for `path`, or skip the test where onnxruntime is not installed."""
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed: it has no build for 3.15")
    options = onnxruntime.SessionOptions()
    # The default thread pool busy-waits on every core, which more than doubles the CPU time of these small graphs.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def read_video(path):
    """Return ffmpeg's metadata for the video at `path`, and an iterator over its RGB frames."""
    reader = imageio_ffmpeg.read_frames(str(path))
    metadata = next(reader)
    width, height = metadata["size"]
    return metadata, (np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader)


def assert_error_line(outcome, expected_text):
    """Assert that `outcome`, a result of the `cli` fixture, is a failure with one error line that has the text."""
    status, _, errors = outcome
    assert status != 0
    assert errors.count("\n") == 1, errors
    assert expected_text in errors


def record_rollout_starts(monkeypatch):
    """Return a list that receives, at each PPO update, the model's `num_timesteps` before that rollout."""
    rollout_starts = []
    original_train = SeparateClipPPO.train

    def record_and_train(model):
        rollout_starts.append(model.num_timesteps - model.n_steps * model.n_envs)
        original_train(model)

    monkeypatch.setattr(SeparateClipPPO, "train", record_and_train)
    return rollout_starts
