"""The search for gross errors in one log: wrong units and columns, and wrong signs, scales and zeros of the angles."""

import itertools
from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.sysid.link_regression import LinkRegression, RegressionResult
from sb3_pendulum.sysid.log_reader import list_angle_names

#: No fault is searched for below this relative residual, and no pair of faults below three times it.
_ACCEPTABLE_RESIDUAL = 0.04
#: A correction has to reduce the residual to this fraction, and to at most `_MAX_CORRECTED_RESIDUAL`.
_MAX_RESIDUAL_RATIO = 0.5
_MAX_CORRECTED_RESIDUAL = 0.45
#: A pair of hypotheses has to give a residual smaller by this factor than the best single one.
_MIN_PAIR_IMPROVEMENT = 1.5
#: Pairs start with one of this many best single hypotheses.
_BEAM_WIDTH = 3
_MAX_FAULT_COUNT = 4
#: Other zeros than the given ones have to reduce the residual to this fraction.
_MAX_ZERO_RESIDUAL_RATIO = 0.8
#: From this `position_significance`, the column of angle1 is neither that of x nor that of the command.
_CONFIRMING_SIGNIFICANCE = 1 / _ACCEPTABLE_RESIDUAL
_COMMON_SCALES = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 2, 2, 3, 4)
_COMMON_ENCODER_COUNTS = (600, 1024, 1440, 2048, 2400, 4096, 8192, 16384, 40000)


class Hypothesis(NamedTuple):
    """A possible fault in a log.

    Attributes:
        correction: The matrix that removes the fault from `[x, q1…qn, command]`.
        message: The error message, or None for a sign or a scale, which a calibration key corrects.
    """

    correction: np.ndarray
    message: str | None = None


class Diagnosis(NamedTuple):
    """A log under some hypotheses.

    Attributes:
        transform: From the raw `[x, q1…qn, command]` to the corrected ones, before the zeros are subtracted.
        zeros: Each corrected angle when the chain hangs, in rad.
        regression: The result with those.
        messages: The faults that no calibration key corrects.
    """

    transform: np.ndarray
    zeros: np.ndarray
    regression: RegressionResult
    messages: tuple[str, ...] = ()

    @property
    def residual(self) -> float:
        return self.regression.residual


def find_zeros(log: LinkRegression, transform: np.ndarray, rig: Rig, is_per_link: bool = True) -> Diagnosis:
    """Select the zeros from the given ones, the mean angles and the first angles, each hanging or upright.

    Args:
        log: The motion.
        transform: As in `Diagnosis`.
        rig: Has the given zeros.
        is_per_link: Whether the links may take their zeros from different ones of those three.
    """
    candidates = np.array(
        [
            (transform @ np.r_[0, rig.angle_zero, 0])[1:-1],
            np.angle(np.exp(1j * (transform @ log.signals[0])[1:-1]).mean(axis=1)),
            (transform @ log.first_signals)[1:-1],
        ]
    )
    upright_offset = np.r_[np.pi, np.zeros(rig.links - 1)]
    candidates = np.vstack([candidates, candidates + upright_offset])
    given, *others = (Diagnosis(transform, zeros, log.fit_coefficients(transform, zeros)) for zeros in candidates)
    best = min(given, *others, key=_get_residual)
    if is_per_link and rig.links > 1:
        for index, candidate in itertools.product(range(rig.links), candidates):
            zeros = np.where(np.arange(rig.links) == index, candidate, best.zeros)
            best = min(best, Diagnosis(transform, zeros, log.fit_coefficients(transform, zeros)), key=_get_residual)
    return best if best.residual < _MAX_ZERO_RESIDUAL_RATIO * given.residual else given


def diagnose_log(log: LinkRegression, transform: np.ndarray, rig: Rig) -> Diagnosis:
    """Starting from `transform`, greedily apply the hypotheses that reduce the residual."""
    diagnosis = find_zeros(log, transform, rig)
    hypotheses = _list_hypotheses(log, rig)
    if diagnosis.regression.position_significance > _CONFIRMING_SIGNIFICANCE:
        # Far above the chain's frequency, x, angle1 and the command are nearly proportional. The residual is relative
        # to gravity's small term, so noise dominates it, and a swap of those columns can reduce it by chance.
        hypotheses = [item for item in hypotheses if not item.correction[1, [0, -1]].any()]

    def rank_extensions(diagnosis: Diagnosis) -> list[Diagnosis]:
        extensions = [
            find_zeros(log, correction @ diagnosis.transform, rig, is_per_link=False)._replace(
                messages=(*diagnosis.messages, message) if message else diagnosis.messages
            )
            for correction, message in hypotheses
        ]
        return sorted(extensions, key=_get_residual)

    for _ in range(_MAX_FAULT_COUNT):
        if diagnosis.residual < _ACCEPTABLE_RESIDUAL:
            break
        singles = rank_extensions(diagnosis)
        best = singles[0]
        if best.residual > 3 * _ACCEPTABLE_RESIDUAL:
            pair = min((rank_extensions(single)[0] for single in singles[:_BEAM_WIDTH]), key=_get_residual)
            if pair.residual < best.residual / _MIN_PAIR_IMPROVEMENT:
                best = pair
        best = find_zeros(log, best.transform, rig)._replace(messages=best.messages)
        if not best.residual < min(_MAX_RESIDUAL_RATIO * diagnosis.residual, _MAX_CORRECTED_RESIDUAL):
            break
        diagnosis = best
    return diagnosis


def _get_residual(diagnosis: Diagnosis) -> float:
    return diagnosis.residual


def _list_hypotheses(log: LinkRegression, rig: Rig) -> list[Hypothesis]:
    angle_names = list_angle_names(rig.links)
    names = [create_base_joint(rig).position_title, *angle_names, "command"]
    identity = np.eye(len(names))
    subsets = [angle_names] if rig.links == 1 else [angle_names, *([name] for name in angle_names)]

    def scale_columns(subset: list[str], factor: float) -> np.ndarray:
        return np.diag([factor if name in subset else 1.0 for name in names])

    hypotheses = [Hypothesis(scale_columns(subset, factor)) for subset in subsets for factor in _COMMON_SCALES]
    # Reversing all angles is equivalent to reversing x, whose sign the regression finds.
    hypotheses += [Hypothesis(scale_columns(subset, -1)) for subset in subsets[1:]]
    for subset in subsets:
        message = (
            f"{' and '.join(subset)} {'are' if len(subset) > 1 else 'is'} in degrees, not radians: "
            f"write {subset[0]} [deg] in the header"
        )
        hypotheses.append(Hypothesis(scale_columns(subset, np.pi / 180), message))
    for counts in [rig.encoder_counts] if rig.encoder_counts else _COMMON_ENCODER_COUNTS:
        factors = np.r_[1, np.broadcast_to(2 * np.pi / np.array(counts), rig.links), 1]
        message = "the angles are in encoder counts, not radians: write angle1 [counts] in the header"
        hypotheses.append(Hypothesis(np.diag(factors), message))
    for i, j in itertools.combinations(np.flatnonzero(np.ptp(log.signals[0], axis=1)), 2):
        swap = identity.copy()
        swap[[i, j]] = swap[[j, i]]
        hypotheses.append(Hypothesis(swap, f"the columns {names[i]} and {names[j]} are swapped"))
    if rig.links > 1:
        to_joints = identity - np.diag([0, *[1] * (rig.links - 1), 0], -1)
        message = "the angles are world angles, but each has to be relative to the link below"
        hypotheses.append(Hypothesis(to_joints, message))
    return hypotheses
