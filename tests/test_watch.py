import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_error_line

DRAG_SCRIPT = """
import subprocess, gymnasium as gym, numpy as np
from sb3_pendulum import load_pretrained

policy = load_pretrained(1)
env = gym.make("CartPoleSwingup-v0", render_mode="human")
observation, _ = env.reset(options={"state": [0, 0, 0, 0]})

def measure_max_angle(step_count):
    global observation
    max_angle = 0
    for _ in range(step_count):
        observation, *_ = env.step(policy.predict(observation, deterministic=True)[0])
        max_angle = max(max_angle, abs(env.unwrapped.state[1]))
    return max_angle

def run_xdotool(*arguments):
    return subprocess.check_output(["xdotool", *map(str, arguments)], text=True)

measure_max_angle(500)
window = run_xdotool("search", "--name", "CartPoleSwingup").split()[0]
size = dict(line.split("=") for line in run_xdotool("getwindowgeometry", "--shell", window).split())
width = int(size["WIDTH"])
height = int(size["HEIGHT"])
pixels_per_metre = height / 3.5
perturbation = env.unwrapped.renderer.viewer._viewer.perturb
initial_angle = measure_max_angle(10)
# A busy machine can miss a double click, or be slow to register a drag.
for _ in range(10):
    x = round(width / 2 + env.unwrapped.state[0] * pixels_per_metre)
    y = round(height / 2 - 0.25 * pixels_per_metre)
    run_xdotool("windowfocus", window, "mousemove", "--window", window, x, y)
    measure_max_angle(30)
    run_xdotool("click", "--repeat", 2, "--delay", 30, 1)
    measure_max_angle(50)
    if perturbation.select == 2:
        break
run_xdotool("keydown", "ctrl", "mousedown", 3)
for _ in range(50):
    if measure_max_angle(10) and perturbation.active:
        break
run_xdotool("mousemove_relative", 60, 0)
for _ in range(50):
    if (dragged_angle := measure_max_angle(10)) > 0.02:
        break
run_xdotool("mouseup", 3, "keyup", "ctrl")
measure_max_angle(500)
print(initial_angle, dragged_angle, measure_max_angle(20))
env.close()
"""

needs_xvfb = pytest.mark.skipif(
    not (shutil.which("xvfb-run") and shutil.which("xdotool")), reason="needs Xvfb and xdotool"
)


def run_on_virtual_display(*arguments):
    command = ["xvfb-run", "--auto-servernum", "--server-args=-screen 0 1024x768x24", sys.executable, *arguments]
    return subprocess.check_output(command, text=True, timeout=120)


@needs_xvfb
def test_viewer_applies_mouse_drag_as_force():
    run_on_virtual_display("-m", "sb3_pendulum", "watch", "--pretrained", "--seconds", "1")
    initial_angle, dragged_angle, final_angle = map(float, run_on_virtual_display("-c", DRAG_SCRIPT).split()[-3:])
    assert initial_angle < 0.01 < dragged_angle
    assert final_angle < 0.01


@needs_xvfb
def test_watch_runs_saved_plan():
    plan_path = Path(__file__).parent / "stored" / "format_3_plan.npz"
    run_on_virtual_display("-m", "sb3_pendulum", "watch", plan_path, "--seconds", "1")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_watch_suggests_video_command_without_display(cli, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert_error_line(
        cli("watch", "--pretrained", "--links", 2), "sb3-pendulum evaluate --pretrained --links 2 --video"
    )
