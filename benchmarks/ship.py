"""Train the shipped policies again, store them in the package, and render the README's animations of them."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import parse_options

from sb3_pendulum import Rig, load_pretrained
from sb3_pendulum.evaluation.scenarios import Scenario, run_scenario
from sb3_pendulum.evaluation.video_recording import GoalSequencer, SceneRecorder
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.render.video import FPS, VideoSequence, write_video
from sb3_pendulum.runs.run_directory import StoredRun, get_pretrained_root, get_run_directory
from sb3_pendulum.tasks.equilibria import parse_goals
from sb3_pendulum.tasks.initial_states import sample_swingup_states

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
LINK_COUNTS = {"swingup": [1, 2, 3, 4, 5, 6, 7, 8], "equilibria": [1, 2, 3]}
ROTARY_LINK_COUNTS = [1, 2]
MAX_ROBUST_LINK_COUNT = 5


def train_shipped_policy(task, links, output_directory, base="cart"):
    command = f"train --links {links} --seed 0"
    if base != "cart":
        command += f" --base {base}"
    if task != "swingup":
        command += f" --task {task}"
    elif links <= MAX_ROBUST_LINK_COUNT:
        command += " --robust"
    subprocess.run([sys.executable, "-m", "sb3_pendulum", *shlex.split(command), "--out", output_directory], check=True)
    run = StoredRun.open(get_run_directory(output_directory, task, links) / "seed_0")
    # SB3 lists the features extractor again under each of these prefixes.
    tensors = run.load_network().state_dict()
    weights = {name: tensor.numpy() for name, tensor in tensors.items() if not name.startswith(("pi_", "vf_"))}
    target_directory = get_run_directory(get_pretrained_root(base), task, links)
    target_directory.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(target_directory / "weights.npz", **weights)
    record = {"command": f"sb3-pendulum {command}", **run.record}
    (target_directory / "run.json").write_text(json.dumps(record, indent=2) + "\n")


def record_gif(name, links, size, max_seconds, goals=None, base="cart"):
    """Record a shipped policy from hanging: the swing-up, or a tour through `goals`."""
    rig = Rig(links, base=base)
    rng = np.random.default_rng(0)
    sequencer = None if goals is None else GoalSequencer(parse_goals(goals, links, len(goals)))
    goal = None if sequencer is None else sequencer.goal
    scenario = Scenario(rig, sample_swingup_states(links, 1, rng), max_seconds, rng, goal)
    recorder = SceneRecorder(scenario, create_base_joint(rig).end_stop, FPS)
    observers = [recorder.record_step]
    if sequencer is not None:
        observers.append(sequencer.update_goal)
    run_scenario(load_pretrained(links, "swingup" if goals is None else "equilibria", base), scenario, observers)
    write_video(VideoSequence(rig, recorder.scenes, FPS, size=size), DOCS_DIRECTORY / name)


if __name__ == "__main__":
    args = parse_options(__doc__, **LINK_COUNTS, rotary=ROTARY_LINK_COUNTS)
    with tempfile.TemporaryDirectory() as directory:
        for task in LINK_COUNTS:
            for links in getattr(args, task):
                train_shipped_policy(task, links, Path(directory))
        for links in args.rotary:
            train_shipped_policy("swingup", links, Path(directory, "rotary"), "rotary")
    record_gif("rotary.gif", 2, (360, 320), 6, base="rotary")
    record_gif("swingup.gif", max(LINK_COUNTS["swingup"]), (336, 320), 11)
    record_gif("tour.gif", 3, (480, 320), 30, ["UDU", "DUU", "UUU"])
