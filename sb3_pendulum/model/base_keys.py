"""The rig keys that belong to one kind of base, and the errors for a key of the other kind."""

from collections.abc import Iterable

DEFAULT_BASE = "cart"
#: The rotary base's key for each key of the cart.
_ROTARY_COUNTERPARTS = {
    "cart_mass": "arm_inertia",
    "rail_length": "arm_range",
    "motor_force": "motor_torque",
    "cart_friction": "arm_damping",
    "cart_dry_friction": "arm_dry_friction",
    "position_resolution": "arm_encoder_counts",
}
_COUNTERPARTS = _ROTARY_COUNTERPARTS | {rotary: cart for cart, rotary in _ROTARY_COUNTERPARTS.items()}
#: The keys that only each base takes.
BASE_KEYS = {
    "cart": tuple(_ROTARY_COUNTERPARTS),
    "rotary": (*_ROTARY_COUNTERPARTS.values(), "arm_length", "arm_spring"),
}
#: The keys that each base does not take.
FOREIGN_KEYS = {"cart": BASE_KEYS["rotary"], "rotary": BASE_KEYS["cart"]}
#: The lowest value, the highest value and the unit of the shared keys that are angular on a rotary base.
ROTARY_LIMITS = {
    "max_acceleration": (0.1, 5000, "rad/s²"),
    "max_speed": (0.01, 2000, "rad/s"),
    "position_noise": (0, 0.1, "rad"),
    "velocity_noise": (0, 10, "rad/s"),
    "position_zero": (-50, 50, "rad"),
    "force_bias": (-500, 500, "N·m"),
}


def translate_key(name: str, base: str) -> str:
    """The key of `base` that has the role of `name`. A key without a counterpart is unchanged."""
    return _COUNTERPARTS.get(name, name) if name in FOREIGN_KEYS[base] else name


def check_base_keys(base: str, names: Iterable[str]) -> None:
    """Raise `ValueError` for the first of `names` that belongs to another base than `base`."""
    for name in names:
        if name not in FOREIGN_KEYS[base]:
            continue
        owner = next(other for other, keys in BASE_KEYS.items() if name in keys)
        remedy = f"use {_COUNTERPARTS[name]}" if name in _COUNTERPARTS else "remove it"
        raise ValueError(f'{name} does not apply to base = "{base}": {remedy}, or set base = "{owner}"')
