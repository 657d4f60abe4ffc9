"""The CPU time, with ffmpeg's, and the file size of each kind of video and of the episode plot."""

import os
import tempfile
from functools import partial
from pathlib import Path

from sb3_pendulum import load_pretrained, plot_episode, record_video

OUTPUTS = {
    "MP4": (record_video, "video.mp4"),
    "MP4, all overlays": (partial(record_video, overlay=True), "video.mp4"),
    "GIF": (record_video, "video.gif"),
    "GIF, all overlays": (partial(record_video, overlay=True), "video.gif"),
    "plot": (plot_episode, "plot.png"),
}


def get_cpu_seconds():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def measure_output(write, policy, path, seconds):
    start_seconds = get_cpu_seconds()
    write(policy, path, seconds=seconds)
    return f"{get_cpu_seconds() - start_seconds:.1f} s, {path.stat().st_size / 1000:.0f} kB"


if __name__ == "__main__":
    episodes = {
        "1 link, 1 s": (load_pretrained(1), 1),
        "3 links, 15 s": (load_pretrained(3), 15),
        "the tour of 2 links": (load_pretrained(2, "equilibria"), None),
    }
    print("| output |", " | ".join(episodes), "|")
    print("| --- " * (1 + len(episodes)) + "|")
    with tempfile.TemporaryDirectory() as directory:
        # The first plot imports matplotlib.
        plot_episode(load_pretrained(1), Path(directory, "plot.png"), seconds=0.1)
        for label, (write, name) in OUTPUTS.items():
            cells = [
                measure_output(write, policy, Path(directory, name), seconds) for policy, seconds in episodes.values()
            ]
            print(f"| {label} |", " | ".join(cells), "|")
