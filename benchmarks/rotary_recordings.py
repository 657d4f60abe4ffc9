"""`identify` on the real logs of a Quanser QUBE-Servo 2, as they were recorded.

python benchmarks/rotary_recordings.py --directory DIRECTORY    # contains qube/

The logs are from famura/SimuRLacra (BSD-3). Each run is scored by a fit to all other runs.
"""

import itertools
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from cart_recordings import compute_open_loop_errors, extract_windows
from common import parse_options, print_table

from sb3_pendulum import Rig, identify
from sb3_pendulum.sysid.log_reader import read_log

#: Quanser's figures, with the arm and the link as uniform rods. There is no friction, spring or delay.
DATA_SHEET_RIG = Rig(
    base="rotary",
    arm_length=0.085,
    arm_inertia=0.095 * 0.085**2 / 3,
    arm_range="230 deg",
    link_length=0.129,
    link_mass=0.024,
    link_inertia=0.024 * 0.129**2 / 12,
    drive="voltage",
    max_voltage=4,
    motor_torque=0.02,
    max_speed=95,
    arm_encoder_counts=2048,
    encoder_counts=2048,
    control_rate=250,
)


def score_runs(paths, rig):
    """The RMS errors of the arm and the link in rad, one row per window. The runs share the rate of their commands."""
    interval = np.median(np.diff(read_log(paths[0], rig).columns["time"]))
    rig = rig.updated(control_rate=round(1 / interval))
    windows = [window for path in paths for window in extract_windows(path, rig, None, skipped_seconds=0)]
    return np.sqrt((compute_open_loop_errors(rig, windows) ** 2).mean(axis=2))


def format_row(kind, errors, unfitted_errors):
    """Every window has the same weight, whatever its rate."""
    summaries = np.sqrt((errors**2).mean(axis=0)), np.median(errors, axis=0), np.sqrt((unfitted_errors**2).mean(axis=0))
    return [kind, len(errors), *("{:.2f}°, {:.2f}°".format(*np.degrees(summary)) for summary in summaries)]


def measure_runs(paths):
    """Return the rows of the table. The data sheet's rig gets the angle's right sign."""
    start_time = time.process_time()
    result = identify(paths, DATA_SHEET_RIG)
    print(result, f"{len(paths)} logs in {time.process_time() - start_time:.1f} CPU seconds", sep="\n", file=sys.stderr)
    unfitted_rig = DATA_SHEET_RIG.updated(angle_scale=result.rig.angle_scale)
    errors = {}
    for kind, group in itertools.groupby(paths, lambda path: path.stem.rpartition("_")[0]):
        group = list(group)
        fitted_rigs = [identify([other for other in paths if other != path], DATA_SHEET_RIG).rig for path in group]
        held_out_errors = np.vstack([score_runs([path], rig) for path, rig in zip(group, fitted_rigs, strict=True)])
        errors[kind] = np.array([held_out_errors, score_runs(group, unfitted_rig)])
    errors["all"] = np.hstack(list(errors.values()))
    return [format_row(kind, *values) for kind, values in errors.items()]


if __name__ == "__main__":
    root = parse_options(__doc__, directory=Path("recordings")).directory
    if not (log_paths := sorted((root / "qube").glob("*.csv"))):
        sys.exit(f"{root / 'qube'} has no CSV files")
    warnings.simplefilter("ignore", UserWarning)
    print_table(
        [
            "runs",
            "windows",
            "RMS of arm and link (all: at most 1.2°, 0.5°)",
            "median window",
            "with the data sheet's values",
        ],
        measure_runs(log_paths),
    )
