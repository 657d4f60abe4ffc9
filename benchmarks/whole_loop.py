"""From recordings to a controller, on hidden rigs that have all imperfections and one mistake each.

The rigs are simulated by the tests' independent derivation, both for the recordings and for the final trial.
"""

import warnings

import numpy as np
from common import format_column, group_rows, parse_options, print_table, run_missing_cases, time_call
from independent import create_onnx_session, lagrange, passes_trial, sample_rig
from rig_logs import create_hanging_bench, record_excitation, record_free_swing

from sb3_pendulum import Rig, identify, train_swingup
from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task
from sb3_pendulum.model.base_keys import translate_key
from sb3_pendulum.sysid.excitation import design_excitation

SWING_SECONDS = 15
#: The keys that a data sheet gives exactly.
DATA_SHEET_KEYS = (
    "base",
    "drive",
    "rail_length",
    "motor_force",
    "max_acceleration",
    "max_voltage",
    "max_speed",
    "control_rate",
    "encoder_counts",
    "position_resolution",
)


def tape_measure(rig, rng):
    """Masses to 1% and lengths to 0.5 mm. `cart_mass` omits the motor's rotor, and other keys have their defaults."""
    values = {key: getattr(rig, key) for key in (translate_key(name, rig.base) for name in DATA_SHEET_KEYS)}
    values.update({name: getattr(rig, name) * rng.normal(1, 0.01, rig.links) for name in ("link_mass", "tip_mass")})
    values["link_length"] = rig.link_length + rng.normal(0, 0.0005, rig.links)
    values["arm_length"] = rig.arm_length and rig.arm_length + rng.normal(0, 0.0005)
    inertia_key = translate_key("cart_mass", rig.base)
    values[inertia_key] = (inertia := getattr(rig, inertia_key)) and inertia * rng.uniform(0.75, 0.95)
    return Rig(**values)


def sample_mistake(link_count, rng):
    """One calibration key of the hidden rig that differs from its default."""
    is_selected = np.arange(link_count) == rng.integers(link_count)
    factor = rng.choice([0.5, 2, rng.uniform(0.6, 0.85), rng.uniform(1.15, 1.6)])
    mistakes = {
        "motor sign": {"motor_sign": -1},
        "x sign": {"position_scale": -1},
        "angle sign": {"angle_scale": np.where(is_selected, -1, 1)},
        "x scale": {"position_scale": factor},
        "angle scale": {"angle_scale": np.where(is_selected, factor, 1)},
        "angle zero": {"angle_zero": is_selected * rng.choice([np.pi, rng.uniform(-np.pi, np.pi)])},
    }
    name = str(rng.choice(list(mistakes)))
    return name, mistakes[name]


def record_rig(rig, index, select_mistake=sample_mistake, swing_seconds=SWING_SECONDS, excitation_seconds=60):
    """Return the hidden rig, its imperfections, its tape measure, the mistake's name, and its two logs.

    The excitation is played as if the signs and the scale of x were right, as after the manual's checks, so that it is
    safe. The logs have the mistake. One sample in a hundred is lost, and every second rig counts its time in periods.
    """
    rng = np.random.default_rng(index)
    measured_rig = tape_measure(rig, rng)
    errors = lagrange.sample_errors(lagrange.get_standard_amounts(rig), 1, rig.links, rng)
    mistake_name, mistake = select_mistake(rig.links, rng)
    hidden_rig = rig.updated(**mistake)
    options = {"seed": index, "exact_errors": errors}
    logs = [
        record_free_swing(rig, rng.uniform(1.5, 2.6), swing_seconds, lift_seconds=4, **options),
        record_excitation(create_hanging_bench(rig, **options), design_excitation(measured_rig, excitation_seconds)),
    ]
    for log in logs:
        if index % 2:
            log["time"] = np.arange(len(log)) * rig.period
        for i in range(rig.links):
            log[f"angle{i + 1}"] = hidden_rig.angle_zero[i] + log[f"angle{i + 1}"] / hidden_rig.angle_scale[i]
        if "x" in log:
            log["x"] /= hidden_rig.position_scale
            log["command"] *= hidden_rig.motor_sign
    return hidden_rig, errors, measured_rig, mistake_name, [log[rng.random(len(log)) > 0.01] for log in logs]


def measure_case(index):
    hidden_rig, errors, measured_rig, mistake_name, logs = record_rig(sample_rig(index), index)
    metrics = {"links": hidden_rig.links, "drive": hidden_rig.drive, "mistake": mistake_name}
    with warnings.catch_warnings(action="ignore"):
        try:
            result, seconds = time_call(lambda: identify(logs, measured_rig))
            metrics["identify_seconds"] = round(seconds, 1)
            model, seconds = time_call(lambda: train_swingup(rig=result.rig, seed=0, trial=True))
        except ValueError as error:
            return {**metrics, "error": str(error), "called_solved": False, "independent": [0, 0, 0, 0]}
    counts = lagrange.count_trial_outcomes(create_onnx_session(model), hidden_rig, exact_errors=errors)
    return {
        **metrics,
        "train_seconds": round(seconds, 1),
        "called_solved": evaluate_policy_on_task(model).solved,
        "independent": list(counts),
    }


if __name__ == "__main__":
    args = parse_options(__doc__, first=30, count=20)
    cases = [{"index": index} for index in range(args.first, args.first + args.count)]
    results = run_missing_cases(measure_case, cases, args.results / "whole_loop.jsonl", args.jobs)
    rows = [
        [
            links,
            f"{sum(map(passes_trial, runs))} of {len(runs)}",
            sum(run["called_solved"] and not passes_trial(run) for run in runs),
            format_column([run for run in runs if "identify_seconds" in run], "identify_seconds"),
        ]
        for (links,), runs in sorted(group_rows(results, "links").items())
    ]
    print_table(["links", "pass the trial (at least 18 of 20)", "reported as solved, but not", "seconds to fit"], rows)
