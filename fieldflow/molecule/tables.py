"""A molecule's torch terms as plain arrays, with a row for each term, for the compiled loops."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from fieldflow.molecule.bonded import CorrectionMaps, Harmonic, Impropers, Torsions
from fieldflow.molecule.compiled.formulas import Solvent
from fieldflow.molecule.compiled.layout import Stiff, Tables, Terms
from fieldflow.molecule.mmff_terms import (
    BEND,
    OUT_OF_PLANE,
    STRETCH,
    Bends,
    BufferedPairs,
    Custom,
    OutOfPlane,
    Stretches,
)
from fieldflow.molecule.pairs import Nonbonded
from fieldflow.molecule.solvent import GeneralizedBorn

VACUUM = Solvent(1.0, 1.0, 0.0, 0.0, 0.0, False, False, False)


def tables_of(energy: nn.Module, atoms: int) -> Tables:
    """A System may have several forces of one kind, but at most one solvent."""

    def terms(kind: type) -> list:
        return [term for term in energy.modules() if isinstance(term, kind)]

    def springs(size: int) -> Terms:
        own = [term for term in terms(Harmonic) + terms(Impropers) if len(term.atoms) == size]
        values = (torch.cat([term.rest, term.half_k], 1) for term in own)
        return Terms(_rows((term.atoms.T for term in own), size).astype(int), _rows(values, 2))

    def mmff(kind: type, custom: Custom) -> Terms:
        values = _rows((term.values[..., 0].T for term in terms(kind)), len(custom.parameters))
        return Terms(_rows((t.atoms.T for t in terms(kind)), custom.atoms).astype(int), values)

    below = tuple(torch.tril_indices(atoms, atoms, -1))
    each = [torch.cat([t.charges, t.repulsion, t.dispersion], 2)[below] for t in terms(Nonbonded)]
    pairs = _rows([torch.stack(each).sum(0)] if each else [], 3)
    buffered = _rows(
        (term.values[..., 0].permute(1, 2, 0)[below] for term in terms(BufferedPairs)), 3
    )
    solvent, born, necks = VACUUM, [], []
    for term in terms(GeneralizedBorn):
        solvent, scaled = term.solvent, term.scaled.amax(0)
        born.append(torch.cat([term.charge, term.reduced, scaled, *term.shape], 1))
        if solvent.has_neck:
            necks.append(torch.cat([*term.necks, *term.necks.transpose(1, 2)], 2)[below])
    anharmonic = mmff(Stretches, STRETCH), mmff(Bends, BEND), mmff(OutOfPlane, OUT_OF_PLANE)
    stiff = Stiff(springs(2), springs(3), springs(4), *anharmonic)
    soft = _torsions(terms(Torsions)), _maps(terms(CorrectionMaps))
    return Tables(stiff, *soft, pairs, buffered, solvent, _rows(born, 6), _rows(necks, 6))


def _torsions(terms: list[Torsions]) -> Terms:
    orders = max((len(term.series) for term in terms), default=1)
    atoms = _rows((term.atoms.T for term in terms), 4).astype(int)
    series, done = np.zeros((len(atoms), orders, 2)), 0
    for term in terms:
        own = term.series[..., 0].permute(2, 0, 1)
        series[done : (done := done + len(own)), : own.shape[1]] = own
    used = (series.any(2) * np.arange(1, orders + 1)).max(1, initial=1)
    return Terms(np.column_stack([atoms, used]), series)


def _maps(terms: list[CorrectionMaps]) -> Terms:
    rows, grids = [], np.zeros(0)
    for term in terms:
        quartets = term.atoms.T.tensor_split(2)
        rows.append(torch.cat([*quartets, term.size, term.start + len(grids)], 1))
        grids = np.append(grids, term.coefficients)
    return Terms(_rows(rows, 10).astype(int), grids)


def _rows(parts: Iterable[Tensor], columns: int) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate([np.zeros((0, columns)), *parts]))
