"""The terms that only MMFF has: as OpenMM's custom forces, and in torch."""

from typing import NamedTuple

import openmm
import torch
from torch import Tensor, nn

from fieldflow.molecule.compiled import formulas
from fieldflow.molecule.geometry import angle, dihedral, distance
from fieldflow.molecule.pairs import PairTerm
from fieldflow.molecule.parameters import constant

BOND_FORCES = (openmm.CustomBondForce, openmm.CustomCompoundBondForce)


class Custom(NamedTuple):
    atoms: int
    parameters: tuple[str, ...]
    energy: str


STRETCH = Custom(2, ("rest", "half_k"), "half_k*d^2*(1-20*d+700/3*d^2); d=r-rest")
BEND = Custom(
    3,
    ("rest", "half_k", "straight", "k1", "k3", "rest1", "rest3"),
    "half_k*d^2*(1-0.4*d) + straight*(1+cos(theta))"
    " + d*(k1*(distance(p1,p2)-rest1) + k3*(distance(p3,p2)-rest3));"
    "d=theta-rest; theta=angle(p1,p2,p3)",
)
OUT_OF_PLANE = Custom(
    4, ("half_k",), "half_k*asin(sin(angle(p1,p2,p4))*sin(dihedral(p3,p1,p2,p4)))^2"
)
PAIR = Custom(
    2,
    ("charges", "depth", "radius"),
    "charges/(r+0.005) + depth*(1.07/(rho+0.07))^7*(1.12/(rho^7+0.12)-2); rho=r/radius",
)


def read_mmff(force: openmm.Force, atoms: int) -> nn.Module:
    """A KeyError if it is some other custom force."""
    text = force.getEnergyFunction()
    if text == PAIR.energy:
        return BufferedPairs(force, atoms)
    return {STRETCH.energy: Stretches, BEND.energy: Bends, OUT_OF_PLANE.energy: OutOfPlane}[text](
        force
    )


def _table(force: openmm.Force) -> tuple[Tensor, Tensor]:
    """The atoms (points, terms) and the parameters (parameters, terms)."""
    rows = [force.getBondParameters(row) for row in range(force.getNumBonds())]
    atoms = torch.tensor([row[:-1] for row in rows]).flatten(1)
    return atoms.T, torch.tensor([row[-1] for row in rows], dtype=torch.float64).T


class Bonded(nn.Module):
    """Positions (atoms, 3, batch) -> kJ/mol (batch,)."""

    def __init__(self, force: openmm.Force) -> None:
        super().__init__()
        atoms, values = _table(force)
        self.atoms, self.values = constant(atoms), constant(values[..., None])


class Stretches(Bonded):
    def forward(self, positions: Tensor) -> Tensor:
        return formulas.stretch(distance(positions, self.atoms), *self.values)[0].sum(0)


class Bends(Bonded):
    def forward(self, positions: Tensor) -> Tensor:
        theta = angle(positions, self.atoms)
        sides = distance(positions, self.atoms[:2]), distance(positions, self.atoms[1:])
        return formulas.bend(theta, theta.cos(), theta.sin(), *sides, self.values)[0].sum(0)


class OutOfPlane(Bonded):
    """By the angle between the bond from atom 2 to atom 4 and the plane of atoms 1, 2 and 3."""

    def forward(self, positions: Tensor) -> Tensor:
        first, middle, third, out = self.atoms
        opening = angle(positions, torch.stack([first, middle, out]))
        twist = dihedral(positions, torch.stack([third, first, middle, out]))
        return formulas.out_of_plane(opening.sin() * twist.sin(), self.values[0])[0].sum(0)


class BufferedPairs(PairTerm):
    def __init__(self, force: openmm.CustomBondForce, atoms: int) -> None:
        super().__init__()
        (first, second), values = _table(force)
        values[2] = values[2].reciprocal()
        table = values.new_zeros(3, atoms, atoms)
        table[:, first, second] = table[:, second, first] = values
        self.values = constant(table[..., None])

    def forward(self, r: Tensor, inverse: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        energy, slope = formulas.buffered(r, *self.values)
        return 0.5 * energy.sum(1), slope
