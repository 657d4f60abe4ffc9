"""The description of a base and its chain of links, and the file that holds it."""

import reprlib
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_pendulum.model.base_keys import (
    BASE_KEYS,
    DEFAULT_BASE,
    FOREIGN_KEYS,
    ROTARY_LIMITS,
    check_base_keys,
    translate_key,
)
from sb3_pendulum.model.correlation import parse_correlation, select_pairs
from sb3_pendulum.model.units import convert_value
from sb3_pendulum.validation import validate_choices, validate_float, validate_integer

DEFAULT_LINKS = 3
MAX_LINKS = 10
MAX_FILE_BYTES = 100_000
STANDARD_GRAVITY = 9.81  # m/s²
_DEFAULT_LINK_LENGTH = 0.4  # m

type _Value = str | float | tuple[float, ...] | None


class DriveKeys(NamedTuple):
    """The rig keys of one kind of drive. `command_key` holds its largest command, on a cart."""

    command_key: str
    required_keys: tuple[str, ...]
    inapplicable_keys: tuple[str, ...]


DRIVES = {
    "force": DriveKeys("motor_force", (), ("max_acceleration", "max_voltage")),
    "acceleration": DriveKeys(
        "max_acceleration",
        ("max_acceleration",),
        (
            *("cart_mass", "motor_force", "cart_friction", "cart_dry_friction", "max_voltage"),
            *("arm_inertia", "motor_torque", "arm_damping", "arm_dry_friction", "arm_spring"),
        ),
    ),
    "voltage": DriveKeys("max_voltage", ("max_voltage", "max_speed"), ("max_acceleration",)),
}
#: The drives that take each of these keys. Any other drive takes only the key's default.
_DRIVES_BY_KEY = {
    "dead_band": ("voltage",),
    "force_bias": ("force", "voltage"),
    "max_current": ("voltage",),
    "motor_resistance": ("voltage",),
}
#: The unit of `max_slew_rate` for each unit of the command.
_SLEW_RATE_UNITS = {"N": "N/s", "m/s²": "m/s³", "V": "V/s", "N·m": "N·m/s", "rad/s²": "rad/s³"}
#: Textbook symbols and other simulators' names for each key. An error suggests the key for them.
SYNONYMS = {
    "links": ("n", "n_links", "num_links", "poles", "n_poles", "num_poles"),
    "cart_mass": ("m", "mc", "m_c", "masscart", "mass_cart"),
    "link_mass": ("m", "mp", "m_p", "masspole", "mass_pole", "pole_mass"),
    "link_length": ("l", "pole_length"),
    "rail_length": ("track_length", "x_threshold"),
    "motor_force": ("f", "force", "force_mag", "max_force"),
    "cart_friction": ("b", "mu"),
    "motor_torque": ("torque", "max_torque"),
    "arm_damping": ("arm_friction",),
    "force_bias": ("torque_bias",),
    "hinge_damping": ("b", "hinge_friction", "joint_damping"),
    "action_delay": ("latency",),
    "gravity": ("g",),
    "link_inertia": ("i", "j"),
    "control_rate": ("dt", "tau", "timestep", "period", "hz", "fps", "freq", "frequency"),
    "encoder_counts": ("cpr", "ppr"),
    "position_scale": ("position_sign", "x_sign", "x_scale"),
    "position_zero": ("position_offset", "x_offset", "x_zero"),
    "angle_scale": ("angle_sign", "encoder_sign"),
    "angle_zero": ("angle_offset", "encoder_offset", "encoder_zero"),
    "dead_band": ("dead_zone", "deadzone"),
    "max_slew_rate": ("max_jerk", "jerk", "rate_limit"),
    "max_current": ("current_limit",),
    "motor_resistance": ("r", "rm", "r_m", "terminal_resistance", "stall_current"),
}
# In a file, more angle noise than this without a unit was far more likely meant in degrees.
_PLAUSIBLE_ANGLE_NOISE = 0.02  # rad
# The same holds for a longer travel of an arm.
_PLAUSIBLE_ARM_RANGE = 20  # rad
_MIN_SCALE = 1e-6
#: `dead_band` and `force_bias` may each take at most this fraction of what the drive can deliver.
_MAX_COMPENSATION_FRACTION = 0.5
#: Two values of a key are the same within this relative tolerance, which covers the rounding of a unit conversion.
_CONVERSION_TOLERANCE = 1e-9
#: The fields that describe the errors of the other keys. Each is a section of a rig file.
_SECTIONS = ("uncertainty", "correlation")


def _define_quantity(default: float | None, low: float, high: float, unit: str, per_link: bool = False) -> Any:
    return field(default=default, metadata={"limits": (low, high, unit), "per_link": per_link})


def _define_calibration(default: float, low: float, high: float, unit: str, per_link: bool = False) -> Any:
    return field(default=default, metadata={"limits": (low, high, unit), "per_link": per_link, "calibration": True})


def _define_controller_key(low: float, high: float, unit: str) -> Any:
    return field(default=None, metadata={"limits": (low, high, unit), "controller": True})


@dataclass(frozen=True, init=False)
class Rig:
    """A rig in SI units. The defaults are the published task.

    A value is a number, or text with a unit such as `"323 mm"`. Quantities of the links take one value, or one a link
    from the base outwards. A quantity that the rig does not have, or that does not apply to its drive or its base, is
    None. On a rotary base, x is the arm's angle: so the keys for x, its rates and its force are in rad and N·m.

    The keys from `position_scale` to `connection_delay` concern only the controller, and the envs ignore them. The
    calibration keys among them convert the rig's raw signals, and by default change nothing.

    Attributes:
        links: Number of links, 1 to 10. Left out, it is the length of any list given, or else 1.
        cart_mass: Everything that moves along the rail but does not swing.
        link_mass: Of the link itself, without `tip_mass`.
        link_length: From hinge to hinge.
        rail_length: The cart's whole travel, end to end: 4.8 is a rail of ±2.4 m.
        motor_force: The force on the cart at full command. For a voltage drive, that is at standstill.
        cart_friction: Viscous friction between cart and rail.
        hinge_damping: Viscous friction in the hinge at the foot of each link.
        action_delay: From reading the sensors until the drive gets the command.
        position_noise: Standard deviation of the measured cart position.
        velocity_noise: The same for the cart's velocity.
        angle_noise: The same for each link's angle.
        angular_velocity_noise: The same for each link's angular velocity.
        gravity: The acceleration of free fall.
        link_com: From the link's own hinge to its centre of mass. None is that of a uniform capsule.
        link_inertia: About that centre. None is that of a uniform capsule of radius 0.025 m.
        tip_mass: A point mass at the link's far end.
        hinge_dry_friction: Coulomb friction in the hinge at the foot of each link.
        link_drag: Air: a torque of -drag × ω|ω| on the link, with ω in the world.
        cart_dry_friction: Coulomb friction. A smaller force does not move the cart.
        max_acceleration: The acceleration drive's full command.
        max_voltage: The voltage drive's full command.
        max_speed: The voltage drive's speed without load. The other drives do not push past it.
        drive_lag: The time constant with which the drive follows its command.
        control_rate: Commands a second.
        encoder_counts: Counts in one turn of each hinge, after quadrature.
        position_resolution: One count of the cart's encoder.
        position_scale: x is `position_scale × (raw x - position_zero)`. It is negative for a reversed encoder.
        position_zero: The raw x in the middle of the rail.
        angle_scale: Each angle is `angle_scale × (raw angle - angle_zero)`. It is negative for a reversed encoder.
        angle_zero: Each raw angle when the chain hangs straight.
        angle_eccentricity: The error e of each scaled angle at half a turn. At q, the error is e (1 - cos q) / 2.
        motor_sign: 1 if a positive command drives the cart towards +x, and otherwise -1.
        dead_band: The part of a voltage drive's command that has no effect. It is 0 for the other drives.
        force_bias: A constant force on the cart, positive towards +x. It is 0 for an acceleration drive.
        backlash: The free travel between the motor, where x is read, and the cart.
        max_slew_rate: The largest rate of change of the command, in `command_unit` per second.
        max_current: The largest current of a voltage drive. It needs `motor_resistance`.
        motor_resistance: Between the motor's terminals. The current is the voltage less the back EMF, over this.
        connection_delay: The part of `action_delay` that a serial connection adds. Only `run` uses it.
        arm_length: From the motor's axis to the plane of the links.
        arm_inertia: About the motor's axis, of everything that turns but does not swing.
        arm_range: The arm's whole travel. None is an arm that turns freely.
        arm_damping: Viscous friction about the motor's axis.
        arm_dry_friction: Coulomb friction about that axis.
        arm_spring: The stiffness with which a cable pulls the arm towards 0.
        arm_encoder_counts: Counts in one turn of the arm, after quadrature.
        motor_torque: The torque on the arm at full command. For a voltage drive, that is at standstill.
        base: `"cart"`, or `"rotary"` for an arm that turns about a vertical axis.
        drive: What a command sets: `"force"`, `"acceleration"` or `"voltage"`.
        uncertainty: The standard deviation of any measured value. Robust training covers those that the envs simulate.
        correlation: The correlation coefficients between those values, as in `{"link_com_1": {"cart_mass": 0.4}}`.
            A link's value is named by its key and the link's number. A pair that is omitted has 0.
    """

    links: int = 1
    cart_mass: float = _define_quantity(0.5, 0.01, 100, "kg")
    link_mass: tuple[float, ...] = _define_quantity(0.1, 0.001, 20, "kg", per_link=True)
    link_length: tuple[float, ...] = _define_quantity(_DEFAULT_LINK_LENGTH, 0.05, 5, "m", per_link=True)
    rail_length: float = _define_quantity(4.8, 0.2, 50, "m")
    motor_force: float = _define_quantity(10.0, 0.01, 2000, "N")
    cart_friction: float = _define_quantity(0.0, 0, 100, "N·s/m")
    hinge_damping: tuple[float, ...] = _define_quantity(0.0, 0, 1, "N·m·s/rad", per_link=True)
    action_delay: float = _define_quantity(0.0, 0, 0.2, "s")
    position_noise: float = _define_quantity(0.0, 0, 0.1, "m")
    velocity_noise: float = _define_quantity(0.0, 0, 1, "m/s")
    angle_noise: float = _define_quantity(0.0, 0, 0.1, "rad")
    angular_velocity_noise: float = _define_quantity(0.0, 0, 2, "rad/s")
    gravity: float = _define_quantity(STANDARD_GRAVITY, 0.1, 100, "m/s²")
    link_com: tuple[float, ...] | None = _define_quantity(None, 0.001, 5, "m", per_link=True)
    link_inertia: tuple[float, ...] | None = _define_quantity(None, 0, 500, "kg·m²", per_link=True)
    tip_mass: tuple[float, ...] = _define_quantity(0.0, 0, 20, "kg", per_link=True)
    hinge_dry_friction: tuple[float, ...] = _define_quantity(0.0, 0, 10, "N·m", per_link=True)
    link_drag: tuple[float, ...] = _define_quantity(0.0, 0, 1, "N·m·s²/rad²", per_link=True)
    cart_dry_friction: float = _define_quantity(0.0, 0, 500, "N")
    max_acceleration: float | None = _define_quantity(None, 0.1, 500, "m/s²")
    max_voltage: float | None = _define_quantity(None, 0.1, 1000, "V")
    max_speed: float | None = _define_quantity(None, 0.01, 100, "m/s")
    drive_lag: float = _define_quantity(0.0, 0, 0.5, "s")
    control_rate: float = _define_quantity(100.0, 10, 10_000, "Hz")
    encoder_counts: tuple[float, ...] | None = _define_quantity(None, 16, 2**32, "counts", per_link=True)
    position_resolution: float | None = _define_quantity(None, 1e-9, 0.05, "m")
    position_scale: float = _define_calibration(1.0, -1000, 1000, "")
    position_zero: float = _define_calibration(0.0, -50, 50, "m")
    angle_scale: tuple[float, ...] = _define_calibration(1.0, -1000, 1000, "", per_link=True)
    angle_zero: tuple[float, ...] = _define_calibration(0.0, -7, 7, "rad", per_link=True)
    angle_eccentricity: tuple[float, ...] = _define_calibration(0.0, -0.2, 0.2, "rad", per_link=True)
    motor_sign: float = _define_calibration(1.0, -1, 1, "")
    dead_band: float = _define_calibration(0.0, 0, 1000, "V")
    force_bias: float = _define_calibration(0.0, -500, 500, "N")
    backlash: float = _define_calibration(0.0, 0, 0.02, "m")
    max_slew_rate: float | None = _define_controller_key(0.01, 1e9, _SLEW_RATE_UNITS["N"])
    max_current: float | None = _define_controller_key(0.001, 1000, "A")
    motor_resistance: float | None = _define_controller_key(0.001, 1000, "Ω")
    connection_delay: float | None = _define_controller_key(0, 0.2, "s")
    arm_length: float = _define_quantity(0.8, 0.01, 5, "m")
    arm_inertia: float = _define_quantity(0.32, 1e-7, 100, "kg·m²")
    arm_range: float | None = _define_quantity(None, 0.5, 50, "rad")
    arm_damping: float = _define_quantity(0.0, 0, 100, "N·m·s/rad")
    arm_dry_friction: float = _define_quantity(0.0, 0, 500, "N·m")
    arm_spring: float = _define_quantity(0.0, 0, 100, "N·m/rad")
    arm_encoder_counts: float | None = _define_quantity(None, 16, 2**32, "counts")
    motor_torque: float = _define_quantity(8.0, 1e-4, 2000, "N·m")
    base: str = DEFAULT_BASE
    drive: str = "force"
    uncertainty: dict[str, Any] = field(default_factory=dict, hash=False)
    correlation: dict[str, dict[str, float]] = field(default_factory=dict, hash=False)

    def __init__(self, /, links: int | None = None, **quantities: Any) -> None:
        given = {name: value for name, value in quantities.items() if value is not None}
        base = given.pop("base", DEFAULT_BASE)
        drive = given.pop("drive", "force")
        uncertainty = given.pop("uncertainty", {})
        correlation = given.pop("correlation", {})
        for name, value in given.items():
            if isinstance(value, dict):
                raise ValueError(f"a rig has no section [{name}]: remove the line [{name}]")
        validate_choices("rig quantity", quantities, RIG_NAMES, SYNONYMS)
        validate_choices("drive", [drive], DRIVES)
        validate_choices("base", [base], BASE_KEYS)
        check_base_keys(base, given)
        _check_drive_keys(drive, base, given)
        if links is None:
            links = max(
                (len(value) for name, value in given.items() if name in PER_LINK and _is_list(value)), default=1
            )
        values = vars(self)
        values.update(links=validate_integer("links", links, 1, MAX_LINKS), base=base, drive=drive)
        inapplicable_keys = {*DRIVES[drive].inapplicable_keys, *FOREIGN_KEYS[base]}
        for name, default in _DEFAULTS.items():
            value = None if name in inapplicable_keys else given.get(name, default)
            values[name] = None if value is None else self._parse_quantity(name, value, *self.get_limits(name))
        if not isinstance(uncertainty, Mapping):
            raise ValueError("uncertainty is a section: write [uncertainty], and below it lines like link_com = 0.002")
        defined_names = [name for name in LIMITS if values[name] is not None and self._is_measured(name)]
        check_base_keys(base, uncertainty)
        validate_choices("uncertain quantity", uncertainty, defined_names, SYNONYMS)
        values["uncertainty"] = {
            name: self._parse_quantity(name, value, 0, self.get_limits(name)[1]) for name, value in uncertainty.items()
        }
        values["correlation"] = parse_correlation(correlation, self.uncertainty)
        self._check_consistency()
        self._check_controller_keys()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A key that the pickle lacks takes its default."""
        Rig.__init__(self, **state)

    def _is_measured(self, name: str) -> bool:
        return name not in ("motor_sign", "max_slew_rate", "max_current") and _is_applicable(name, self.drive)

    def _parse_quantity(self, name: str, value: Any, low: float, high: float) -> Any:
        unit = self.get_unit(name)
        if name == "motor_sign" and (isinstance(value, bool) or _is_list(value) or value not in (1, -1)):
            raise ValueError(f"motor_sign must be 1 or -1, got {reprlib.repr(value)}")
        if name not in PER_LINK:
            return validate_float(name, convert_value(name, value, unit), low, high, unit)
        if not _is_list(value):
            return (validate_float(name, convert_value(name, value, unit), low, high, unit),) * self.links
        if len(value) != self.links:
            raise ValueError(f"{name} needs one value, or one for each of {self.links} links, got {len(value)}")
        return tuple(validate_float(name, convert_value(name, item, unit), low, high, unit) for item in value)

    def _check_consistency(self) -> None:
        for i, (mass, length) in enumerate(zip(self.link_mass, self.link_length, strict=True)):
            for name, maximum in (("link_com", 2 * length), ("link_inertia", mass * (2 * length) ** 2)):
                if (values := getattr(self, name)) and values[i] > maximum:
                    raise ValueError(
                        f"{name} of {values[i]:g} {LIMITS[name][2]} is too large for a link of {mass:g} kg and "
                        f"{length:g} m: check its unit"
                    )
        base_encoder = translate_key("position_resolution", self.base)
        for encoder, noise in (("encoder_counts", "angular_velocity_noise"), (base_encoder, "velocity_noise")):
            if getattr(self, encoder) and getattr(self, noise):
                raise ValueError(f"a rig with {encoder} measures no such velocity: remove {noise}")

    def _check_controller_keys(self) -> None:
        for name in _DRIVES_BY_KEY:
            if getattr(self, name) and not _is_applicable(name, self.drive):
                raise ValueError(_describe_inapplicable_key(name, self.drive))
        for name, scales in (("position_scale", [self.position_scale]), ("angle_scale", self.angle_scale)):
            if min(map(abs, scales)) < _MIN_SCALE:
                raise ValueError(
                    f"{name} must not be 0, or within {_MIN_SCALE:g} of it: 1 keeps a reading, and -1 reverses it"
                )
        if self.max_current and not self.motor_resistance:
            raise ValueError("max_current needs motor_resistance, in Ω: the rated voltage over the stall current")
        for name, limit_key in (("dead_band", "max_voltage"), ("force_bias", translate_key("motor_force", self.base))):
            if not (value := getattr(self, name)):
                continue
            maximum = _MAX_COMPENSATION_FRACTION * self.max_effort_fraction * getattr(self, limit_key)
            if abs(value) > maximum:
                unit = self.get_unit(name)
                condition = " at max_current" if self.max_effort_fraction < 1 else ""
                raise ValueError(
                    f"{name} of {value:g} {unit} is too large: the maximum is {maximum:g} {unit}, which is "
                    f"{_MAX_COMPENSATION_FRACTION:.0%} of {limit_key}{condition}"
                )

    @classmethod
    def of(cls, rig: RigLike = None, links: int | None = None) -> Rig:
        """Make a rig from a `Rig`, a dict, the path of a TOML file or nothing. `links` has to agree with it."""
        if isinstance(rig, str | Path):
            try:
                return cls.of(_read_rig_file(Path(rig)), links)
            except ValueError as error:
                raise ValueError(f"{rig}: {error}") from None
        if isinstance(rig, Rig) and links in (None, rig.links):
            return rig
        if not isinstance(rig, Rig | Mapping | None):
            raise TypeError(f"a rig is a Rig, a dict or the path of a TOML file, got {type(rig).__name__}")
        quantities = asdict(rig) if isinstance(rig, Rig) else dict(rig or {})
        if links is not None and quantities.setdefault("links", links) != links:
            raise ValueError(f"the rig has links = {quantities['links']!r}, but {links} links were asked for")
        return cls(**quantities)

    @classmethod
    def asked_for(cls, rig: RigLike, links: int | None) -> Rig:
        """`of` for a call that trains or plans: if neither argument is given, the rig has three links."""
        return cls.of(rig, DEFAULT_LINKS if links is None and rig is None else links)

    def updated(self, /, **changes: Any) -> Rig:
        """This rig with other values for some quantities.

        A new drive drops those that do not apply to it. A value that loses its uncertainty loses its correlations.
        """
        validate_choices("drive", [drive := changes.get("drive", self.drive)], DRIVES)
        if changes.get("base", self.base) != self.base:
            raise ValueError(f'base is "{self.base}" and cannot change to {changes["base"]!r}: create a new rig')
        own = {name: value for name, value in vars(self).items() if _is_applicable(name, drive)}
        if drive != self.drive:
            # Its unit depends on the drive.
            del own["max_slew_rate"]
        merged = {**own, **changes}
        own["uncertainty"] = {name: value for name, value in self.uncertainty.items() if merged.get(name) is not None}
        uncertainty = changes.get("uncertainty", own["uncertainty"])
        own["correlation"] = select_pairs(self.correlation, uncertainty if isinstance(uncertainty, Mapping) else ())
        return Rig(**{**own, **changes})

    def changed_to(self, rig: RigLike) -> Rig:
        """This rig with the changes in a dict, or another whole rig with as many links."""
        return Rig.of(self.updated(**rig) if isinstance(rig, Mapping) else self if rig is None else rig, self.links)

    def replace_controller_keys(self, rig: RigLike) -> Rig:
        """This rig with the `CONTROLLER_KEYS` of `rig`, which is as in `changed_to`. A policy for one suits the other.

        Raises:
            ValueError: If `rig` differs in any other key but `uncertainty` and `correlation`.
        """
        other = self.changed_to(rig)
        differences = [
            f"{name} is {_format_value(getattr(other, name), 10)}, not {_format_value(value, 10)}"
            for name, value in vars(self).items()
            if name not in (*CONTROLLER_KEYS, *_SECTIONS) and not _is_same_value(value, getattr(other, name))
        ]
        if differences:
            raise ValueError(
                f"the rig differs from the policy's: {'; '.join(differences)}. Train for it, or change only these "
                f"keys: {', '.join(CONTROLLER_KEYS)}"
            )
        return self.updated(**{name: getattr(other, name) for name in CONTROLLER_KEYS})

    def get_unit(self, name: str) -> str:
        """The SI unit of the key `name`, which is empty for a scale or a sign."""
        return _SLEW_RATE_UNITS[self.command_unit] if name == "max_slew_rate" else get_key_limits(name, self.base)[2]

    def get_limits(self, name: str) -> tuple[float, float]:
        """The lowest and the highest value of the key `name`, in its SI unit."""
        return get_key_limits(name, self.base)[:2]

    def describe_changes(self) -> str:
        """The number of links, and each key in which this rig differs from its base's default rig, in SI units."""
        defaults = vars(Rig(self.links, base=self.base)) | {"base": DEFAULT_BASE}
        changes = [
            f"{name}={_format_value(value)}"
            for name, value in vars(self).items()
            if name not in _SECTIONS and value not in (None, defaults[name])
        ]
        return ", ".join([f"{self.links} link{'s' if self.links > 1 else ''}", *(changes or ["default"])])

    @property
    def has_calibration(self) -> bool:
        """Whether any calibration key differs from its default."""
        return any(np.any(np.not_equal(getattr(self, key), _DEFAULTS[key])) for key in CALIBRATION_KEYS)

    @property
    def max_current_action(self) -> float | None:
        """The action that drives `max_current` through the motor at standstill. It may exceed 1."""
        if self.max_current is None or self.motor_resistance is None:
            return None
        return self.max_current * self.motor_resistance / self.max_command

    @property
    def max_effort_fraction(self) -> float:
        """The fraction of the drive's full effort at standstill that `max_current` allows."""
        return min(self.max_current_action or 1.0, 1.0)

    @property
    def max_action_rate(self) -> float | None:
        """`max_slew_rate` in actions per second."""
        return None if self.max_slew_rate is None else self.max_slew_rate / self.max_command

    @property
    def half_rail(self) -> float:
        return self.rail_length / 2

    @property
    def mean_length(self) -> float:
        return sum(self.link_length) / self.links

    @property
    def period(self) -> float:
        """Seconds between two commands."""
        return 1 / self.control_rate

    @property
    def command_key(self) -> str:
        """The key that holds `max_command`."""
        return translate_key(DRIVES[self.drive].command_key, self.base)

    @property
    def max_command(self) -> float:
        """The drive's command at an action of 1, in `command_unit`."""
        return getattr(self, self.command_key)

    @property
    def command_unit(self) -> str:
        """N, m/s² or V, or on a rotary base N·m, rad/s² or V."""
        return self.get_unit(self.command_key)

    @property
    def time_scale(self) -> float:
        """The links' natural period, relative to that of the default rig."""
        return (self.mean_length / _DEFAULT_LINK_LENGTH * STANDARD_GRAVITY / self.gravity) ** 0.5


RigLike = Rig | Mapping[str, Any] | str | Path | None
RIG_NAMES = [definition.name for definition in fields(Rig)]
#: The lowest and highest value and the unit of each quantity. `Rig.get_limits` and `Rig.get_unit` give a rig's own.
LIMITS = {definition.name: definition.metadata["limits"] for definition in fields(Rig) if definition.metadata}
#: The quantities that have a value for each link.
PER_LINK = [definition.name for definition in fields(Rig) if definition.metadata.get("per_link")]
#: The quantities that convert the rig's raw signals.
CALIBRATION_KEYS = [definition.name for definition in fields(Rig) if definition.metadata.get("calibration")]
#: Those, the limits on the command, and `connection_delay`. The envs simulate the rig without them.
CONTROLLER_KEYS = [
    *CALIBRATION_KEYS,
    *(definition.name for definition in fields(Rig) if definition.metadata.get("controller")),
]
_DEFAULTS = {definition.name: definition.default for definition in fields(Rig) if definition.metadata}


def get_key_limits(name: str, base: str) -> tuple[float, float, str]:
    """The entry of `LIMITS` for the key `name` on `base`."""
    return ROTARY_LIMITS[name] if base == "rotary" and name in ROTARY_LIMITS else LIMITS[name]


def _is_applicable(name: str, drive: str) -> bool:
    return name not in DRIVES[drive].inapplicable_keys and drive in _DRIVES_BY_KEY.get(name, DRIVES)


def _describe_inapplicable_key(name: str, drive: str) -> str:
    return f'{name} does not apply to drive = "{drive}": remove it, or choose another drive'


def _check_drive_keys(drive: str, base: str, given: Mapping[str, object]) -> None:
    for name in DRIVES[drive].inapplicable_keys:
        if name in given:
            raise ValueError(_describe_inapplicable_key(name, drive))
    for name in DRIVES[drive].required_keys:
        if name not in given:
            raise ValueError(f'drive = "{drive}" needs {name}, in {get_key_limits(name, base)[2]}')


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_same_value(first: _Value, second: _Value) -> bool:
    if isinstance(first, str | None) or isinstance(second, str | None):
        return first == second
    return np.allclose(first, second, rtol=_CONVERSION_TOLERANCE, atol=0)


def _format_value(value: _Value, digit_count: int = 4) -> str:
    if value is None:
        return "omitted"
    if isinstance(value, str):
        return value
    if not isinstance(value, tuple):
        return f"{value:.{digit_count}g}"
    items = [_format_value(item, digit_count) for item in value]
    return items[0] if len(set(value)) == 1 else f"[{', '.join(items)}]"


def _read_rig_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the {MAX_FILE_BYTES:,} bytes that a rig file may have")
    try:
        # The "-sig" codec accepts the byte order mark that Windows editors write.
        quantities = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        advice = 'Write lines like link_length = 0.25, or link_length = "250 mm"'
        raise ValueError(f"it is not valid TOML: {error}. {advice}") from None
    if not quantities:
        raise ValueError("it sets nothing. Write lines like link_length = 0.25")
    if isinstance(noise := quantities.get("angle_noise"), float) and noise > _PLAUSIBLE_ANGLE_NOISE:
        raise ValueError(
            f'angle_noise = {noise:g} would be {np.degrees(noise):.2g}°: write "{noise:g} deg" or "{noise:g} rad"'
        )
    if isinstance(travel := quantities.get("arm_range"), int | float) and _PLAUSIBLE_ARM_RANGE < travel <= 3600:
        raise ValueError(
            f'arm_range = {travel:g} would be {np.degrees(travel):.0f}°: write "{travel:g} deg" or "{travel:g} rad"'
        )
    zeros = quantities.get("angle_zero")
    for zero in zeros if isinstance(zeros, list) else [zeros]:
        # An encoder's zero is rarely a whole number of radians.
        if type(zero) is int and 0 < abs(zero) <= 360:
            raise ValueError(
                f'angle_zero = {zero} would be {np.degrees(zero):.0f}°: write "{zero} deg" or "{zero} rad"'
            )
    return quantities
