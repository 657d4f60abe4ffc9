"""GIFs, overlays and the plot of an episode."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_error_line, read_video
from PIL import Image, ImageSequence
from stub_policies import ZeroPolicy

from sb3_pendulum import ENV_ID, Controller, Rig, load_pretrained, plot_episode, record_video
from sb3_pendulum.evaluation import dispatch, episode_plot, video_recording
from sb3_pendulum.evaluation.plots import create_figure
from sb3_pendulum.evaluation.score import Score
from sb3_pendulum.render import overlay
from sb3_pendulum.render.video import VideoSequence, write_video
from sb3_pendulum.render.views import create_view
from sb3_pendulum.runs.run_directory import StoredRun
from sb3_pendulum.tasks.initial_states import sample_swingup_states

PRETRAINED = ("--pretrained", "--links", 1)


def read_gif(path):
    """Return the RGB frames of a GIF and their delays in ms, as Pillow decodes them."""
    with Image.open(path) as image:
        frames = [(np.array(each.convert("RGB"), int), each.info["duration"]) for each in ImageSequence.Iterator(image)]
    return tuple(zip(*frames, strict=True))


def create_scenes(count, goal=None):
    """One link that turns by 0.1 rad per scene, on a base at rest."""
    return [(np.array([0, 0.1 * index, 0, 0]), goal) for index in range(count)]


def run_env_episode(policy, env, step_count):
    """Return the states and the actions of `policy` in `env`, from the initial state of a video's seed 0."""
    initial_state = sample_swingup_states(env.unwrapped.links, 1, np.random.default_rng(0))[0]
    observation, _ = env.reset(options={"state": initial_state})
    states, actions = [], []
    for _ in range(step_count):
        action, _ = policy.predict(observation, deterministic=True)
        states.append(env.unwrapped.state)
        actions.append(action.item())
        observation, *_ = env.step(action)
    return np.array(states), np.array(actions)


@pytest.fixture
def plot_axes(monkeypatch):
    """The axes of the episode plot, once it is drawn."""
    recorded_axes = []

    @contextmanager
    def record_axes(*arguments):
        with create_figure(*arguments) as axes:
            recorded_axes.extend(axes)
            yield axes

    monkeypatch.setattr(episode_plot, "create_figure", record_axes)
    return recorded_axes


@pytest.mark.parametrize(("fps", "stride"), [(50, 2), (25, 1), (30, 2), (100, 4), (3, 1)])
def test_gif_plays_in_real_time(fps, stride, tmp_path):
    _, delays = read_gif(write_video(VideoSequence(Rig(), create_scenes(24), fps, size=(64, 32)), tmp_path / "a.gif"))
    # Browsers replace a delay below 20 ms with 100 ms.
    assert min(delays) >= 20
    assert np.cumsum(delays) == pytest.approx(1000 / fps * np.arange(stride, 25, stride), abs=10)


@pytest.mark.parametrize("base", ["cart", "rotary"])
def test_gif_matches_view_and_is_small(base, tmp_path):
    rig = Rig(base=base)
    scenes = create_scenes(10, np.ones(1))
    path = write_video(VideoSequence(rig, scenes, 25), tmp_path / "a.GIF")
    view = create_view(rig)
    for frame, scene in zip(read_gif(path)[0], scenes, strict=True):
        errors = np.abs(frame - view.draw_frame(*scene))
        assert errors.mean() < 0.2
        assert errors.max() < 64
    assert path.stat().st_size < 20_000


def test_trace_covers_recent_path_of_tip(tmp_path):
    scenes = create_scenes(60)
    frame = read_gif(write_video(VideoSequence(Rig(), scenes, 25, overlay=["trace"]), tmp_path / "a.gif"))[0][-1]
    plain_frame = read_gif(write_video(VideoSequence(Rig(), scenes[-1:], 25), tmp_path / "b.gif"))[0][0]
    rows, columns = np.nonzero(np.abs(frame - plain_frame).max(axis=2) > 30)
    # 640 pixels span the rail of 4.8 m and one link length of 0.4 m. The hinge is in the centre of the frame.
    right, up = columns + 0.5 - 320, 184 - rows - 0.5
    assert np.hypot(right, up) == pytest.approx(0.4 * 640 / 5.2, abs=2.5)
    # The last 1.5 s are the angles from 2.2 to 5.9 rad. The oldest part is faint, and the link hides the newest.
    angles = np.arctan2(right, up) % (2 * np.pi)
    assert 2.15 < angles.min() < 2.9
    assert 5.7 < angles.max() < 5.9


def test_status_bar_shows_time_and_command(tmp_path, monkeypatch):
    monkeypatch.setattr(overlay, "_draw_text", draw_text := Mock(wraps=overlay._draw_text))
    sequence = VideoSequence(Rig(), create_scenes(6), 50, [10, 0, -5, 0, -0.001, 0], ["time", "command"])
    frames, _ = read_gif(write_video(sequence, tmp_path / "a.gif"))
    texts = [call.args[2] for call in draw_text.call_args_list]
    assert texts == ["0.00 s", "+10.0 N", "0.04 s", "-5.0 N", "0.08 s", "+0.0 N"]
    gauges = [np.flatnonzero(frame[384, 100:505, 0] < 100) for frame in frames]
    zero = gauges[2].item()
    assert [(gauge[0] - zero, gauge[-1] - zero) for gauge in gauges[:2]] == [(0, 60), (-30, 0)]
    assert (frames[0][368:, :100] != frames[1][368:, :100]).any()


@pytest.mark.parametrize(("selection", "expected_height"), [(False, 368), ("trace", 368), (True, 400), (["time"], 400)])
def test_record_video_adds_status_bar_only_for_text(selection, expected_height, tmp_path):
    path = record_video(ZeroPolicy(), tmp_path / "a.mp4", 1, seconds=0.1, overlay=selection)
    metadata, frames = read_video(path)
    assert metadata["size"] == (640, expected_height)
    assert len(list(frames)) == 5


@pytest.mark.parametrize(
    ("links", "base", "env_id", "labels"),
    [
        (2, "rotary", "FurutaSwingup-v0", ["arm angle (rad)", "command (N·m)"]),
        (6, "cart", ENV_ID, ["x (m)", "command (N)"]),
    ],
)
def test_plot_episode_shows_trajectory_of_env(links, base, env_id, labels, plot_axes, tmp_path):
    policy = load_pretrained(links, base=base)
    env = gym.make(env_id, links=links, physics_steps=5)
    states, actions = run_env_episode(policy, env, 120)
    assert plot_episode(policy, tmp_path / "episode.svg", seconds=1.2).read_text(encoding="utf-8").count("<svg") == 1
    angle_axis, position_axis, command_axis = plot_axes
    assert [position_axis.get_ylabel(), command_axis.get_ylabel()] == labels
    assert position_axis.lines[0].get_xydata() == pytest.approx(np.c_[np.arange(120) / 100, states[:, 0]], abs=1e-4)
    assert command_axis.lines[0].get_ydata() == pytest.approx(actions * env.unwrapped.rig.max_command, abs=1e-2)
    for line, angles in zip(angle_axis.lines, states[:, 1 : 1 + links].T, strict=True):
        degrees = line.get_ydata()
        assert np.nanmax(np.abs(np.diff(degrees))) < 30
        assert np.exp(1j * np.radians(degrees[np.isfinite(degrees)])) == pytest.approx(np.exp(1j * angles), abs=1e-3)


def test_plot_episode_names_goals_of_tour(plot_axes, tmp_path):
    plot_episode(load_pretrained(1, "equilibria"), tmp_path / "tour.png", seconds=5)
    assert [label.get_text() for label in plot_axes[0].child_axes[0].get_xticklabels()] == ["U", "D"]


def test_episode_of_trial_policy_has_commands_of_controller():
    run = StoredRun.open_pretrained(1)
    policy = replace(run, spec=replace(run.spec, trial=True)).load_policy()
    episode = video_recording.simulate_video(policy, seconds=0.5, samples_each_step=True)
    controller = Controller(policy)
    expected_commands = [controller.step([x, angle - np.pi]) for (x, angle, _, _), _ in episode.scenes]
    assert np.ptp(expected_commands) > 1
    assert episode.commands == pytest.approx(expected_commands, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "name", "arguments", "message"),
    [
        (record_video, "a.webm", {}, r"\.mp4 or \.gif"),
        (record_video, "a.gif", {"overlay": "trail"}, "did you mean 'trace'"),
        (record_video, "a.gif", {"overlay": 1}, "unknown overlay 1"),
        (plot_episode, "a.gif", {}, r"\.png or \.svg or \.pdf"),
        (plot_episode, "a.png", {"seconds": 0}, "seconds must be"),
    ],
)
def test_invalid_arguments_are_rejected_before_simulation(function, name, arguments, message, tmp_path):
    policy = ZeroPolicy()
    policy.predict = Mock(side_effect=AssertionError)
    with pytest.raises(ValueError, match=message):
        function(policy, tmp_path / name, 1, **arguments)
    assert not list(tmp_path.iterdir())


def test_record_video_rejects_object_without_predict(tmp_path):
    with pytest.raises(TypeError, match="predict method, got str"):
        record_video("policy.zip", tmp_path / "a.gif", 1)


def test_evaluate_writes_gif_with_overlay_and_plot(cli, monkeypatch):
    monkeypatch.setattr(dispatch, "evaluate_policy_on_task", lambda _: Score(50, 50, 0))
    assert cli("evaluate", *PRETRAINED, "--video", "a.gif", "--overlay", "--plot", "a.pdf", "--seconds", 0.4)[0] == 0
    frames, delays = read_gif("a.gif")
    assert frames[0].shape == (400, 640, 3)
    assert sum(delays) == 400
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")
    Path("a.pdf").write_text("edited")
    assert_error_line(cli("evaluate", *PRETRAINED, "--plot", "a.pdf"), "--overwrite")
    assert Path("a.pdf").read_text() == "edited"


@pytest.mark.parametrize(
    ("option", "value", "expected_text"),
    [("--overlay", "speed", "unknown overlay"), ("--plot", "a.txt", ".png"), ("--seconds", 0, "seconds must be")],
)
def test_evaluate_rejects_invalid_media_option_before_scoring(option, value, expected_text, cli):
    outcome = cli("evaluate", *PRETRAINED, option, value)
    assert_error_line(outcome, expected_text)
    assert outcome[1] == ""
