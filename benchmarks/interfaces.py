"""The time of every interface that users call. Run it on an idle machine."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from baseline import BaselineEnv
from common import EXAMPLE_RIGS, measure_call_seconds, parse_options, print_table, time_call
from independent import sample_rig
from rig_logs import create_hanging_bench, record_excitation
from whole_loop import tape_measure

from sb3_pendulum import (
    ENV_ID,
    Controller,
    Rig,
    SeparateClipPPO,
    evaluate_equilibria,
    evaluate_swingup,
    identify,
    load_pretrained,
    plan_swingup,
    record_video,
)
from sb3_pendulum.sysid.excitation import design_excitation


def time_python(*arguments):
    """Return the duration of a new Python process."""
    command = [sys.executable, *map(str, arguments)]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True))[1]


def time_command(*arguments):
    return time_python("-m", "sb3_pendulum", *arguments)


def time_training(output_directory):
    return np.median([time_command("train", "--seed", seed, "--out", output_directory) for seed in range(3)])


def time_step(env):
    """Return the duration of one step from a hanging start, where no episode ends."""
    env.reset(seed=0)
    action = np.zeros(env.action_space.shape, np.float32)
    return measure_call_seconds(lambda: env.step(action), total_seconds=0.1)


def create_vector_env(env_count, links=3, threads=1):
    return gym.make_vec(ENV_ID, env_count, links=links, threads=threads, upright_starts=0, max_episode_steps=-1)


def measure_megabytes(env_count):
    """Return the growth of the resident set for creating and stepping a vector env."""
    initial_bytes = psutil.Process().memory_info().rss
    env = create_vector_env(env_count)
    time_step(env)
    added_bytes = psutil.Process().memory_info().rss - initial_bytes
    env.close()
    return added_bytes / 2**20


def format_duration(seconds):
    if seconds > 0.1:
        return f"{seconds:.2f} s"
    if seconds > 1e-3:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e6:.0f} µs"


def time_interfaces(directory):
    """Yield the label and the duration of each call."""
    policy = load_pretrained(3)
    env = gym.make(ENV_ID, links=3, render_mode="rgb_array")
    model = SeparateClipPPO("MlpPolicy", env, recipe="reference")
    observation, _ = env.reset(seed=0)
    batch = np.tile(observation, (4096, 1))
    yield "`import sb3_pendulum`, in a new process", time_python("-c", "import sb3_pendulum")
    yield "the same with `SeparateClipPPO`", time_python("-c", "from sb3_pendulum import SeparateClipPPO")
    yield "`gym.make`", measure_call_seconds(lambda: gym.make(ENV_ID, links=3))
    yield "`gym.make_vec`, 4096 envs", measure_call_seconds(lambda: create_vector_env(4096))
    for links in (1, 3, 10):
        yield f"a single env's step, {links} links", time_step(gym.make(ENV_ID, links=links, upright_starts=0))
        yield "  the baseline env's, unwrapped", time_step(BaselineEnv(links))
    yield "`predict`, reference policy", measure_call_seconds(lambda: model.predict(observation, deterministic=True))
    yield "`predict`, fast policy", measure_call_seconds(lambda: policy.predict(observation, deterministic=True))
    yield "the same, 4096 observations", measure_call_seconds(lambda: policy.predict(batch, deterministic=True))
    yield "`evaluate_swingup`", time_call(lambda: evaluate_swingup(policy))[1]
    yield "the same, 1000 starts", time_call(lambda: evaluate_swingup(policy, starts=1000))[1]
    yield "a step and its frame", measure_call_seconds(lambda: (env.step(env.action_space.sample()), env.render()))
    yield "a 15 s video", time_call(lambda: record_video(policy, directory / "video.mp4"))[1]
    yield "`save`", measure_call_seconds(lambda: model.save(directory / "model.zip"))
    yield "`load`", measure_call_seconds(lambda: SeparateClipPPO.load(directory / "model.zip"))
    yield "`load_pretrained`", measure_call_seconds(load_pretrained)
    run = directory / "links_3" / "seed_0"
    rig = EXAMPLE_RIGS / "graichen_double.toml"
    yield "`sb3-pendulum --help`", time_command("--help")
    yield "`sb3-pendulum train --links 3`, from start to video: the median of seeds 0–2", time_training(directory)
    yield "`sb3-pendulum evaluate` of that run", time_command("evaluate", run)
    yield "the same with `--robustness`", time_command("evaluate", run, "--robustness")
    yield "`sb3-pendulum export --c` of that run, with its trial", time_command("export", run, "--c")
    yield (
        "`sb3-pendulum excite` for `graichen_double`",
        time_command("excite", "--rig", rig, "--out", directory / "excite.csv"),
    )
    yield "`Rig.of` that file", measure_call_seconds(lambda: Rig.of(rig))
    yield "`plan_swingup` for it", time_call(lambda: plan_swingup(rig=rig))[1]
    true_rig = sample_rig(100)
    rng = np.random.default_rng(0)
    measured_rig = tape_measure(true_rig, rng)
    log = record_excitation(create_hanging_bench(true_rig), design_excitation(measured_rig))
    yield (
        f"`identify`, a minute of {true_rig.links} links at {true_rig.control_rate:g} Hz",
        time_call(lambda: identify(log, measured_rig))[1],
    )
    yield "the same, 60 such logs", time_call(lambda: identify([log] * 60, measured_rig))[1]
    yield "`evaluate_equilibria`, 1 link", time_call(lambda: evaluate_equilibria(load_pretrained(1, "equilibria")))[1]
    yield "the same, 3 links", time_call(lambda: evaluate_equilibria(load_pretrained(3, "equilibria")))[1]
    yield "`Controller.load`", measure_call_seconds(lambda: Controller.load(run))
    controller = Controller(policy)
    batch_controller = Controller(policy)
    yield "`Controller.step`", measure_call_seconds(lambda: controller.step(np.zeros(4)))
    yield "the same, 1024 rigs", measure_call_seconds(lambda: batch_controller.step(np.zeros((1024, 4))))
    planned_policy = load_pretrained(8)
    long_observation, _ = gym.make(ENV_ID, links=8).reset(seed=0)
    yield (
        "`predict`, planned policy of 8 links",
        measure_call_seconds(lambda: planned_policy.predict(long_observation, deterministic=True)),
    )


if __name__ == "__main__":
    parse_options(__doc__)
    env_counts = (1, 16, 256, 1024, 4096)
    rows = [["MB, 3 links", *(f"{measure_megabytes(count):.1f}" for count in env_counts)]]
    for links in (1, 3, 10):
        for threads in (1, 2):
            times = [f"{time_step(create_vector_env(count, links, threads)) / count * 1e6:.2f}" for count in env_counts]
            rows.append([f"µs per env, {links} links, {threads} threads", *times])
    print_table(["vector step, by envs", *env_counts], rows)
    with tempfile.TemporaryDirectory() as directory:
        rows = [[label, format_duration(seconds)] for label, seconds in time_interfaces(Path(directory))]
    print_table(["call (3 links)", "time"], rows)
