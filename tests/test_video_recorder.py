"""The video recorders of Gymnasium and SB3, which need the `recorder` extra. `make test-recorder` installs it."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecVideoRecorder

from sb3_pendulum import ENV_ID, as_vec_env, subsample_frames

moviepy = pytest.importorskip("moviepy", reason='moviepy is not installed: it comes with the "recorder" extra')


def make_recorder(recorder_type, directory, control_rate):
    """Return a recorder around an env whose `control_rate` was set after its construction."""
    if recorder_type == "gymnasium":
        env = gym.make(ENV_ID, render_mode="rgb_array")
        env.unwrapped.control_rate = control_rate
        return gym.wrappers.RecordVideo(env, str(directory))
    env = gym.make_vec(ENV_ID, 1, render_mode="rgb_array")
    env.control_rate = control_rate
    if recorder_type == "gymnasium_vector":
        return gym.wrappers.vector.RecordVideo(env, str(directory))
    return VecVideoRecorder(as_vec_env(env), str(directory), lambda step: step == 0)


@pytest.mark.parametrize("recorder_type", ["gymnasium", "gymnasium_vector", "sb3"])
@pytest.mark.parametrize(("control_rate", "subsample", "expected_fps"), [(25, False, 25), (500, True, 50)])
def test_recorder_writes_real_time_video(recorder_type, control_rate, subsample, expected_fps, tmp_path):
    recorder = make_recorder(recorder_type, tmp_path / "videos", control_rate)
    if subsample:
        recorder = subsample_frames(recorder)
    recorder.reset()
    for _ in range(round(0.2 * control_rate)):
        recorder.step(np.ones(1 if recorder_type == "gymnasium" else (1, 1)))
    recorder.close()
    with moviepy.VideoFileClip(next(tmp_path.glob("videos/*.mp4"))) as clip:
        assert clip.fps == expected_fps
        assert clip.duration == pytest.approx(0.2, abs=1.1 / expected_fps)


def test_subsample_frames_rejects_plain_env():
    with pytest.raises(TypeError, match="RecordVideo"):
        subsample_frames(gym.make(ENV_ID))
