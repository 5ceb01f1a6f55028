"""An OpenMM System as one batched, differentiable energy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import openmm
import torch
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.target import value_and_gradient, with_gradient
from fieldflow.molecule.bonded import CorrectionMaps, Harmonic, Impropers, Torsions
from fieldflow.molecule.bridge import OpenMMTerm
from fieldflow.molecule.mmff_terms import BOND_FORCES, read_mmff
from fieldflow.molecule.pairs import Nonbonded, PairEnergy, PairTerm
from fieldflow.molecule.parameters import with_autograd
from fieldflow.molecule.solvent import GeneralizedBorn
from fieldflow.molecule.tables import tables_of

READERS: dict[type, Callable[[Any], nn.Module]] = {
    openmm.HarmonicBondForce: Harmonic,
    openmm.HarmonicAngleForce: Harmonic,
    openmm.PeriodicTorsionForce: Torsions,
    openmm.RBTorsionForce: Torsions,
    openmm.CustomTorsionForce: Impropers,
    openmm.CMAPTorsionForce: CorrectionMaps,
    openmm.NonbondedForce: Nonbonded,
    openmm.GBSAOBCForce: GeneralizedBorn,
    openmm.CustomGBForce: GeneralizedBorn,
}
TOLERANCES = {torch.float64: 1.0, torch.float32: 1000.0}  # as factors on those in `_agree`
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
        self.bridge = OpenMMTerm(left, atoms) if left else None
        if self.bridge:
            _require_invariance(self.bridge, probes, self.bridged)
        read = OpenMMTerm([force for force in forces if force not in left], atoms)
        self.tables, self.probes = tables_of(self.terms, atoms), probes
        self.expected = value_and_gradient(read, probes)
        self.checked: dict[torch.dtype, bool] = {}

    def forward(self, positions: Tensor, in_loops: bool = False) -> Tensor:
        """`in_loops` asks for the compiled loops wherever they work. Set-up does without them."""
        if in_loops and self.has_loops_for(positions):
            total = _outside_graphs(self._by_loops)(positions)
        else:
            # The compiler would unroll a loop over parts.
            parts = [positions] if torch.compiler.is_compiling() else _in_parts(positions)
            total = torch.cat([self._by_torch(part) for part in parts])
        return total + self.bridge(positions) if self.bridge else total

    def has_loops_for(self, like: Tensor) -> bool:
        """They too must agree with OpenMM on the probes, which is checked for each precision."""
        if like.device.type != "cpu" or like.dtype not in TOLERANCES:
            return False
        if like.dtype not in self.checked:
            _outside_graphs(self._check_loops)(like.dtype)
        return self.checked[like.dtype]

    @with_autograd
    def _check_loops(self, dtype: torch.dtype) -> None:
        found = value_and_gradient(self._by_loops, self.probes.to(dtype))
        self.checked[dtype] = _agree(found, self.expected, TOLERANCES[dtype])

    def _by_torch(self, positions: Tensor) -> Tensor:
        zero = positions.new_zeros(positions.shape[-1], dtype=torch.float64)
        return sum((term(positions) for term in self.terms), zero)

    def _by_loops(self, positions: Tensor) -> Tensor:
        from fieldflow.molecule.compiled.calls import energy_and_gradient

        with_slope = positions.requires_grad and torch.is_grad_enabled()
        energy, gradient = energy_and_gradient(self.tables, positions, with_slope)
        return with_gradient(energy, positions, gradient) if with_slope else energy


def _outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _in_parts(positions: Tensor) -> Sequence[Tensor]:
    """Parts whose pair tables fit in a CPU's cache, or in a GPU's memory."""
    pairs = 2**18 if positions.device.type == "cpu" else 2**27
    size = 2 ** max(4, int(math.log2(pairs / len(positions) ** 2)))
    return [part.contiguous() for part in positions.split(size, 2)]


def _read(force: openmm.Force, probes: Tensor) -> nn.Module | None:
    try:
        is_custom = isinstance(force, BOND_FORCES)
        term = read_mmff(force, len(probes)) if is_custom else READERS[type(force)](force)
    except (KeyError, IndexError, openmm.OpenMMException):
        return None  # another kind of force, or a custom one of the user's own
    ours = PairEnergy([term], len(probes)) if isinstance(term, PairTerm) else term
    found, expected = (
        value_and_gradient(f, probes) for f in (ours, OpenMMTerm([force], len(probes)))
    )
    return term if _agree(found, expected, TOLERANCES[torch.float64]) else None


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor], factor: float) -> bool:
    (energy, gradient), size = found, expected[1].abs()
    if factor > 1:  # rounding in a clash spreads to all the forces of that geometry
        size = size.amax((0, 1)) / 100
    close = (gradient - expected[1]).abs() <= factor * (1e-3 + 1e-5 * size)
    return energy.allclose(expected[0], factor * 1e-7, factor * 1e-5) and bool(close.all())


def _require_invariance(term: nn.Module, probes: Tensor, names: list[str]) -> None:
    moved = probes.roll(1, dims=1) + 0.37  # a third of a turn about the diagonal, and a shift
    if not term(moved).allclose(term(probes), 1e-6, 1e-4):
        raise InputError(
            f"the energy changes when the molecule is moved or turned, through one of "
            f"{', '.join(names)}. Remove position restraints and external fields"
        )
