"""`train_equilibria` on the default rig, and on the Glück triple through `controller.onnx` on the tests' derivation."""

import warnings

import numpy as np
from common import (
    EXAMPLE_RIGS,
    format_column,
    get_peak_megabytes,
    group_rows,
    parse_options,
    print_table,
    run_missing_cases,
    time_call,
)
from independent import create_onnx_session, lagrange

from sb3_pendulum import Rig, evaluate_equilibria, train_equilibria
from sb3_pendulum.tasks.equilibria import enumerate_goals

#: The number of seeds for each rig, which is a link count or the name of an example.
SEED_COUNTS = {"2": 8, "3": 8, "4": 1, "glueck_triple": 2}
#: The rules of the task's score.
EPISODES_PER_MOVE = 20
MIN_HELD_PER_MOVE = 18
EPISODE_SECONDS = 15
MAX_SETTLING_SECONDS = 12
#: The header of each key of a result row.
HEADERS = {
    "solved": "moves solved",
    "any_pose": "% from any pose",
    "settle": "median seconds to settle",
    "seconds": "seconds to train",
    "megabytes": "MB",
}


def evaluate_exported_controller(model, rig):
    goals = enumerate_goals(rig.links)
    moves = np.array([(origin, target) for origin in goals for target in goals if (origin != target).any()])
    origins, targets = moves.repeat(EPISODES_PER_MOVE, axis=0).transpose(1, 0, 2)
    rng = np.random.default_rng(0)
    states = rng.normal(0, 0.01, (len(origins), 2 * rig.links + 2))
    states[:, 0] = rng.uniform(-0.1, 0.1, len(states)) * rig.rail_length
    states[:, 1 : rig.links + 1] = np.where(origins < 0, np.pi, 0) + np.radians(rng.uniform(-0.5, 0.5, origins.shape))
    steps = lagrange.run_controller(create_onnx_session(model), rig, states, targets, EPISODE_SECONDS)
    *_, (_, settling_times, has_left_rail) = steps
    is_held = (settling_times <= MAX_SETTLING_SECONDS) & ~has_left_rail
    held_counts = is_held.reshape(-1, EPISODES_PER_MOVE).sum(axis=1)
    return {
        "solved": int((held_counts >= MIN_HELD_PER_MOVE).sum()),
        "settle": round(np.median(np.median(settling_times.reshape(-1, EPISODES_PER_MOVE), axis=1)), 1),
    }


def measure_training(rig, seed):
    is_default_rig = rig.isdigit()
    nominal_rig = Rig(int(rig)) if is_default_rig else Rig.of(EXAMPLE_RIGS / f"{rig}.toml")
    with warnings.catch_warnings(action="ignore"):
        model, seconds = time_call(lambda: train_equilibria(rig=nominal_rig, seed=seed))
    result = {"seconds": round(seconds, 1), "megabytes": get_peak_megabytes()}
    if not is_default_rig:
        return {**evaluate_exported_controller(model, nominal_rig), **result}
    moves = evaluate_equilibria(model)
    any_pose = round(100 * moves.from_any_pose.mean(), 1)
    return {"solved": moves.moves_solved, "any_pose": any_pose, "settle": round(moves.median_seconds, 1), **result}


if __name__ == "__main__":
    args = parse_options(__doc__, rigs=list(SEED_COUNTS), seeds=list(range(8)))
    cases = [{"rig": rig, "seed": seed} for seed in args.seeds for rig in args.rigs if seed < SEED_COUNTS[rig]]
    results = run_missing_cases(measure_training, cases, args.results / "equilibria.jsonl", args.jobs)
    rows = [
        [rig, *(format_column(runs, key) if key in runs[0] else "" for key in HEADERS)]
        for (rig,), runs in sorted(group_rows(results, "rig").items())
    ]
    print_table(["links or rig", *HEADERS.values()], rows)
