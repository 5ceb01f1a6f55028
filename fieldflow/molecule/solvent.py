"""Generalized Born implicit solvents."""

import re

import openmm
import torch
from torch import Tensor

from fieldflow.core.indexing import materialised
from fieldflow.molecule.pairs import COULOMB, PairTerm, off_diagonal
from fieldflow.molecule.parameters import constant, parameter_table, plain

CUSTOM_GB_COULOMB = 138.935485  # as written in the expressions of OpenMM's implicit/*.xml
PROBE_RADIUS = 0.14
NUMBER = r"[-+]?[\d.]+(?:e[-+]?\d+)?"

# (alpha, beta, gamma) in tanh(alpha psi - beta psi^2 + gamma psi^3)
OBC1, OBC2 = (0.8, 0.0, 2.909125), (1.0, 0.8, 4.85)


class GeneralizedBorn(PairTerm):
    """The HCT, OBC1, OBC2 and GBn2 solvents, with salt screening and the ACE surface term."""

    def __init__(self, force: openmm.GBSAOBCForce | openmm.CustomGBForce) -> None:
        super().__init__()
        self.has_neck = False
        self.engulfs = isinstance(force, openmm.GBSAOBCForce)
        if self.engulfs:
            self._read_built_in(force)
        else:
            self._read_custom(force)

    def _read_built_in(self, force: openmm.GBSAOBCForce) -> None:
        charge, radius, scale = parameter_table(force, "Particle", 3)
        self.solute, self.solvent = force.getSoluteDielectric(), force.getSolventDielectric()
        self.offset, self.kappa = 0.009, 0.0
        self.surface = 4 * torch.pi * plain(force.getSurfaceAreaEnergy())
        reduced = radius - self.offset
        shape = torch.tensor(OBC2, dtype=torch.float64)
        self._set_atoms(COULOMB**0.5 * charge, reduced, scale * reduced, shape)

    def _read_custom(self, force: openmm.CustomGBForce) -> None:
        """Its constants exist only in its expressions. The caller checks the result numerically."""
        integral, born = (force.getComputedValueParameters(index)[1] for index in range(2))
        terms = (force.getEnergyTermParameters(i)[0] for i in range(force.getNumEnergyTerms()))
        text = ";".join([*terms, integral])
        named = {name: float(x) for name, x in re.findall(rf"(\w+)=({NUMBER})(?=;|$)", text)}
        self.solute, self.solvent = named["soluteDielectric"], named["solventDielectric"]
        self.offset, self.kappa = named["offset"], named["kappa"]
        self.surface = sum(map(float, re.findall(rf"({NUMBER})\*\(radius\+0.14\)", text)))
        columns = force.getNumPerParticleParameters()
        table = parameter_table(force, "Particle", columns)
        shape = None
        if "tanh(alpha" in born:
            shape = table[3:6].T
            self._read_neck(force, table[-1].long(), table[1], named)
        elif "tanh" in born:
            shape = torch.tensor(OBC1 if "2.909125" in born else OBC2, dtype=torch.float64)
        self._set_atoms(CUSTOM_GB_COULOMB**0.5 * table[0], table[1], table[2], shape)

    def _read_neck(
        self, force: openmm.CustomGBForce, kind: Tensor, reduced: Tensor, named: dict[str, float]
    ) -> None:
        tables = {}
        for index in range(force.getNumTabulatedFunctions()):
            size, _, values = force.getTabulatedFunction(index).getFunctionParameters()
            entries = kind[:, None] + size * kind
            name = force.getTabulatedFunctionName(index)
            tables[name] = torch.tensor(values, dtype=torch.float64)[entries, None]
        reach = reduced[:, None] + reduced + 2 * self.offset + named["neckCut"]
        self.has_neck = True
        self.neck_height = constant(named["neckScale"] * tables["getm0"] * off_diagonal(len(kind)))
        self.neck_place, self.neck_reach = constant(tables["getd0"]), constant(reach[..., None])

    def _set_atoms(
        self, charge: Tensor, reduced: Tensor, scaled: Tensor, shape: Tensor | None
    ) -> None:
        apart = off_diagonal(len(charge))
        self.self_charge = constant(charge[:, None].square() / 2)
        self.pair_charge = constant(charge.outer(charge)[..., None] * apart)
        self.reduced, self.scaled = constant(reduced[:, None]), constant(scaled[:, None] * apart)
        self.shape = None if shape is None else constant(shape.expand(len(charge), 3).T[..., None])

    def forward(
        self, r: Tensor, inverse: Tensor, with_slope: bool
    ) -> tuple[Tensor, Tensor | float]:
        integral, integral_slope = self._descreening(r, inverse, with_slope)
        inverse_born, born_slope = self._inverse_radii(integral)
        born, inverse_born = materialised(torch.stack([inverse_born.reciprocal(), inverse_born]))
        product, square = born[:, None] * born, r.square()
        damping = torch.exp(square * (-0.25 * inverse_born[:, None] * inverse_born))
        inverse_f = torch.addcmul(square, product, damping).rsqrt()
        cross, cross_slope = self._screened(inverse_f)
        own, own_slope = self._screened(inverse_born)
        radius = self.reduced + self.offset
        surface = self.surface * (radius + PROBE_RADIUS) ** 2 * (radius / born).square() ** 3
        energy = surface - self.self_charge * own - 0.5 * (self.pair_charge * cross).sum(1)
        if not with_slope:
            return energy, 0.0

        # The chain rule, through f^2 = r^2 + product damping, then each Born radius and integral.
        by_f2 = 0.5 * cross_slope * self.pair_charge * inverse_f**3
        by_log_born = (by_f2 * damping * product.add(square, alpha=0.25)).sum(1)
        by_log_born = by_log_born - 6 * surface + self.self_charge * own_slope * inverse_born
        through_born = materialised(by_log_born * born * born_slope)[:, None] * integral_slope
        direct = by_f2 * r * (2 - 0.5 * damping)
        return energy, direct + through_born + through_born.transpose(0, 1)

    def _screened(self, inverse: Tensor) -> tuple[Tensor, Tensor | float]:
        """The reaction field of unit charges at a distance 1 / inverse, and its derivative."""
        if not self.kappa:
            contrast = 1 / self.solute - 1 / self.solvent
            return contrast * inverse, contrast
        salt = torch.exp(-self.kappa / inverse) / self.solvent
        slope = 1 / self.solute - salt * (1 + self.kappa / inverse)
        return (1 / self.solute - salt) * inverse, slope

    def _descreening(
        self, r: Tensor, inverse: Tensor, with_slope: bool
    ) -> tuple[Tensor, Tensor | float]:
        """Each atom's integral over its partners' spheres, and its derivative in each distance."""
        own, gap = self.reduced[..., None], r - self.scaled
        # A partner that lies wholly inside the atom has equal limits, and adds nothing.
        near, far = gap.abs().clamp(min=own), (r + self.scaled).clamp(min=own)
        lower, upper = near.reciprocal(), far.reciprocal()
        shell, ratio = lower - upper, (self.scaled * inverse).square()
        squares, logarithm = shell * (upper + lower), torch.log(upper * near) * inverse
        terms = torch.addcmul(shell.add(logarithm, alpha=0.5), squares * r, ratio - 1, value=0.25)
        slope: Tensor | float = 0.0
        if with_slope:
            slope = torch.addcmul(squares * (1 + ratio), logarithm, inverse, value=2) * -0.125
        # Only OpenMM's built-in force corrects for an atom that lies inside its partner.
        if self.engulfs:
            terms = terms + torch.where(gap < -own, 2 * (1 / own - lower), 0.0)
        elif with_slope:
            slope = slope + torch.where(gap < -own, lower.square(), 0.0)
        if self.has_neck:
            off = r - self.neck_place
            width = 1 + 100 * off**2 + 3e5 * off.square() ** 3
            neck = self.neck_height / width * (r <= self.neck_reach)
            terms = terms + 2 * neck
            if with_slope:
                slope = slope - neck / width * off * (200 + 1.8e6 * off.square().square())
        return 0.5 * terms.sum(1), slope

    def _inverse_radii(self, integral: Tensor) -> tuple[Tensor, Tensor | float]:
        """The inverse radii, and minus their derivatives in the integrals."""
        slope: Tensor | float = 1.0
        if self.shape is not None:
            psi, radius = integral * self.reduced, self.reduced + self.offset
            alpha, beta, gamma = self.shape.unbind()
            tanh = torch.tanh(psi * (alpha - psi * (beta - psi * gamma)))
            inner = alpha - psi * (2 * beta - 3 * psi * gamma)
            integral, slope = tanh / radius, (1 - tanh**2) * inner * self.reduced / radius
        return self.reduced.reciprocal() - integral, slope
