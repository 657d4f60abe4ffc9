"""`excite` and `identify` on the rotary example rigs, hidden in the tests' independent derivation.

Each has all imperfections and one wiring mistake, and the fit starts from a tape measure's rig file.
"""

import time
import warnings

import numpy as np
from common import EXAMPLE_RIGS, list_example_rigs, parse_options, print_table
from whole_loop import record_rig

from sb3_pendulum import Rig, identify
from sb3_pendulum.model.dynamics import PendulumDynamics

SWING_SECONDS = 8
#: The rigs take these in turn.
MISTAKES = [{"position_scale": -1}, {"angle_scale": -1}, {"motor_sign": -1}, {"angle_zero": np.pi}]
WIRING_KEYS = ("position_scale", "angle_scale", "motor_sign")
ARM_KEYS = ("arm_inertia", "arm_damping", "arm_dry_friction", "arm_spring")


def is_wiring_correct(fitted_rig, hidden_rig):
    """The zeros may differ by the imperfections' 3°."""
    zero_cosines = np.cos(np.subtract(fitted_rig.angle_zero, hidden_rig.angle_zero))
    has_scales = all(getattr(fitted_rig, key) == getattr(hidden_rig, key) for key in WIRING_KEYS)
    return bool(has_scales and zero_cosines.min() > np.cos(np.radians(4)))


def describe_fit(fitted_rig, hidden_rig):
    frequencies = [PendulumDynamics(rig).fundamental_frequency for rig in (fitted_rig, hidden_rig)]
    delays = [1000 * (rig.action_delay + rig.drive_lag) for rig in (fitted_rig, hidden_rig)]
    arm_errors = [
        f"{key} {getattr(fitted_rig, key) / true_value - 1:+.0%}"
        for key in ARM_KEYS
        if (true_value := getattr(hidden_rig, key))
    ]
    return [
        "yes" if is_wiring_correct(fitted_rig, hidden_rig) else "no",
        f"{frequencies[0] / frequencies[1] - 1:+.2%}",
        f"{delays[0]:.1f} ({delays[1]:.1f})",
        ", ".join(arm_errors),
    ]


def record_example_rig(name, index, seconds):
    """Return the result of `record_rig`."""
    mistake = MISTAKES[index % len(MISTAKES)]
    rig = Rig.of(EXAMPLE_RIGS / f"{name}.toml")
    return record_rig(rig, index, lambda *_: (next(iter(mistake)), mistake), SWING_SECONDS, seconds)


def measure_rig(name, index, seconds):
    hidden_rig, _, measured_rig, mistake_name, logs = record_example_rig(name, index, seconds)
    start_time = time.process_time()
    fitted_rig = identify(logs, measured_rig).rig
    return [name, mistake_name, *describe_fit(fitted_rig, hidden_rig), f"{time.process_time() - start_time:.1f}"]


if __name__ == "__main__":
    args = parse_options(__doc__, first=0, seconds=20)
    warnings.simplefilter("ignore", UserWarning)
    print_table(
        ["rig", "mistake", "corrected", "frequency", "delay and lag, ms (true)", "the arm", "CPU seconds"],
        [measure_rig(name, index, args.seconds) for index, name in enumerate(list_example_rigs("rotary"), args.first)],
    )
