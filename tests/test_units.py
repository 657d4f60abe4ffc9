"""Units in rig keys and log columns. Expected values are computed without Pint."""

from math import pi

import numpy as np
import pytest

from sb3_pendulum import Rig
from sb3_pendulum.model.rig import LIMITS
from sb3_pendulum.model.units import convert_value
from sb3_pendulum.sysid.log_reader import read_log

GRAVITY = 9.80665  # m/s²
OUNCE = 0.028349523125  # kg
INCH = 0.0254  # m
RPM = pi / 30  # rad/s
SPELLINGS = [
    ("motor_resistance", ["ohm", "ohms", "Ohm", "Ohms", "\N{GREEK CAPITAL LETTER OMEGA}", "\N{OHM SIGN}"], 1),
    ("max_current", ["A", "amp", "amps", "Amps"], 1),
    ("hinge_dry_friction", ["Nm", "N-m", "N.m", "N m", "N⋅m", "N·m/rad"], 1),
    ("hinge_dry_friction", ["mNm", "Nmm", "mN-m"], 1e-3),
    ("hinge_dry_friction", ["Ncm", "cNm"], 1e-2),
    ("hinge_dry_friction", ["µNm", "uNm"], 1e-6),
    ("hinge_dry_friction", ["kg·cm", "kgcm", "kgf-cm", "kgfcm"], GRAVITY / 100),
    ("hinge_dry_friction", ["oz-in", "ozf·in"], OUNCE * GRAVITY * INCH),
    ("cart_friction", ["Ns/m", "N/(m/s)", "N/m/s", "kg/s", "N-s/m"], 1),
    ("hinge_damping", ["Nms/rad", "Nms", "Nm/(rad/s)", "Nm/rad/s", "N.m.s/rad", "Nm s/rad"], 1),
    ("hinge_damping", ["mNms/rad", "Nmms/rad"], 1e-3),
    ("hinge_damping", ["mNm/rpm", "Nm/krpm", "mNm/RPM"], 1e-3 / RPM),
    ("hinge_damping", ["Nms/deg", "Nm/°/s"], 180 / pi),
    ("link_drag", ["Nms²/rad²", "Nms^2/rad^2", "Nm/(rad/s)²"], 1),
    ("link_inertia", ["kgm^2", "kgm²", "kgm2", "kg-m2", "kg.m²", "Kgm**2", "Nms²", "Nms²/rad"], 1),
    ("link_inertia", ["gcm²", "gcm^2", "gm-cm²", "g cm2"], 1e-7),
    ("link_inertia", ["gm²", "gm2"], 1e-3),
    ("link_inertia", ["kgmm²"], 1e-6),
    ("link_inertia", ["oz-in²"], OUNCE * INCH**2),
    ("link_inertia", ["oz-in-s²", "oz-in-sec2"], OUNCE * GRAVITY * INCH),
    ("position_resolution", ["mm", "mm/count", "mm/step", "mm/tick", "mm/microstep"], 1e-3),
    ("encoder_counts", ["counts", "steps", "ticks", "counts/rev", "steps/turn"], 1),
    ("link_mass", ["g", "gm", "grams"], 1e-3),
    ("link_mass", ["Kg", "KG"], 1),
    ("link_mass", ["grain"], 64.79891e-6),
    ("max_acceleration", ["m/s2", "ms⁻²", "ms^-2", "m/s/s"], 1),
    ("max_acceleration", ["g", "G"], GRAVITY),
    ("control_rate", ["KHz", "khz", "ms^-1"], 1000),
    ("angle_noise", ["deg", "°", "º"], pi / 180),
    ("angle_noise", ["gon", "gradian"], pi / 200),
    ("angle_noise", ["rads"], 1),
]


@pytest.mark.parametrize(
    ("name", "unit", "expected"), [(name, unit, expected) for name, units, expected in SPELLINGS for unit in units]
)
def test_convert_value_accepts_spelling(name, unit, expected):
    assert convert_value(name, f"2 {unit}", LIMITS[name][2]) == pytest.approx(2 * expected, rel=1e-9)


def test_rig_with_data_sheet_values_equals_rig_in_si():
    rig = Rig(encoder_counts=["2400 counts", "4096 counts/rev"], position_resolution="0.5 mm/count")
    assert rig == Rig(encoder_counts=[2400, 4096], position_resolution=0.0005)


@pytest.mark.parametrize(
    ("name", "value", "interpretations"),
    [
        ("link_mass", "30 gr", "grams.*grains"),
        ("link_mass", "30 grs", "grams.*grains"),
        ("link_inertia", "300 gr·cm²", "grams.*grains"),
        ("cart_mass", "0.001 ton", "metric tons.*US tons"),
        ("angle_noise", "0.1 grad", "degrees.*gradians"),
        ("hinge_damping", "0.001 Nms/Grad", "degrees.*gradians"),
        ("angle_noise", "1 mil", "inch.*milliradians"),
        ("position_resolution", "1 px", "image.*typographic"),
        ("link_com", "0.5 link", "rig's link.*surveyor"),
        ("encoder_counts", "600 PPR", "after quadrature.*one channel"),
        ("encoder_counts", "600 cpr", "after quadrature.*one channel"),
        ("position_resolution", "0.1 mm/pulse", "after quadrature.*one channel"),
        ("hinge_damping", "1 mN·m/Hz", "revolutions.*radians"),
        ("hinge_damping", "0.001 mNm/min⁻¹", "revolutions.*radians"),
    ],
)
def test_rig_rejects_ambiguous_unit_with_both_interpretations(name, value, interpretations):
    with pytest.raises(ValueError, match=f"{name} .*ambiguous.*{interpretations}"):
        Rig(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("link_length", "300 mm/count"),
        ("position_resolution", "80 steps/mm"),
        ("encoder_counts", "20 bit"),
        ("encoder_counts", "360 deg"),
        ("encoder_counts", "100 counts/rad/s"),
        ("hinge_damping", "1 mN·m·s/count"),
        ("hinge_dry_friction", "1 nm"),
        ("motor_force", "1 kg"),
        ("link_mass", "1 " + "k" * 39 + "!"),
    ],
)
def test_rig_rejects_unit_of_another_quantity(name, value):
    with pytest.raises(ValueError, match="not a unit that converts"):
        Rig(**{name: value})


@pytest.mark.parametrize(
    ("column_name", "interpretations"),
    [
        ("angle1 [Grad]", "degrees.*gradians"),
        ("x [px]", "image.*typographic"),
        ("x [AU]", "arbitrary.*astronomical"),
        ("command [MN]", "milli.*mega"),
    ],
)
def test_read_log_rejects_ambiguous_unit_with_both_interpretations(column_name, interpretations):
    columns = dict.fromkeys(["time", column_name, column_name if "angle1" in column_name else "angle1"], np.arange(60))
    with pytest.raises(ValueError, match=f"ambiguous.*{interpretations}"):
        read_log(columns, Rig())
