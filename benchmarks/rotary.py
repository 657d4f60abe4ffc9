"""`train --rig` on the rotary example rigs and random ones, evaluated as `controller.onnx` on the tests' derivation."""

import warnings
from itertools import chain, zip_longest

import gymnasium as gym
import numpy as np
from common import (
    format_column,
    group_rows,
    list_example_rigs,
    measure_call_seconds,
    parse_options,
    print_table,
    run_missing_cases,
)
from independent import create_onnx_session, lagrange
from real_rigs import RANDOM_PREFIX, load_rig, print_example_results, print_random_results, train_and_evaluate
from rotary_rigs import sample_rotary_rig

from sb3_pendulum.control.supervisor import Mode
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.tasks.policy_spec import Method

RANDOM_RIG_COUNT = 20
#: The example rig whose swing-up is timed, and the number and the duration of those episodes.
TIMED_RIG = "qube_servo2"
TIMED_EPISODE_COUNT = 50
TIMED_SECONDS = 8
ENV_COUNTS = (32, 256)


class ModeRecorder:
    """A session of the model's `controller.onnx` that counts the steps of each episode before its first swing."""

    def __init__(self, model):
        self._session = create_onnx_session(model)
        self._pipeline = create_pipeline(model)
        self.get_inputs = self._session.get_inputs
        self._has_started = False
        self.waiting_steps = 0

    def run(self, output_names, inputs):
        outputs = self._session.run(output_names, inputs)
        memory = self._pipeline.unpack_memory(outputs[output_names.index("next_memory")].T)
        self._has_started = self._has_started | (memory.supervisor.mode[0] >= Mode.SWING_UP)
        self.waiting_steps = self.waiting_steps + ~self._has_started
        return outputs


def measure_swing_seconds(model, rig, seed):
    """Return the median time from the start of the swing until the chain stays within 10° of upright."""
    states = lagrange.sample_trial_states(rig, TIMED_EPISODE_COUNT, 0, np.random.default_rng(seed))
    bench = lagrange.Bench(rig, states, seed, lagrange.get_standard_amounts(rig))
    recorder = ModeRecorder(model)
    *_, progress = lagrange.run_closed_loop(recorder, bench, 1, TIMED_SECONDS)
    return round(float(np.median(progress.settling_times - recorder.waiting_steps * rig.period)), 2)


def measure_training(rig, seed):
    nominal_rig = load_rig(rig, sample_rotary_rig)
    with warnings.catch_warnings(record=True) as caught_warnings:
        model, row = train_and_evaluate(nominal_rig, seed)
    row["warnings"] = [str(warning.message) for warning in caught_warnings]
    if rig == TIMED_RIG:
        row["swing_seconds"] = measure_swing_seconds(model, nominal_rig, seed)
    return row


def measure_step_seconds(env_id, env_count):
    env = gym.make_vec(env_id, env_count)
    env.reset(seed=0)
    actions = np.zeros((env_count, 1), np.float32)
    return measure_call_seconds(lambda: env.step(actions))


def print_step_times():
    rows = []
    for env_count in ENV_COUNTS:
        cart, arm = (measure_step_seconds(env_id, env_count) for env_id in ("CartPoleSwingup-v0", "FurutaSwingup-v0"))
        rows.append([env_count, f"{cart * 1e6:.0f}", f"{arm * 1e6:.0f}", f"{arm / cart:.2f}"])
    print_table(["envs of one link", "cart, µs a step", "arm", "ratio (at most 2)"], rows)


if __name__ == "__main__":
    args = parse_options(__doc__, seeds=list(range(8)), rigs=list_example_rigs("rotary"), random=RANDOM_RIG_COUNT)
    example_cases = [{"rig": rig, "seed": seed} for seed in args.seeds for rig in args.rigs]
    random_cases = [{"rig": f"{RANDOM_PREFIX}{index}", "seed": 0} for index in range(args.random)]
    cases = list(filter(None, chain.from_iterable(zip_longest(example_cases, random_cases))))
    runs = run_missing_cases(measure_training, cases, args.results / "rotary.jsonl", args.jobs)
    print_example_results([run for run in runs if not run["rig"].startswith(RANDOM_PREFIX)])
    print_random_results([run for run in runs if run["rig"].startswith(RANDOM_PREFIX)])
    timed_runs = group_rows(runs, "rig").get((TIMED_RIG,), [])
    print(f"median seconds of a swing on {TIMED_RIG} (at most 1.5):", format_column(timed_runs, "swing_seconds"))
    print("planned:", [(run["rig"], run["seed"]) for run in runs if run["method"] != Method.LEARNED], end="\n\n")
    print_step_times()
