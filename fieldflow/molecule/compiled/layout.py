"""The arrays from which the loops read a molecule's parameters."""

from typing import NamedTuple

import numpy as np

from fieldflow.molecule.compiled.formulas import Solvent


class Terms(NamedTuple):
    atoms: np.ndarray
    """For each term, its atoms and then any other whole numbers."""
    values: np.ndarray


class Stiff(NamedTuple):
    """The terms that dynamics gives shorter steps. The last three are MMFF's."""

    bonds: Terms
    angles: Terms
    impropers: Terms
    stretches: Terms
    bends: Terms
    out_of_plane: Terms


class Tables(NamedTuple):
    stiff: Stiff
    torsions: Terms
    """Each has its number of orders after its atoms."""
    maps: Terms
    """Each has its grid's size and first place after its eight atoms. The values are all grids."""
    pairs: np.ndarray
    """For each pair i > j, row by row: the arguments of `nonbonded`. It may have no rows."""
    buffered_pairs: np.ndarray
    """The same for `buffered`."""
    solvent: Solvent
    born: np.ndarray
    """For each atom: charge, reduced radius, scaled radius and shape. It has no rows in vacuum."""
    necks: np.ndarray
    """For each pair, the arguments of `neck` for i and then for j."""
