"""Values that carry a unit, such as `"323 mm"`."""

import re
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pint import UnitRegistry

#: The spellings of one count of an encoder or one step of a motor.
COUNT_SPELLINGS = ("count", "counts", "step", "steps", "tick", "ticks", "increment", "increments", "microstep")
_DEFINITIONS = (
    f"@alias count = {' = '.join(COUNT_SPELLINGS[1:])}",
    "@alias turn = rev",
    "@alias gram = gm",
    "@alias hertz = hz",
    "@alias volt = v",
    "@alias ampere = Amp = amps",
    "@alias ohm = Ohm",
    "@alias revolutions_per_minute = RPM",
    "Kg = kilogram = _ = KG",
    "KHz = kilohertz",
)
_LETTER = r"[^\W\d²³]"
_POWER = r"(?:\^|\*\*|[²³⁻])"
#: Rewrites data sheets' notation into Pint's, in this order. A definition cannot express a product without an
#: operator: in `kgm^2` the exponent applies to `m` alone.
_REWRITES = (
    (r"[º˚]", "°"),
    ("\N{OHM SIGN}", "\N{GREEK CAPITAL LETTER OMEGA}"),
    (rf"(?<!{_LETTER})rads(?!{_LETTER}|{_POWER})", "rad"),
    (rf"(?<={_LETTER})([23])(?!\w)", r"^\1"),
    (rf"(?<={_LETTER})[-.⋅∙×](?={_LETTER})", "·"),
    (rf"(?<!{_LETTER})([kcmuµμ]?N)([cm]?m)(?=s?(?!{_LETTER}))", r"\1·\2·"),
    (rf"(?<!{_LETTER})([kcmuµμ]?N)s(?!{_LETTER})", r"\1·s"),
    (rf"(?<!{_LETTER})([kK]?gf?|ozf?|lbf?)(cm|mm|in|m(?={_POWER}))(?!{_LETTER})", r"\1·\2"),
    (rf"·(?!{_LETTER}|[(°])", ""),
    (rf"/(rad|deg|°|[cm]?m)/s(?:ec)?(?!{_LETTER}|{_POWER})", r"/(\1/s)"),
)
#: A pattern for each ambiguous spelling, and its two interpretations.
_AMBIGUOUS_UNITS = {
    "(?i:grs?)": "grams (write g) or grains (write grain)",
    "(?i:tons?)": "metric tons (write tonne) or US tons (write short_ton)",
    "(?i:grade?s?|grd)": "degrees (write deg) or gradians (write gon)",
    "(?i:mils?)": "thousandths of an inch (write thou), or millimetres or milliradians (write mm or mrad)",
    "(?i:px|points?)": "an image's or an encoder's increments (convert them to mm) or a typographic length (write in)",
    "(?i:au)": "arbitrary units (convert them to SI) or astronomical units (write astronomical_unit)",
    "(?i:links?|rods?)": "the length of the rig's link (convert it to mm) or a surveyor's length (write ft)",
    "(?i:ppr|cpr|pulses?|lines?|P/R)": (
        "counts after quadrature (write counts) or cycles of one channel (convert them: 4 counts per cycle)"
    ),
    "M[VN]": "milli (write mV or mN) or mega (write megavolt or meganewton)",
}
#: The same, for units that omit the angle of an angular velocity.
_AMBIGUOUS_RATES = {"(?i:k?hz|min)": "revolutions per time (write rps or rpm) or radians per time (write rad/s)"}
#: Keys that take a second unit, with the same numerical value.
_RESOLUTION_UNITS = {
    "position_resolution": "m/count",
    "encoder_counts": "count/turn",
    "arm_encoder_counts": "count/turn",
}

_VALUE_PATTERN = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d\s,.].*?)\s*")
_MAX_UNIT_LENGTH = 40
#: Error messages quote at most this many characters of a unit or a value.
_MAX_QUOTED_LENGTH = 80
# Names joined by products and quotients, with small powers. Pint would evaluate any arithmetic.
_UNIT_PATTERN = re.compile(r"(?:(?:[^\W\d]|°)++(?:(?:\^|\*\*)-?\d)?|[ ·*/()⁻])+")


@cache
def _get_registry() -> UnitRegistry:
    # Pint takes about 0.3 s to load, so it is imported only when a value has a unit.
    import pint

    registry: UnitRegistry = pint.UnitRegistry()
    registry.load_definitions(list(_DEFINITIONS))
    return registry


def get_conversion_factor(name: str, source_unit: str, target_unit: str) -> float:
    """Return the factor that converts the key or column `name` from `source_unit` to `target_unit`."""
    if len(source_unit) <= _MAX_UNIT_LENGTH:
        _reject_ambiguous(name, source_unit, _AMBIGUOUS_UNITS)
        if "rad" in target_unit and not re.search("rad|deg|°|rev|turn", source_unit):
            _reject_ambiguous(name, source_unit, _AMBIGUOUS_RATES)
        for expression in _list_interpretations(source_unit, target_unit):
            for unit in (target_unit, _RESOLUTION_UNITS.get(name, target_unit)):
                if (factor := _convert_unit(expression, unit)) is not None:
                    return factor
    raise ValueError(
        f"{name} is in {source_unit[:_MAX_QUOTED_LENGTH]!r}, which is not a unit that converts to {target_unit}"
    )


def _reject_ambiguous(name: str, source_unit: str, spellings: dict[str, str]) -> None:
    for pattern, interpretations in spellings.items():
        if match := re.search(rf"(?<![^\W\d²³¹]){pattern}(?!{_LETTER})", source_unit):
            raise ValueError(
                f"{name} is in {source_unit!r}, which is ambiguous: {match[0]!r} can mean {interpretations}"
            )


def _list_interpretations(source_unit: str, target_unit: str) -> list[str]:
    """Return the Pint expressions that `source_unit` can denote. The dimension of `target_unit` selects one."""
    rewritten = source_unit
    for pattern, replacement in _REWRITES:
        rewritten = re.sub(pattern, replacement, rewritten)
    # In ms⁻¹ and ms⁻², "ms" is a product.
    interpretations = [source_unit, rewritten, re.sub(rf"^([cm]?m)s(?={_POWER})", r"\1·s", rewritten)]
    if source_unit in ("g", "G"):
        interpretations.append("standard_gravity")
    if target_unit.startswith(("N·m", "kg·m")):
        # In kg·cm and oz·in, the mass stands for its weight.
        interpretations.append(f"standard_gravity·{rewritten}")
    return interpretations


def _convert_unit(source_unit: str, target_unit: str) -> float | None:
    """Return the factor between two Pint expressions, or None if they are not the same kind of quantity."""
    if not _UNIT_PATTERN.fullmatch(source_unit):
        return None
    registry = _get_registry()
    try:
        quantity = registry.Quantity(1.0, source_unit)
        # Pint treats angles and counts as dimensionless, so it would convert counts, percent or hertz to radians.
        residual_units = dict((quantity / registry.Quantity(1.0, target_unit)).to_root_units().unit_items())
        if quantity.dimensionality["[mass]"]:
            # The radian is optional in the units of torque, damping and inertia.
            residual_units.pop("radian", None)
        return None if residual_units else float(quantity.to(target_unit).magnitude)
    except Exception:  # Pint's parser raises many unrelated exception types.
        return None


def convert_value[T](name: str, value: T | str, unit: str) -> T | float:
    """Return `value` as a number in `unit` if it is a string. Any other value is returned unchanged."""
    if not isinstance(value, str):
        return value
    if not unit:
        raise ValueError(f"{name} must be a number without quotes or a unit, got {value[:_MAX_QUOTED_LENGTH]!r}")
    if (match := _VALUE_PATTERN.fullmatch(value.replace("\N{MINUS SIGN}", "-"))) is None:
        raise ValueError(
            f'{name} must be a number, or a number and a unit such as "20 {unit}", got {value[:_MAX_QUOTED_LENGTH]!r}'
        )
    return float(match[1]) * get_conversion_factor(name, match[2], unit)
