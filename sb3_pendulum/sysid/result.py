"""The result of `identify`: the fitted rig, its report and its file."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tomlkit

from sb3_pendulum.atomic_io import write_text
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.base_keys import DEFAULT_BASE
from sb3_pendulum.model.rig import LIMITS, Rig
from sb3_pendulum.sysid.exclusions import Exclusion, WindowTable
from sb3_pendulum.sysid.fit_plot import plot_fit
from sb3_pendulum.sysid.report import describe_exclusions, describe_zero_offsets, escape_unprintable, format_position
from sb3_pendulum.sysid.validation import Validation

_MAX_QUOTED_LOG_COUNT = 3


@dataclass(frozen=True, eq=False)
class Identification:
    """A rig fitted to recordings.

    Attributes:
        given: The rig that the fit started from.
        rig: The fitted rig. Its `uncertainty` and `correlation` describe the errors of the fitted values.
        validation: Its errors on segments that were held out from the fit.
        undetermined: The names of the parameters that the recordings do not determine.
        zeros: Those of `log_zeros` that are the largest.
        notes: Warnings about given values that contradict the data, and about what has to be checked on the rig.
        dropped_lines: One sentence for each recording of which some lines were not used.
        log_names: The name of each recording.
        log_zeros: For the index of each recording with motion, the angles in rad when the chain hangs, measured from
            the `angle_zero` of `given`.
        exclusions: The parts of the recordings that no model explains.
        corrections: One sentence for each error of a sensor or the drive that the fit found.
        advice: Sentences that say which recording would determine what these do not.
    """

    given: Rig
    rig: Rig
    validation: Validation
    undetermined: list[str]
    zeros: np.ndarray
    notes: list[str]
    dropped_lines: list[str] = field(default_factory=list)
    log_names: list[str] = field(default_factory=list)
    log_zeros: dict[int, np.ndarray] = field(default_factory=dict)
    exclusions: list[Exclusion] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    windows: WindowTable | None = field(default=None, repr=False)

    def summary(self) -> list[str]:
        """The report: the validation errors, what was found and left out, and what the recordings do not determine."""
        errors = f"{np.degrees(self.validation.angle_error):.2g}° in the angles"
        if self.validation.x_error:
            title = create_base_joint(self.rig).position_title
            errors += f" and {format_position(self.validation.x_error, self.rig)} in {title}"
        lines = [
            f"On {len(self.validation.stretches)} held-out segments of up to {self.validation.seconds:.2g} s, "
            f"the open-loop RMS error is {errors}.",
            *self.corrections,
            *describe_zero_offsets(self.log_names, self.log_zeros),
            *describe_exclusions(self.log_names, self.exclusions),
            *self.dropped_lines,
        ]
        if self.undetermined:
            lines.append(f"The recordings do not determine these, which stay as given: {', '.join(self.undetermined)}.")
        return lines + self.advice

    def __str__(self) -> str:
        return "\n".join(self.summary() + self.notes)

    def save(self, path: str | Path) -> None:
        """Write the fitted rig as a commented rig file."""
        document = tomlkit.document()
        for text in [
            "A rig fitted to recordings by sb3-pendulum identify. Train for it with: sb3-pendulum train --rig FILE",
            *self.summary(),
            *self.notes,
        ]:
            for line in textwrap.wrap(escape_unprintable(text), width=110):
                document.add(tomlkit.comment(line))
        document.add(tomlkit.nl())
        if self.rig.base != DEFAULT_BASE:
            document.update(base=self.rig.base)
        document.update(links=self.rig.links, drive=self.rig.drive)
        for key in LIMITS:
            if comment := self._describe_key(key):
                document[key] = tomlkit.item(getattr(self.rig, key)).comment(comment)
        document["uncertainty"] = tomlkit.item(self.rig.uncertainty).comment(
            "Standard deviations, in the same units. Training samples rigs within two of them."
        )
        if self.rig.correlation:
            section = tomlkit.table()
            section.comment("Of those errors. Training samples the values jointly.")
            for name, coefficients in self.rig.correlation.items():
                row = tomlkit.inline_table()
                row.update(coefficients)
                section.add(name, row)
            document["correlation"] = section
        write_text(Path(path), tomlkit.dumps(document))

    def plot(self, path: str | Path) -> None:
        """Plot the recording and the model for some held-out segments, and the parts that were left out."""
        plot_fit(self, Path(path))

    def _describe_key(self, key: str) -> str | None:
        """The comment for `key` in the rig file, or None if the file omits the key."""
        value = getattr(self.rig, key)
        given = getattr(self.given, key)
        unit = self.rig.get_unit(key) or "no unit"
        if value != given:
            return f"{unit}, fitted; given: {tomlkit.item(given).as_string()}" if np.any(given) else f"{unit}, fitted"
        is_essential = key in ("link_mass", "link_length", "arm_length", create_base_joint(self.rig).range_key)
        is_default = value == getattr(Rig(self.rig.links, base=self.rig.base), key)
        return f"{unit}, as given" if value is not None and (is_essential or not is_default) else None


class PoorFitError(ValueError):
    """The best model does not explain the recordings.

    Attributes:
        result: That model, for inspection. It is not suitable for training.
    """

    def __init__(self, result: Identification) -> None:
        self.result = result
        exclusions = describe_exclusions(result.log_names, result.exclusions)
        advice = (
            "Check links and link_length, the units of time and command, and that the rig moved freely for most of "
            "the time"
        )
        sentences = [result.summary()[0], *exclusions[:_MAX_QUOTED_LOG_COUNT], *result.notes, advice]
        super().__init__(f"the model does not explain the recordings. {' '.join(sentences)}")
