"""Generalized Born implicit solvents."""

import re

import openmm
import torch
from torch import Tensor

from fieldflow.core.indexing import materialised
from fieldflow.molecule.compiled import formulas
from fieldflow.molecule.pairs import COULOMB, PairTerm, off_diagonal
from fieldflow.molecule.parameters import constant, parameter_table, plain

CUSTOM_GB_COULOMB = 138.935485  # as written in the expressions of OpenMM's implicit/*.xml
OFFSET = 0.009  # of the built-in force's radii
NUMBER = r"[-+]?[\d.]+(?:e[-+]?\d+)?"

# (alpha, beta, gamma) in tanh(alpha psi - beta psi^2 + gamma psi^3)
OBC1, OBC2 = (0.8, 0.0, 2.909125), (1.0, 0.8, 4.85)


class GeneralizedBorn(PairTerm):
    """The HCT, OBC1, OBC2 and GBn2 solvents, with salt screening and the ACE surface term."""

    def __init__(self, force: openmm.GBSAOBCForce | openmm.CustomGBForce) -> None:
        super().__init__()
        if isinstance(force, openmm.GBSAOBCForce):
            self._read_built_in(force)
        else:
            self._read_custom(force)

    def _read_built_in(self, force: openmm.GBSAOBCForce) -> None:
        charge, radius, scale = parameter_table(force, "Particle", 3)
        dielectrics = force.getSoluteDielectric(), force.getSolventDielectric()
        surface, reduced = 4 * torch.pi * plain(force.getSurfaceAreaEnergy()), radius - OFFSET
        self.solvent = formulas.Solvent(*dielectrics, 0.0, OFFSET, surface, True, True, False)
        self._set_atoms(COULOMB**0.5 * charge, reduced, scale * reduced, charge.new_tensor(OBC2))

    def _read_custom(self, force: openmm.CustomGBForce) -> None:
        """Its constants exist only in its expressions. The caller checks the result numerically."""
        integral, born = (force.getComputedValueParameters(index)[1] for index in range(2))
        terms = (force.getEnergyTermParameters(i)[0] for i in range(force.getNumEnergyTerms()))
        text = ";".join([*terms, integral])
        named = {name: float(x) for name, x in re.findall(rf"(\w+)=({NUMBER})(?=;|$)", text)}
        solute, outside = named["soluteDielectric"], named["solventDielectric"]
        surface = sum(map(float, re.findall(rf"({NUMBER})\*\(radius\+0.14\)", text)), 0.0)
        kind = False, "tanh" in born, "tanh(alpha" in born
        self.solvent = formulas.Solvent(
            solute, outside, named["kappa"], named["offset"], surface, *kind
        )
        table = parameter_table(force, "Particle", force.getNumPerParticleParameters())
        shape = table.new_tensor(OBC1 if "2.909125" in born else OBC2)
        if self.solvent.has_neck:
            shape = table[3:6].T
            self._read_neck(force, table[-1].long(), table[1], named)
        self._set_atoms(CUSTOM_GB_COULOMB**0.5 * table[0], table[1], table[2], shape)

    def _read_neck(
        self, force: openmm.CustomGBForce, kind: Tensor, reduced: Tensor, named: dict[str, float]
    ) -> None:
        tables = {}
        for index in range(force.getNumTabulatedFunctions()):
            size, _, values = force.getTabulatedFunction(index).getFunctionParameters()
            entries = reduced.new_tensor(values)[kind[:, None] + size * kind, None]
            tables[force.getTabulatedFunctionName(index)] = entries
        reach = reduced[:, None] + reduced + 2 * self.solvent.offset + named["neckCut"]
        height = named["neckScale"] * tables["getm0"] * off_diagonal(len(kind))
        self.necks = constant(torch.stack([height, tables["getd0"], reach[..., None]]))

    def _set_atoms(self, charge: Tensor, reduced: Tensor, scaled: Tensor, shape: Tensor) -> None:
        apart = off_diagonal(len(charge))
        self.charge, self.reduced = constant(charge[:, None]), constant(reduced[:, None])
        self.charges = constant(charge.outer(charge)[..., None] * apart)
        self.scaled = constant(scaled[:, None] * apart)
        self.shape = constant(shape.expand(len(charge), 3).T[..., None])

    def forward(self, r: Tensor, inverse: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        solvent, own = self.solvent, self.reduced
        integrals, slopes = formulas.descreening(
            r, inverse, own[..., None], self.scaled, solvent, with_slope
        )
        if solvent.has_neck:
            neck, neck_slope = formulas.neck(r, *self.necks)
            integrals, slopes = integrals + neck, slopes + neck_slope
        inverse_born, stretch = formulas.inverse_radius(integrals.sum(1), own, self.shape, solvent)
        born, inverse_born = materialised(torch.stack([inverse_born.reciprocal(), inverse_born]))

        products = born[:, None] * born, inverse_born[:, None] * inverse_born
        pairs, by_square, by_log_born = formulas.born_pair(
            r.square(), *products, self.charges, solvent, with_slope
        )
        atoms, own_slope = formulas.born_atom(inverse_born, self.charge, own, solvent)
        energy = atoms + 0.5 * pairs.sum(1)
        if not with_slope:
            return energy, energy
        by_integral = materialised((own_slope + by_log_born.sum(1)) * born * stretch)
        through_born = by_integral[:, None] * slopes
        return energy, 2 * r * by_square + through_born + through_born.transpose(0, 1)
