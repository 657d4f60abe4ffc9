"""Random rotary rigs, in the range of sizes that desk rigs have."""

import numpy as np

from sb3_pendulum import Rig

_DRIVES = ("force", "acceleration", "voltage")
#: The choices for each link count.
_CONTROL_RATES = {1: [200, 250, 500], 2: [250, 500]}
_ENCODER_COUNTS = {1: [1024, 2048, 4096], 2: [4096, 8192]}
_FREE_ARM_PROBABILITY = 0.25


def sample_rotary_rig(index):
    """Return a plausible rig. Six consecutive indices cover every drive on one and two links.

    Stored results identify a rig by `index`, so the order of the random draws must not change.
    """
    rng = np.random.default_rng([index, 29])
    uniform = rng.uniform
    links = 1 + index % 2
    drive = _DRIVES[index // 2 % 3]
    length = uniform(0.06 + 0.06 * links, 0.3) * np.sort(uniform(0.8, 1.3, links))
    mass = length * uniform(0.1, 0.5) * uniform(0.7, 1.3, links)
    hinge_inertia = mass * length**2 / 3
    arm_length = length.mean() * uniform(0.3 + 0.2 * links, 1.1)
    is_free = rng.random() < _FREE_ARM_PROBABILITY
    keys = {
        "base": "rotary",
        "drive": drive,
        "arm_length": arm_length,
        "arm_range": None if is_free else np.radians(uniform(170 + 60 * links, 360)),
        "link_length": length,
        "link_mass": mass,
        "link_com": length * uniform(0.4, 0.62, links),
        "link_inertia": hinge_inertia / 4 * uniform(0.9, 1.5, links),
        "hinge_damping": hinge_inertia * uniform(0.01, 0.15, links),
        "hinge_dry_friction": mass * length * uniform(0, 0.01, links),
        "control_rate": rng.choice(_CONTROL_RATES[links]),
        "encoder_counts": rng.choice(_ENCODER_COUNTS[links]),
        "arm_encoder_counts": rng.choice(_ENCODER_COUNTS[links]),
        "action_delay": uniform(0.001, 0.008 / links),
        "drive_lag": uniform(0, 0.006 / links),
    }
    acceleration = (uniform(3, 11) + 5 * links) / arm_length
    speed = uniform(8, 20)
    if drive == "acceleration":
        return Rig(**keys, max_acceleration=acceleration, max_speed=speed)
    chain_inertia = mass.sum() * arm_length**2
    arm_inertia = chain_inertia * uniform(0.6, 3)
    torque = (arm_inertia + chain_inertia) * acceleration
    keys.update(
        arm_inertia=arm_inertia,
        motor_torque=torque,
        arm_damping=arm_inertia * uniform(0.2, 2),
        arm_dry_friction=torque * uniform(0, 0.05 / links),
        arm_spring=0 if is_free else torque * uniform(0, 0.06),
    )
    if drive == "voltage":
        keys.update(max_voltage=12, max_speed=3 * speed)
    return Rig(**keys)
