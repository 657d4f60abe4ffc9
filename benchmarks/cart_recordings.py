"""`identify` on the real logs of two driven carts, as they were recorded, and the trial of the fitted rigs.

python benchmarks/cart_recordings.py --directory DIRECTORY    # contains quanser_cart/ and esp32_cart/

The logs are from famura/SimuRLacra (BSD-3) and LaboratorioControle/classic-inverted-pendulum-mpc (MIT). Each directory
has its CSV files, and the data sheet's values as measured.toml.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from common import parse_options, print_table, time_call
from independent import lagrange, run_imperfect_trial

from sb3_pendulum import Rig, identify, train_swingup
from sb3_pendulum.evaluation.dispatch import evaluate_policy_on_task
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.sysid.log_reader import read_log

COLUMNS = {"quanser_cart": None, "esp32_cart": {"time": "t_ms", "angle1": "theta_deg", "x": "x_cm", "command": "u"}}
#: A scored window has the link at least this far from upright.
MIN_UPRIGHT_DISTANCE = np.radians(60)
WINDOW_SECONDS = 1
INITIAL_STATE_SECONDS = 0.1
#: The commands before a window that fill the drive's delay.
HISTORY_SECONDS = 0.04
#: The Quanser's drive is dead at the start of each run.
SKIPPED_SECONDS = 0.7
FINITE_DIFFERENCE_STEP = 1e-6


def extract_windows(path, rig, columns, skipped_seconds=SKIPPED_SECONDS):
    """The raw `[x, angle1, command]` of each window with a driven base, at the rig's rate and with its history."""
    log = read_log(path, rig, columns).columns
    times = np.arange(log["time"][0] + skipped_seconds, log["time"][-1], rig.period)
    held_commands = log["command"][np.searchsorted(log["time"], times + rig.period / 2, "right") - 1]
    readings = [np.interp(times, log["time"], values) for values in (log["x"], np.unwrap(log["angle1"]))]
    signals = np.array([*readings, held_commands])
    length = round((HISTORY_SECONDS + WINDOW_SECONDS) * rig.control_rate)
    windows = [signals[:, start : start + length] for start in range(0, len(times) - length, length // 4)]
    return [
        window
        for window in windows
        if np.cos(window[1]).min() > -np.cos(MIN_UPRIGHT_DISTANCE) and np.ptp(window[0]) > 0.01 and np.ptp(window[2])
    ]


def compute_open_loop_errors(rig, windows):
    """The errors of x and of the angle in SI units, on the independent derivation."""
    base = create_base_joint(rig)
    ideal_rig = rig.updated(encoder_counts=None, **{base.resolution_key: None})
    history_length = round(HISTORY_SECONDS * rig.control_rate)
    prefix_length = round(INITIAL_STATE_SECONDS * rig.control_rate)
    recorded, commands = np.array(windows)[:, :2, history_length:], np.array(windows)[:, 2]

    def compute_errors(states, step_count):
        bench = lagrange.Bench(ideal_rig, states)
        for column in commands.T[:history_length]:
            bench.step(column)
        bench.states = states.copy()
        readings = []
        for column in commands.T[history_length : history_length + step_count]:
            readings.append(bench.readings())
            bench.step(column)
        return np.stack(readings, axis=-1) - recorded[..., :step_count]

    scales = np.array([rig.position_scale, *rig.angle_scale])
    states = np.hstack([scales * recorded[..., 0] + [0, np.pi], np.zeros((len(windows), 2))])
    # An error of x counts as the angle that it subtends on the link.
    weights = np.repeat([1 / base.length_scale, 1], prefix_length)
    for _ in range(4):
        errors, *perturbed = (
            weights * compute_errors(states + offset, prefix_length).reshape(len(windows), -1)
            for offset in FINITE_DIFFERENCE_STEP * np.eye(5, 4, -1)
        )
        jacobians = np.stack([other - errors for other in perturbed], axis=-1) / FINITE_DIFFERENCE_STEP
        states = states - (np.linalg.pinv(jacobians, rcond=1e-4) @ errors[..., None])[..., 0]
    return compute_errors(states, recorded.shape[2])


def format_errors(errors):
    x_error, angle_error = np.sqrt((np.concatenate(errors, axis=2) ** 2).mean(axis=(0, 2)))
    return f"{1000 * x_error:.1f} mm, {np.degrees(angle_error):.2f}°"


def measure_cart(directory, columns):
    """Each run is scored by a fit to all other runs. The data sheet's rig gets the angle's right sign."""
    paths = sorted(directory.glob("*.csv"))
    measured_rig = Rig.of(directory / "measured.toml")
    result, seconds = time_call(lambda: identify(paths, measured_rig, columns=columns))
    print(result, file=sys.stderr)
    errors = {"fitted": [], "data sheet": []}
    window_count = 0
    for path in paths:
        rigs = {
            "fitted": identify([other for other in paths if other != path], measured_rig, columns=columns).rig,
            "data sheet": measured_rig.updated(angle_scale=result.rig.angle_scale),
        }
        for name, rig in rigs.items():
            if windows := extract_windows(path, rig, columns):
                errors[name].append(np.hstack(compute_open_loop_errors(rig, windows))[None])
        window_count += len(windows)
    dynamics = PendulumDynamics(result.rig)
    model = train_swingup(rig=result.rig, seed=0, trial=True)
    return [
        directory.name,
        f"{seconds:.1f} (30)",
        f"{dynamics.total_inertia:.3f} kg",
        f"{dynamics.moments[0] / dynamics.inertia[1, 1]:.3f} /m",
        window_count,
        *map(format_errors, errors.values()),
        evaluate_policy_on_task(model).summary(),
        run_imperfect_trial(model, result.rig, seed=0),
    ]


if __name__ == "__main__":
    root = parse_options(__doc__, directory=Path("recordings")).directory
    warnings.simplefilter("ignore", UserWarning)
    print_table(
        [
            *("cart", "seconds (at most)", "moving mass", "h / J", "windows", "error on runs that were not fitted"),
            *("with the data sheet's values", "the trial", "independent: swung up, recovered, off the rail, faults"),
        ],
        [measure_cart(root / name, columns) for name, columns in COLUMNS.items()],
    )
