"""Only the rig, the base joint and the domain randomization know that the base is a cart on a rail."""

import ast
from pathlib import Path

import pytest

import sb3_pendulum

PACKAGE_DIRECTORY = Path(sb3_pendulum.__file__).parent
CART_NAMES = {"half_rail", "rail_length", "cart_mass", "cart_friction", "cart_dry_friction", "motor_force"}
ALLOWED_MODULES = {"model/rig.py", "model/base_keys.py", "model/base_joint.py", "model/domain_randomization.py"}
MODULES = sorted(path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in PACKAGE_DIRECTORY.rglob("*.py"))


def find_cart_names(source):
    """Return the `CART_NAMES` that are an identifier or a whole string literal in `source`."""
    # The AST stores both as string fields of a node. A docstring that mentions a name is not equal to it.
    values = (value for node in ast.walk(ast.parse(source)) for _, value in ast.iter_fields(node))
    return CART_NAMES.intersection(value for value in values if isinstance(value, str))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("limit = rig.half_rail", {"half_rail"}),
        ("rigs['cart_mass']", {"cart_mass"}),
        ("Spread(motor_force=rail_length)", {"motor_force", "rail_length"}),
        ("def apply_damping(cart_friction): ...", {"cart_friction"}),
        ('"""Set `cart_mass` in kg."""  # rail_length', set()),
    ],
)
def test_find_cart_names_reads_code_and_ignores_prose(source, expected):
    assert find_cart_names(source) == expected


@pytest.mark.parametrize("component", sorted({module.partition("/")[0] for module in MODULES}))
def test_cart_names_occur_only_in_allowed_modules(component):
    violations = {
        module: names
        for module in MODULES
        if module.partition("/")[0] == component and module not in ALLOWED_MODULES
        if (names := find_cart_names((PACKAGE_DIRECTORY / module).read_text(encoding="utf-8")))
    }
    assert violations == {}
