"""The errors that every real rig has and that no rig file lists."""

import math
from dataclasses import astuple, dataclass, replace

from sb3_pendulum.model.rig import Rig


@dataclass(frozen=True)
class Imperfections:
    """The largest amount of each error. Each episode samples its own uniformly, and the controller is not told.

    Attributes:
        zero: The offset of each angle reading, ± in rad.
        eccentricity: A reading q gains e (1 - cos q) / 2, which is 0 when hanging and e when upright. ± in rad.
        slope: The tilt of the base from level, ± in rad.
        period: The error of the control loop's mean period, ± as a fraction.
        jitter: The error of each single period, ± as a fraction.
        backlash: The free travel between the motor, where x is read, and the first hinge. From 0, in m.
        dead_band: The part of a voltage drive's command that has no effect. From 0, as a fraction of the full command.
    """

    zero: float = 0.0
    eccentricity: float = 0.0
    slope: float = 0.0
    period: float = 0.0
    jitter: float = 0.0
    backlash: float = 0.0
    dead_band: float = 0.0

    def __bool__(self) -> bool:
        return any(astuple(self))

    def scale_amounts(self, factor: float) -> Imperfections:
        return Imperfections(*(factor * amount for amount in astuple(self)))

    def split_amounts(self) -> dict[str, Imperfections]:
        """Each error that is not 0 on its own, by name."""
        return {name: Imperfections(**{name: amount}) for name, amount in vars(self).items() if amount}

    def get_display_amount(self, name: str) -> float:
        """The amount of the error `name` in its unit from `DISPLAY_UNITS`, without rounding noise."""
        return round(getattr(self, name) / DISPLAY_UNITS[name][1], 6)

    def format_amount(self, name: str) -> str:
        """The range of the error `name`, such as "±3°" or "up to 1 mm"."""
        unit = DISPLAY_UNITS[name][0]
        prefix = "up to " if name in _ONE_SIDED_NAMES else "±"
        return f"{prefix}{self.get_display_amount(name):g}{' ' if unit.isalpha() else ''}{unit}"


#: The unit in which each amount is shown, and that unit's size.
DISPLAY_UNITS = {
    **dict.fromkeys(["zero", "eccentricity", "slope"], ("°", math.radians(1))),
    **dict.fromkeys(["period", "jitter"], ("%", 0.01)),
    "backlash": ("mm", 0.001),
    "dead_band": ("%", 0.01),
}
_ONE_SIDED_NAMES = ("backlash", "dead_band")
#: For each number of links, in those units.
_STANDARD_AMOUNTS = {1: (3, 4, 1, 2, 20, 1, 15), 2: (3, 1, 0.5, 2, 20, 0.3, 10), 3: (1, 0.2, 0.2, 0.5, 10, 0, 5)}
MAX_IMPERFECT_LINK_COUNT = max(_STANDARD_AMOUNTS)


def get_standard_imperfections(rig: Rig) -> Imperfections:
    """The amounts of the trial. Longer chains than three links, and rigs without encoders, get none."""
    if rig.links not in _STANDARD_AMOUNTS or not rig.encoder_counts:
        return Imperfections()
    amounts = zip(_STANDARD_AMOUNTS[rig.links], DISPLAY_UNITS.values(), strict=True)
    imperfections = Imperfections(*(amount * size for amount, (_, size) in amounts))
    return imperfections if rig.drive == "voltage" else replace(imperfections, dead_band=0.0)
