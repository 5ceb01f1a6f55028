"""Distances, angles and dihedrals of a batch of geometries.

Positions are (atoms, 3, batch) in nm: with the batch innermost, every operation vectorises.
Atom indices are (points, terms), and results are (terms, batch).
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fieldflow.core.indexing import take


def atom_indices(rows: Iterable[Sequence[int]], points: int) -> Tensor:
    return torch.tensor(list(rows), dtype=torch.int64).reshape(-1, points).T.contiguous()


def distance(positions: Tensor, atoms: Tensor) -> Tensor:
    gap = take(positions, atoms[0]) - take(positions, atoms[1])
    return gap.square().sum(1).sqrt()


def angle(positions: Tensor, atoms: Tensor) -> Tensor:
    first, middle, last = _points(positions, atoms)
    u, v = first - middle, last - middle
    # The offset keeps the gradient finite when the three atoms are in line.
    return torch.atan2((_cross(u, v).square().sum(1) + 1e-20).sqrt(), (u * v).sum(1))


def dihedral(positions: Tensor, atoms: Tensor) -> Tensor:
    """The IUPAC dihedral angle, from -pi to pi."""
    a, b, c, d = _points(positions, atoms)
    before, axis = b - a, c - b
    near, far = _cross(before, axis), _cross(axis, d - c)
    return torch.atan2(axis.square().sum(1).sqrt() * (before * far).sum(1), (near * far).sum(1))


def signed_volume(positions: Tensor, atoms: Tensor) -> Tensor:
    """Six times the volume of the tetrahedron of four atoms. A mirror changes its sign."""
    a, b, c, d = _points(positions, atoms)
    return ((b - a) * _cross(c - a, d - a)).sum(1)


def _points(positions: Tensor, atoms: Tensor) -> tuple[Tensor, ...]:
    return take(positions, atoms.flatten()).view(*atoms.shape, *positions.shape[1:]).unbind()


def _cross(u: Tensor, v: Tensor) -> Tensor:
    (ux, uy, uz), (vx, vy, vz) = u.unbind(1), v.unbind(1)
    return torch.stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx], 1)
