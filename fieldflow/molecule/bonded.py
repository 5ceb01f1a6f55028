"""OpenMM's bonded forces as torch terms: positions (atoms, 3, batch) -> kJ/mol (batch,)."""

import math

import numpy as np
import openmm
import torch
from scipy.ndimage import spline_filter
from torch import Tensor, nn

from fieldflow.core.indexing import take
from fieldflow.molecule.geometry import angle, dihedral, distance
from fieldflow.molecule.parameters import constant, parameter_table, plain


class Harmonic(nn.Module):
    """k/2 (q - q0)^2 for bond lengths or angles."""

    def __init__(self, force: openmm.HarmonicBondForce | openmm.HarmonicAngleForce) -> None:
        super().__init__()
        is_bond = isinstance(force, openmm.HarmonicBondForce)
        table = parameter_table(force, "Bond", 4) if is_bond else parameter_table(force, "Angle", 5)
        self.measure = distance if is_bond else angle
        self.atoms = constant(table[:-2].long())
        self.rest, self.half_k = constant(table[-2, :, None]), constant(table[-1, :, None] / 2)

    def forward(self, positions: Tensor) -> Tensor:
        return (self.half_k * (self.measure(positions, self.atoms) - self.rest).square()).sum(0)


class PeriodicTorsions(nn.Module):
    """k (1 + cos(n theta - phase)). Terms on the same four atoms share one dihedral."""

    def __init__(self, force: openmm.PeriodicTorsionForce) -> None:
        super().__init__()
        table = parameter_table(force, "Torsion", 7)
        table = table[:, table[6] != 0]
        atoms, which = np.unique(table[:4].long().numpy(), axis=1, return_inverse=True)
        self.atoms, self.which = constant(torch.tensor(atoms)), constant(torch.tensor(which))
        self.n, self.phase, self.k = (constant(row[:, None]) for row in table[4:])

    def forward(self, positions: Tensor) -> Tensor:
        theta = take(dihedral(positions, self.atoms), self.which)
        return (self.k * (1 + torch.cos(self.n * theta - self.phase))).sum(0)


class RyckaertBellemans(nn.Module):
    """sum_n c_n cos(theta - pi)^n, for n up to 5."""

    def __init__(self, force: openmm.RBTorsionForce) -> None:
        super().__init__()
        table = parameter_table(force, "Torsion", 10)
        self.atoms, self.coefficients = constant(table[:4].long()), constant(table[4:, :, None])

    def forward(self, positions: Tensor) -> Tensor:
        cosine = -dihedral(positions, self.atoms).cos()
        energy = torch.zeros_like(cosine)
        for coefficient in self.coefficients.flip(0):
            energy = energy * cosine + coefficient
        return energy.sum(0)


class CorrectionMaps(nn.Module):
    """CMAP: a periodic bicubic spline in two dihedrals, held as B-spline coefficients."""

    def __init__(self, force: openmm.CMAPTorsionForce) -> None:
        super().__init__()
        table = parameter_table(force, "Torsion", 9).long()
        grids = []
        for index in table[0].tolist():
            size, energies = force.getMapParameters(index)
            grid = np.reshape(plain(energies), (size, size))  # the first angle varies fastest
            grids.append(torch.tensor(spline_filter(grid, mode="grid-wrap")).flatten())
        sizes = torch.tensor([math.isqrt(len(grid)) for grid in grids], dtype=torch.int64)[:, None]
        self.atoms = constant(torch.cat([table[1:5], table[5:]], 1))
        self.size, self.start = constant(sizes), constant(sizes.square().cumsum(0) - sizes.square())
        self.coefficients = constant(torch.cat([torch.zeros(0), *grids]))

    def forward(self, positions: Tensor) -> Tensor:
        angles = dihedral(positions, self.atoms).view(2, len(self.size), positions.shape[-1])
        place = angles * self.size / (2 * math.pi)
        cell = place.detach().floor()
        t, s = place - cell, 1 - place + cell
        weight = torch.stack([s**3, 4 + t * t * (3 * t - 6), 4 + s * s * (3 * s - 6), t**3], 1) / 6
        steps = torch.arange(-1, 3, device=cell.device)[:, None, None]
        first, second = (cell.long()[:, None] + steps) % self.size
        corners = self.coefficients[self.start + first[:, None] + self.size * second]
        return (corners * weight[0][:, None] * weight[1]).sum((0, 1, 2))
