"""Terms over every pair of atoms. They dominate the cost, so their derivatives are written out."""

from collections.abc import Iterable
from typing import Any

import openmm
import torch
from torch import Tensor, nn

from fieldflow.flows.indexing import take
from fieldflow.molecule.bonded import constant, read_table

COULOMB = 138.935457644  # kJ nm / (mol e^2)


class Pairs(nn.Module):
    """Two layouts of the pairs: a list with each once, and each atom's row of partners."""

    def __init__(self, atoms: int) -> None:
        super().__init__()
        first, second = listed = torch.triu_indices(atoms, atoms, 1)
        partners = torch.arange(atoms).expand(atoms, -1)[~torch.eye(atoms, dtype=torch.bool)]
        place = torch.zeros(atoms, atoms, dtype=torch.int64)
        place[first, second] = place[second, first] = torch.arange(len(first))
        self.atoms, self.partners = constant(listed), constant(partners.view(atoms, -1))
        self.place = constant(place.gather(1, self.partners).flatten())
        self.sign = constant(
            (self.partners - torch.arange(atoms)[:, None]).sign()[..., None].double()
        )
        self.entries = constant(
            torch.stack([first * (atoms - 1) + second - 1, second * (atoms - 1) + first])
        )

    def by_atom(self, listed: Tensor) -> Tensor:
        """(pairs, batch) -> (atoms, partners, batch)."""
        return take(listed, self.place).unflatten(0, self.partners.shape)

    def by_pair(self, rows: Tensor) -> Tensor:
        """(atoms, partners, batch) -> (pairs, batch), adding each pair's two entries."""
        rows = rows.flatten(0, 1)
        return take(rows, self.entries[0]) + take(rows, self.entries[1])


class PairTerm(nn.Module):
    def forward(self, r: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | float]:
        """The energy (batch,) at the listed distances (pairs, batch), and dE/dr if asked."""
        raise NotImplementedError


class PairEnergy(nn.Module):
    """Pair terms that share their distances: (atoms, 3, batch) -> kJ/mol (batch,)."""

    def __init__(self, terms: Iterable[nn.Module], atoms: int) -> None:
        super().__init__()
        self.terms, self.pairs = nn.ModuleList(terms), Pairs(atoms)

    def forward(self, positions: Tensor) -> Tensor:
        with_slope = positions.requires_grad and torch.is_grad_enabled()
        first, second = (take(positions.detach(), atoms) for atoms in self.pairs.atoms)
        gaps = (first - second).unbind(1)
        r = (gaps[0].square() + gaps[1].square() + gaps[2].square()).sqrt()
        energies, slopes = zip(*(term(r, with_slope) for term in self.terms), strict=True)
        energy = torch.stack(energies).sum(0, dtype=torch.float64)
        if not with_slope:
            return energy
        # One axis at a time: given an axis of three, the compiler vectorises along it.
        pull = sum(slopes) / r
        gradient = [(self.pairs.by_atom(pull * gap) * self.pairs.sign).sum(1) for gap in gaps]
        return with_gradient(energy, positions, torch.stack(gradient, 1))


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, energy: Tensor, positions: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return energy.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return None, upstream.to(gradient.dtype) * gradient, None


def with_gradient(energy: Tensor, positions: Tensor, gradient: Tensor) -> Tensor:
    """Tie an energy to the positions for autograd, given its gradient."""
    return _WithGradient.apply(energy, positions, gradient)


class Nonbonded(PairTerm):
    """Coulomb and Lennard-Jones with no cutoff. An exception replaces its pair's parameters."""

    def __init__(self, force: openmm.NonbondedForce) -> None:
        super().__init__()
        charge, sigma, epsilon = read_table(force.getNumParticles(), force.getParticleParameters, 3)
        table = torch.stack(
            [charge.outer(charge), (sigma[:, None] + sigma) / 2, epsilon.outer(epsilon).sqrt()]
        )
        exceptions = read_table(force.getNumExceptions(), force.getExceptionParameters, 5)
        i, j = exceptions[:2].long()
        table[:, i, j] = table[:, j, i] = exceptions[2:]
        i, j = Pairs(len(charge)).atoms
        product, sigma, epsilon = table[:, i, j, None]
        self.coulomb = constant(COULOMB * product)
        self.repulsion = constant(4 * epsilon * sigma**12)
        self.dispersion = constant(4 * epsilon * sigma**6)

    def forward(self, r: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | float]:
        inverse = r.reciprocal()
        sixth = inverse.square() ** 3
        coulomb, repulsion = self.coulomb * inverse, self.repulsion * sixth
        lennard_jones = sixth * (repulsion - self.dispersion)
        energy = (coulomb + lennard_jones).sum(0)
        if not with_slope:
            return energy, 0.0
        return energy, -(coulomb + 6 * torch.addcmul(lennard_jones, repulsion, sixth)) * inverse
