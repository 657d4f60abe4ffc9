"""Random rigs, and the trial of an exported controller on the tests' own derivation of the physics."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from sb3_pendulum import Rig

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import lagrange
from compiled_chain import patch_chain

_MIN_SWINGUP_COUNT = 48
_MIN_RECOVERY_COUNT = 90
_DRIVES = ("force", "acceleration", "voltage")
#: The choices for each link count.
_CONTROL_RATES = {1: [100, 200, 250], 2: [200, 250, 500], 3: [250, 500]}
_ENCODER_COUNTS = {1: [1024, 2400, 4096], 2: [2400, 4096, 8192], 3: [8192, 16384]}


def create_onnx_session(model):
    """Return an ONNX Runtime session of the model's `controller.onnx`, on one thread."""
    # These imports are local so that interfaces.py, which imports this module, does not depend on them.
    from sb3_pendulum.evaluation.control_policies import create_pipeline
    from sb3_pendulum.export.onnx import export_onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "controller.onnx")
        export_onnx(create_pipeline(model), path)
        return onnxruntime.InferenceSession(path, options)


def run_independent_trial(model, rig, seed=0):
    """Return the numbers of swing-ups held, of recoveries held and of episodes that left the rail."""
    return list(lagrange.trial(create_onnx_session(model), rig, seed))


def run_imperfect_trial(model, rig, seed):
    """Return those three numbers with the standard imperfections, and the number of episodes with a fault."""
    imperfections = lagrange.get_standard_amounts(rig)
    with patch_chain():
        return list(lagrange.count_trial_outcomes(create_onnx_session(model), rig, seed, imperfections=imperfections))


def passes_trial(row):
    """Return whether `row["independent"]`, a result of `run_independent_trial`, meets the trial's thresholds."""
    swingup_count, recovery_count, off_rail_count = row["independent"][:3]
    return swingup_count >= _MIN_SWINGUP_COUNT and recovery_count >= _MIN_RECOVERY_COUNT and not off_rail_count


def sample_rig(index):
    """Return a plausible rig. Nine consecutive indices cover every drive on one, two and three links.

    Stored results identify a rig by `index`, so the order of the random draws must not change.
    """
    rng = np.random.default_rng([index, 13])
    uniform = rng.uniform
    links = 1 + index % 3
    drive = _DRIVES[index // 3 % 3]
    length = uniform(0.18, 0.45) * np.sort(uniform(0.8, 1.3, links))
    mass = length * uniform(0.2, 1.2) * uniform(0.7, 1.3, links)
    hinge_inertia = mass * length**2 / 3
    com = length * uniform(0.4, 0.62, links)
    inertia = hinge_inertia / 4 * uniform(0.9, 1.5, links)
    tip_mass = mass * uniform(0, 0.4, links)
    has_tip_mass = rng.random() < 0.5
    keys = {
        "drive": drive,
        "link_length": length,
        "link_mass": mass,
        "link_com": com,
        "link_inertia": inertia,
        "tip_mass": tip_mass if has_tip_mass else np.zeros(links),
        "hinge_damping": hinge_inertia * uniform(0.01, 0.15, links),
        "link_drag": hinge_inertia * uniform(0, 0.003, links),
        "hinge_dry_friction": mass * length * uniform(0, 0.01, links),
        "rail_length": max(0.6, length.sum() * uniform(1.3, 2.4)),
        "control_rate": rng.choice(_CONTROL_RATES[links]),
        "encoder_counts": rng.choice(_ENCODER_COUNTS[links]),
        "position_resolution": uniform(1e-5, 8e-5),
        "action_delay": uniform(0.001, 0.014 / links),
        "drive_lag": uniform(0, 0.012 / links),
    }
    acceleration = uniform(6, 14) + 5 * links
    speed = (uniform(0.2, 1) + 0.7 * links) * np.sqrt(length.mean() / 0.3)
    if drive == "acceleration":
        return Rig(**keys, max_acceleration=acceleration, max_speed=speed)
    cart_mass = mass.sum() * uniform(1.5, 4) + 0.2
    force = (cart_mass + mass.sum()) * acceleration
    keys.update(
        cart_mass=cart_mass,
        motor_force=force,
        cart_friction=cart_mass * uniform(0.2, 3),
        cart_dry_friction=force * uniform(0, 0.08 / links),
    )
    if drive == "voltage":
        keys.update(max_voltage=24, max_speed=1.8 * speed)
    return Rig(**keys)
