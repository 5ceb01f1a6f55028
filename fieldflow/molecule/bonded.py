"""OpenMM's bonded forces as torch terms: positions (atoms, 3, batch) -> kJ/mol (batch,)."""

import math
import re

import numpy as np
import openmm
import torch
from scipy.ndimage import spline_filter
from torch import Tensor, nn

from fieldflow.molecule.compiled.formulas import b_spline, fourier, harmonic, harmonic_on_circle
from fieldflow.molecule.geometry import angle, dihedral, distance
from fieldflow.molecule.parameters import constant, parameter_table, plain

# How the harmonic dihedrals that OpenMM's readers make begin, and their factors on k.
UNWRAPPED = r"k\*\(theta-theta0\)\^2$"
IMPROPERS = {UNWRAPPED: 1.0, r"k\*min\(dtheta, 2\*": 1.0, r"0\.5\*k\*\(thetap-theta0\)\^2;": 0.5}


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
        return harmonic(self.measure(positions, self.atoms), self.rest, self.half_k)[0].sum(0)


class Impropers(nn.Module):
    """The harmonic dihedrals of CHARMM and GROMACS, which OpenMM writes as a custom force."""

    def __init__(self, force: openmm.CustomTorsionForce) -> None:
        super().__init__()
        text, count = force.getEnergyFunction(), force.getNumPerTorsionParameters()
        form = next((start for start in IMPROPERS if re.match(start, text)), "")
        names = [force.getPerTorsionParameterName(index) for index in range(count)]
        rows = [force.getTorsionParameters(row) for row in range(force.getNumTorsions())]
        table = torch.tensor([[*atoms, *values] for *atoms, values in rows], dtype=torch.float64)
        table = table.reshape(len(rows), 4 + count).T
        values = dict(zip(names, table[4:, :, None], strict=True))
        if form == UNWRAPPED and values["theta0"].any():
            raise KeyError("the energy has a step at 180 degrees, which the probes may not show")
        self.atoms, self.rest = constant(table[:4].long()), constant(values["theta0"])
        self.half_k = constant(IMPROPERS[form] * values["k"])

    def forward(self, positions: Tensor) -> Tensor:
        return harmonic_on_circle(dihedral(positions, self.atoms), self.rest, self.half_k)[0].sum(0)


class Torsions(nn.Module):
    """Periodic or Ryckaert-Bellemans terms, as one Fourier series for each dihedral."""

    def __init__(self, force: openmm.PeriodicTorsionForce | openmm.RBTorsionForce) -> None:
        super().__init__()
        if isinstance(force, openmm.RBTorsionForce):  # sum_n c_n cos(theta - pi)^n
            table = parameter_table(force, "Torsion", 10).numpy()
            series = np.zeros((table.shape[1], 6, 2))
            for own, powers in zip(series, table[4:].T, strict=True):
                cosines = np.polynomial.chebyshev.poly2cheb(powers * (-1) ** np.arange(6))
                own[: len(cosines), 0] = cosines
        else:  # k (1 + cos(n theta - phase))
            table = parameter_table(force, "Torsion", 7).numpy()
            table = table[:, table[6] != 0]
            n, phase, k = table[4].astype(int), table[5], table[6]
            series = np.zeros((len(k), 1 + n.max(initial=0), 2))
            series[np.arange(len(k)), n] = (k * [np.cos(phase), np.sin(phase)]).T
            series[:, 0, 0] += k
        atoms, which = np.unique(table[:4].astype(int), axis=1, return_inverse=True)
        summed = np.zeros((atoms.shape[1], *series.shape[1:]))
        np.add.at(summed, which, series)
        self.atoms = constant(torch.tensor(atoms))
        self.series = constant(torch.tensor(summed).permute(1, 2, 0)[..., None])

    def forward(self, positions: Tensor) -> Tensor:
        theta = dihedral(positions, self.atoms)
        return fourier(theta.cos(), theta.sin(), self.series, len(self.series))[0].sum(0)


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
        weight = torch.stack(b_spline(place - cell)[0], 1)
        steps = torch.arange(-1, 3, device=cell.device)[:, None, None]
        first, second = (cell.long()[:, None] + steps) % self.size
        corners = self.coefficients[self.start + first[:, None] + self.size * second]
        return (corners * weight[0][:, None] * weight[1]).sum((0, 1, 2))
