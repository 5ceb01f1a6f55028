"""Loops that numba compiles, for fields on a CPU. Only formulas.py is quick to import."""

from typing import NamedTuple

import numpy as np

LONGEST_RUN = 32  # sites. What a loop keeps for that many stays in the fastest cache

Couplings = tuple[float, ...]
"""Stiffness, quadratic, quartic and field."""


class Links(NamedTuple):
    """The tables of a `Grid`, with one row for each site."""

    neighbours: np.ndarray
    signs: np.ndarray
    walls: np.ndarray
    degrees: np.ndarray
