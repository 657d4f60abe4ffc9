"""A video of one episode of any Gymnasium env, from the frames that the env renders."""

import os
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
from imageio_ffmpeg import write_frames
from stable_baselines3.common.base_class import BaseAlgorithm

_DEFAULT_FPS = 30


def render_frame(env: gym.Env) -> np.ndarray:
    """Return the env's RGB frame. Raise an error that names the remedy if it cannot render one."""
    # The envs initialize pygame's display and audio, which print errors on a machine without them.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise ValueError("a video needs an env with the render mode rgb_array")
    try:
        return np.ascontiguousarray(env.render(), dtype=np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f'a video needs this package\'s "classics" extra ({error})') from None
    except Exception as error:
        raise RuntimeError(f"the env cannot render a video: {error}") from error


def record_episode(model: BaseAlgorithm, env: gym.Env, seed: int, path: Path) -> None:
    """Write one episode with deterministic actions to the MP4 file `path`."""
    observation, _ = env.reset(seed=seed)
    frame = render_frame(env)
    height, width, _ = frame.shape
    fps = env.metadata.get("render_fps", _DEFAULT_FPS)
    encoder = write_frames(
        str(path.absolute()),
        (width, height),
        fps=fps,
        macro_block_size=2,
        ffmpeg_log_level="error",
        output_params=["-preset", "veryfast", "-threads", "1"],
    )
    with closing(encoder):
        encoder.send(None)
        encoder.send(frame)
        terminated = truncated = False
        while not (terminated or truncated):
            action = model.predict(observation, deterministic=True)[0]
            observation, _, terminated, truncated, _ = env.step(action if action.ndim else action.item())
            encoder.send(render_frame(env))
    # The encoder does not report ffmpeg's exit status.
    if not path.is_file() or not path.stat().st_size:
        raise OSError(f"ffmpeg could not write {path.name}")
