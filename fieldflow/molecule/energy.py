"""An OpenMM System as one batched, differentiable energy."""

from collections.abc import Callable
from typing import Any

import openmm
import torch
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.molecule.bonded import (
    CorrectionMaps,
    Harmonic,
    PeriodicTorsions,
    RyckaertBellemans,
)
from fieldflow.molecule.bridge import OpenMMTerm
from fieldflow.molecule.pairs import Nonbonded, PairEnergy, PairTerm
from fieldflow.molecule.solvent import GeneralizedBorn

READERS: dict[type, Callable[[Any], nn.Module]] = {
    openmm.HarmonicBondForce: Harmonic,
    openmm.HarmonicAngleForce: Harmonic,
    openmm.PeriodicTorsionForce: PeriodicTorsions,
    openmm.RBTorsionForce: RyckaertBellemans,
    openmm.CMAPTorsionForce: CorrectionMaps,
    openmm.NonbondedForce: Nonbonded,
    openmm.GBSAOBCForce: GeneralizedBorn,
    openmm.CustomGBForce: GeneralizedBorn,
}
WITHOUT_ENERGY = (openmm.CMMotionRemover, openmm.AndersenThermostat)


class Energy(nn.Module):
    """Positions (atoms, 3, batch) in nm -> potential energy (batch,) in kJ/mol, in float64.

    A force is read into a torch term if that term gives OpenMM's energies and forces on the
    `probes`, a batch of perturbed geometries. OpenMM itself evaluates every other force.
    """

    def __init__(self, system: openmm.System, probes: Tensor) -> None:
        super().__init__()
        atoms = system.getNumParticles()
        forces = [force for force in system.getForces() if not isinstance(force, WITHOUT_ENERGY)]
        terms = [_read(force, probes) for force in forces]
        pair_terms = [term for term in terms if isinstance(term, PairTerm)]
        self.terms = nn.ModuleList(term for term in terms if term and term not in pair_terms)
        if pair_terms:
            self.terms.append(PairEnergy(pair_terms, atoms))
        left = [force for force, term in zip(forces, terms, strict=True) if term is None]
        self.bridged = [type(force).__name__ for force in left]
        if left:
            self.terms.append(OpenMMTerm(left, atoms))
            _require_invariance(self.terms[-1], probes, self.bridged)

    def forward(self, positions: Tensor) -> Tensor:
        zero = positions.new_zeros(positions.shape[-1], dtype=torch.float64)
        return sum((term(positions) for term in self.terms), zero)


def _read(force: openmm.Force, probes: Tensor) -> nn.Module | None:
    try:
        term = READERS[type(force)](force)
    except (KeyError, IndexError, openmm.OpenMMException):
        return None  # another kind of force, or a CustomGBForce of the user's own
    positions = probes.clone().requires_grad_()
    ours = (PairEnergy([term], len(probes)) if isinstance(term, PairTerm) else term)(positions)
    theirs = OpenMMTerm([force], len(probes))(positions)
    forces = [torch.autograd.grad(energy.sum(), positions)[0] for energy in (ours, theirs)]
    agrees = ours.allclose(theirs, 1e-7, 1e-5) and forces[0].allclose(forces[1], 1e-5, 1e-3)
    return term if agrees else None


def _require_invariance(term: nn.Module, probes: Tensor, names: list[str]) -> None:
    moved = probes.roll(1, dims=1) + 0.37  # a third of a turn about the diagonal, and a shift
    if not term(moved).allclose(term(probes), 1e-6, 1e-4):
        raise InputError(
            f"the energy changes when the molecule is moved or turned, through one of "
            f"{', '.join(names)}. Remove position restraints and external fields"
        )
