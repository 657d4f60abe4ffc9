"""The links as rigid bodies, from a rig's keys. The physics, the features and the estimator all use them."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.model.rig_batch import RigBatch

LINK_RADIUS = 0.025  # m
#: The keys that scale with a link's mass or length, each with its exponent.
SCALING_EXPONENTS = {
    "link_mass": {"link_inertia": 1, "tip_mass": 1},
    "link_length": {"link_com": 1, "link_inertia": 2},
}


class LinkInertias(NamedTuple):
    """Each array has one row per rig and one column per link.

    Attributes:
        mass: In kg.
        length: From hinge to hinge.
        com: From the link's own hinge to its centre of mass.
        inertia: The moment of inertia about that centre.
    """

    mass: np.ndarray
    length: np.ndarray
    com: np.ndarray
    inertia: np.ndarray


def compute_capsule_inertia(mass: np.ndarray, length: np.ndarray) -> np.ndarray:
    """The transverse moment of inertia of a cylinder with two hemispheres, about its centre."""
    radius = LINK_RADIUS
    cylinder_fraction = length / (length + 4 * radius / 3)
    caps = 2 * radius**2 / 5 + length**2 / 4 + 3 * radius * length / 8
    return mass * (cylinder_fraction * (3 * radius**2 + length**2) / 12 + (1 - cylinder_fraction) * caps)


def compute_bare_link_inertias(rigs: RigBatch) -> LinkInertias:
    """The links without their tip masses. A missing `link_com` or `link_inertia` is that of a uniform capsule."""
    mass, length = rigs["link_mass"], rigs["link_length"]
    com = rigs.get_or_default("link_com", length / 2)
    return LinkInertias(mass, length, com, rigs.get_or_default("link_inertia", compute_capsule_inertia(mass, length)))


def compute_link_inertias(rigs: RigBatch) -> LinkInertias:
    """Each link and its tip mass as one body, by the parallel-axis theorem."""
    mass, length, com, inertia = compute_bare_link_inertias(rigs)
    total_mass = mass + rigs["tip_mass"]
    com_shift = rigs["tip_mass"] / total_mass * (length - com)
    return LinkInertias(total_mass, length, com + com_shift, inertia + mass * com_shift * (length - com))
