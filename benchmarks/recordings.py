"""`identify` on the real free swings of dynamicslab/MultiArm-Pendulum (Kaheman and others), from uniform rods.

python benchmarks/recordings.py --directory DIRECTORY    # contains the four .mat files of their parameter estimation
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from common import parse_options, print_table, time_call
from scipy.io import loadmat
from scipy.optimize import least_squares

from sb3_pendulum import Rig, identify
from sb3_pendulum.model.joint_coordinates import to_readings

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from lagrange import Chain

SAMPLE_PERIOD = 0.001  # s
#: The samples on which an initial state is fitted.
INITIAL_STATE_SAMPLES = 300
FINITE_DIFFERENCE_STEP = 1e-6
#: Those of examples/rigs/kaheman_double.toml. A last link's length only sets the uniform rod that the fit starts from.
LINK_LENGTHS = {"Single": [0.1727], "Double": [0.1727, 0.2286]}
MAX_ERROR_RATIOS = {"Single": 0.8, "Double": 0.5}


def extract_segments(data, key):
    """The world angles of each segment, one row a link."""
    return [np.unwrap(states[: len(states) // 2]) for states in data[key].ravel()]


def load_reference_rig(directory, name):
    values = loadmat(directory / f"EstimatedParameters_{name}Pendulum.mat")
    values = next(value for key, value in values.items() if not key.startswith("__")).ravel()
    if name == "Single":
        a, m, inertia, k, g = values
        return {
            "link_mass": [m],
            "link_length": LINK_LENGTHS[name],
            "link_com": [a],
            "link_inertia": [inertia],
            "hinge_damping": [k],
            "gravity": g,
        }
    m1, m2, a1, a2, length, i1, i2, k1, k2, g = values
    geometry = {"link_mass": [m1, m2], "link_length": [length, LINK_LENGTHS[name][1]], "link_com": [a1, a2]}
    return {**geometry, "link_inertia": [i1, i2], "hinge_damping": [k1, k2], "gravity": g}


def compute_open_loop_error(rig, recorded):
    """Degrees RMS on the independent derivation, from initial states that are fitted on 0.3 s."""
    chain = Chain.of(Rig.of(rig).updated(drive="acceleration", max_acceleration=1))

    def simulate_angles(initial_states, sample_count):
        states = np.insert(np.atleast_2d(initial_states), [0, chain.n], 0, axis=1)
        rollouts = []
        for _ in range(0, sample_count, 2):
            rollouts.append(states[:, 1 : 1 + chain.n])
            states = chain.advance(states, 0, 2 * SAMPLE_PERIOD, 2 * SAMPLE_PERIOD)
        return np.array(rollouts).transpose(1, 2, 0)

    def fit_initial_state(angles):
        def compute_residuals(rows):
            return (simulate_angles(rows, INITIAL_STATE_SAMPLES) - angles[:, :INITIAL_STATE_SAMPLES:2]).reshape(
                len(rows), -1
            )

        def compute_jacobian(row):
            residuals = compute_residuals(row + FINITE_DIFFERENCE_STEP * np.eye(len(row) + 1, len(row), -1))
            return (residuals[1:] - residuals[0]).T / FINITE_DIFFERENCE_STEP

        guess = np.r_[angles[:, 0], (angles[:, 10] - angles[:, 0]) / (10 * SAMPLE_PERIOD)]
        return least_squares(lambda row: compute_residuals(row[None])[0], guess, compute_jacobian, max_nfev=5).x

    initial_states = list(map(fit_initial_state, recorded))
    rollouts = simulate_angles(np.array(initial_states), max(angles.shape[1] for angles in recorded))
    errors = [
        (rollout[:, : angles[:, ::2].shape[1]] - angles[:, ::2]).ravel()
        for rollout, angles in zip(rollouts, recorded, strict=True)
    ]
    return np.degrees(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def measure_pendulum(directory, name):
    data = loadmat(directory / f"{name}PendulumDataForParameterEstimation.mat")
    reference_rig = load_reference_rig(directory, name)
    logs = []
    for angles in extract_segments(data, "Y_id"):
        readings = to_readings(np.pad(angles, [(1, 0), (0, 0)]))[1:]
        logs.append(
            {
                "time": SAMPLE_PERIOD * np.arange(angles.shape[1]),
                **{f"angle{i + 1}": row for i, row in enumerate(readings)},
            }
        )
    with warnings.catch_warnings(action="ignore"):
        result, seconds = time_call(
            lambda: identify(logs, {key: reference_rig[key] for key in ("link_mass", "link_length")})
        )
    print(result, file=sys.stderr)
    fitted_error, reference_error = (
        compute_open_loop_error(rig, extract_segments(data, "Y_vad")) for rig in (result.rig, reference_rig)
    )
    return [
        name.lower(),
        f"{reference_error:.3f}°",
        f"{fitted_error:.3f}°",
        f"{fitted_error / reference_error:.2f} ({MAX_ERROR_RATIOS[name]})",
        f"{seconds:.1f} (30)",
    ]


if __name__ == "__main__":
    directory = parse_options(__doc__, directory=Path("recordings")).directory
    print_table(
        ["pendulum", "the authors' error", "fitted error", "ratio (at most)", "seconds (at most)"],
        [measure_pendulum(directory, name) for name in LINK_LENGTHS],
    )
