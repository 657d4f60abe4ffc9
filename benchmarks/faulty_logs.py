"""`identify` on simulated logs that each imitate a fault of a real one, and its time and memory on long logs.

python benchmarks/faulty_logs.py --directory DIRECTORY    # contains dc_cart/ and force_cart/
"""

import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import parse_options, print_table, time_call
from independent import create_onnx_session, lagrange

from sb3_pendulum import Rig, identify, train_swingup
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.inertial_parameters import compute_link_inertias
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.recipes.domain_randomization import compute_training_spread

TOLERANCE = 0.05
DC_SWING = {"equivalent_length": 0.24, "link_com": 0.18, "link_inertia": 8.64e-4}
DC_CART = DC_SWING | {"cart_mass": 1.0, "cart_friction": 2.0}
FORCE_CART = {
    **{"link_com": 0.17, "link_inertia": 1e-3, "hinge_damping": 3e-4},
    **{"cart_mass": 0.62, "cart_friction": 1.5, "action_delay": 0.01},
}
SERIAL_LOGS = [
    "x_uint16",
    "two_quotes_noise",
    "arduino_ts",
    "keyvalue",
    "status_lines",
    "garbled_nul",
    "partial_first_long",
    "utf16",
]
#: The directory, the logs, the rig file and the expected values.
CASES = [
    ("dc_cart", ["swing_with_lift"], "rig", DC_SWING | {"hinge_damping": 1e-4}),
    ("dc_cart", ["swing_then_rest"], "rig", DC_SWING),
    ("dc_cart", ["swing_zero_up"], "rig", DC_SWING | {"angle_zero": np.pi}),
    ("dc_cart", ["swing_no_header"], "rig", DC_SWING),
    ("dc_cart", ["kick_wrong_sign"], "rig", DC_SWING | {"angle_scale": -1}),
    ("dc_cart", ["balance_slack_belt"], "rig", DC_CART),
    ("dc_cart", ["balance_slack_belt", "swing"], "rig", DC_CART),
    ("dc_cart", ["swing_eccentric", "driven_eccentric"], "rig", DC_CART | {"angle_eccentricity": np.radians(4)}),
    ("dc_cart", ["swing", "driven"], "rig_weak_motor", DC_CART | {"motor_force": 12}),
    ("dc_cart", ["swing", "driven_deadband"], "rig", DC_CART | {"dead_band": 3}),
    ("force_cart", ["x_half"], "rig", FORCE_CART | {"position_scale": 2}),
    ("force_cart", ["x_from_end"], "rig", FORCE_CART | {"position_zero": 0.5}),
    *(("force_cart", [name], "rig", FORCE_CART) for name in ["clean", *SERIAL_LOGS]),
]


def compute_equivalent_lengths(rigs):
    """Of the simple pendulum that has each rig's period."""
    links = compute_link_inertias(rigs)
    return (links.com + links.inertia / (links.mass * links.com))[:, 0]


def fit_case(directory, log_names, rig_name):
    columns = {"time": "1", "angle1": "2"} if log_names == ["swing_no_header"] else None
    paths = [directory / f"{name}.csv" for name in log_names]
    return identify(paths, directory / f"{rig_name}.toml", columns=columns).rig


def measure_case(root, directory_name, log_names, rig_name, expected_values):
    rig, seconds = time_call(lambda: fit_case(root / directory_name, log_names, rig_name))
    batch = RigBatch.from_rigs([rig])
    links = compute_link_inertias(batch)
    values = vars(rig) | {"link_com": links.com, "link_inertia": links.inertia, "angle_zero": np.abs(rig.angle_zero)}
    values["equivalent_length"] = compute_equivalent_lengths(batch)
    errors = {key: np.ravel(values[key])[0] / expected - 1 for key, expected in expected_values.items()}
    worst_key = max(errors, key=lambda key: abs(errors[key]))
    outcome = "right" if abs(errors[worst_key]) < TOLERANCE else "WRONG"
    return [", ".join(log_names), outcome, f"{worst_key} {errors[worst_key]:+.1%}", f"{seconds:.1f}"]


def measure_training(name, rig, true_rig):
    spread = compute_training_spread(rig, is_wide=False)
    lengths = compute_equivalent_lengths(spread.sample_rigs(RigBatch.from_rigs([rig] * 2000), np.random.default_rng(0)))
    periods = 2 * np.pi * np.sqrt(lengths / rig.gravity)
    model, seconds = time_call(lambda: train_swingup(rig=rig, seed=0, trial=True))
    return [
        name,
        f"{2 * np.pi / PendulumDynamics(true_rig).fundamental_frequency:.2f}",
        f"{periods.min():.2f}–{periods.max():.2f}",
        f"{seconds:.0f}",
        lagrange.trial(create_onnx_session(model), true_rig),
    ]


def print_training_results(directory):
    true_rig = Rig.of(directory / "rig_true.toml")
    eccentric_rig = true_rig.updated(angle_eccentricity="4 deg")
    # In those logs, the command beyond a dead band of 3 V is scaled so that 12 V still gives the full force and speed.
    dead_band_rig = true_rig.updated(dead_band=3, motor_force=16, max_speed=1.2)
    cases = [
        ("the true rig", true_rig, true_rig),
        ("eccentric", fit_case(directory, ["swing_eccentric", "driven_eccentric"], "rig"), eccentric_rig),
        ("dead band", fit_case(directory, ["swing", "driven_deadband"], "rig"), dead_band_rig),
    ]
    print_table(
        ["rig", "true period", "sampled periods", "seconds to train", "swung up, recovered, off the rail"],
        [measure_training(*case) for case in cases],
    )


def print_scaling_results(directory):
    """Repeats of a log of 14 s, as one long log and as many short ones."""
    log = pd.read_csv(directory / "clean.csv")
    rows = []
    for count in (4, 40, 400):
        logs = [log.assign(time=log.time + 15 * index) for index in range(count)]
        for name, recordings in {"one log": pd.concat(logs), f"{count} logs": logs}.items():
            _, seconds = time_call(lambda recordings=recordings: identify(recordings, directory / "rig.toml"))
            tracemalloc.start()
            identify(recordings, directory / "rig.toml")
            rows.append([14 * count, name, f"{seconds:.1f}", round(tracemalloc.get_traced_memory()[1] / 1e6)])
            tracemalloc.stop()
    print_table(["recorded seconds", "as", "seconds to fit", "peak MB allocated"], rows)


if __name__ == "__main__":
    args = parse_options(__doc__, directory=Path("inputs"), tables=["cases", "training", "scaling"])
    warnings.simplefilter("ignore", UserWarning)
    if "cases" in args.tables:
        rows = [measure_case(args.directory, *case) for case in CASES]
        print_table(["logs", f"within {TOLERANCE:.0%}", "largest error", "seconds"], rows)
    if "training" in args.tables:
        print_training_results(args.directory / "dc_cart")
    if "scaling" in args.tables:
        print_scaling_results(args.directory / "force_cart")
