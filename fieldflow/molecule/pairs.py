"""Terms over every pair of atoms. They dominate the cost, so their derivatives are written out."""

from collections.abc import Iterable
from functools import reduce
from operator import add

import openmm
import torch
from torch import Tensor, nn

from fieldflow.core.target import with_gradient
from fieldflow.molecule.compiled.formulas import nonbonded
from fieldflow.molecule.parameters import constant, parameter_table

COULOMB = 138.935457644  # kJ nm / (mol e^2)


class PairTerm(nn.Module):
    def forward(self, r: Tensor, inverse: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        """The energy (atoms, batch) at distances (atoms, atoms, batch), and its slope if asked.

        The slope is the derivative in a pair's distance, so it is symmetric. Each atom is at 1 nm
        from itself, which must add nothing to the energy.
        """
        raise NotImplementedError


class PairEnergy(nn.Module):
    """Pair terms that share their distances: (atoms, 3, batch) -> kJ/mol (batch,).

    The full table holds each pair twice, but needs no lookups, so the compiler can fuse it.
    """

    def __init__(self, terms: Iterable[nn.Module], atoms: int) -> None:
        super().__init__()
        self.terms, self.diagonal = nn.ModuleList(terms), constant(1 - off_diagonal(atoms))

    def forward(self, positions: Tensor) -> Tensor:
        with_slope = positions.requires_grad and torch.is_grad_enabled()
        # One axis at a time: given an axis of three, the compiler vectorises along it.
        gaps = [axis[:, None] - axis for axis in positions.detach().unbind(1)]
        r = reduce(lambda total, gap: total.addcmul(gap, gap), gaps, self.diagonal).sqrt()
        inverse = r.reciprocal()
        energies, slopes = zip(*(term(r, inverse, with_slope) for term in self.terms), strict=True)
        energy = reduce(add, energies).sum(0, dtype=torch.float64)
        if not with_slope:
            return energy
        pull = reduce(add, slopes) * inverse
        return with_gradient(energy, positions, torch.stack([(pull * g).sum(1) for g in gaps], 1))


def off_diagonal(atoms: int) -> Tensor:
    return 1 - torch.eye(atoms, dtype=torch.float64)[..., None]


class Nonbonded(PairTerm):
    """Coulomb and Lennard-Jones with no cutoff. An exception replaces its pair's parameters."""

    def __init__(self, force: openmm.NonbondedForce) -> None:
        super().__init__()
        charge, sigma, epsilon = parameter_table(force, "Particle", 3)
        table = torch.stack(
            [charge.outer(charge), (sigma[:, None] + sigma) / 2, epsilon.outer(epsilon).sqrt()]
        )
        exceptions = parameter_table(force, "Exception", 5)
        i, j = exceptions[:2].long()
        table[:, i, j] = table[:, j, i] = exceptions[2:]
        product, sigma, epsilon = table[..., None] * off_diagonal(len(charge))
        self.charges = constant(COULOMB * product)
        self.repulsion = constant(4 * epsilon * sigma**12)
        self.dispersion = constant(4 * epsilon * sigma**6)

    def forward(self, r: Tensor, inverse: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        energy, slope = nonbonded(
            inverse, self.charges, self.repulsion, self.dispersion, with_slope
        )
        return 0.5 * energy.sum(1), slope
