"""A model's energy, coordinates and named variables, as one module of tensors."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.indexing import take
from fieldflow.core.target import value_and_gradient
from fieldflow.molecule.bridge import OpenMMTerm
from fieldflow.molecule.chemistry import double_bonds_of
from fieldflow.molecule.coordinates import Coordinates
from fieldflow.molecule.energy import Energy
from fieldflow.molecule.minimiser import Minimised, minimised
from fieldflow.molecule.parameters import OnDevices, constant, with_autograd
from fieldflow.molecule.scope import Model, bond_graph, label
from fieldflow.molecule.skeleton import shape_dihedrals
from fieldflow.molecule.stereo import (
    Stereochemistry,
    amides,
    double_bonds,
    open_bonds,
    stereocentres,
)
from fieldflow.molecule.tree import TORSION, Tree
from fieldflow.molecule.variables import Atoms, States, Variables, named_torsions, ring_variables

PROBES = 6
WIDEST_SOFT_STEP = 0.25  # radians
SMALLEST_CURVATURE = 10.0  # in kT, for a stiff coordinate


class Mechanics(OnDevices):
    """Everything about a molecule that does not depend on how it is sampled. Built in float64."""

    def __init__(
        self,
        model: Model,
        kt: float,
        variables: Mapping[str, Callable[[Model, str], Atoms | nn.Module]],
        states: States,
        freed: bool | Collection[str] | None,
    ) -> None:
        super().__init__()
        self.kt, self.evaluations = kt, 0
        self.graph = graph = bond_graph(model)
        self.order = constant(torch.tensor(model.listing.order))
        self.is_regrouped = model.regrouped_from is not None
        tree, given = Tree(graph), torch.tensor(model.positions)[..., None]
        self.torsions = named_torsions(model, graph)
        self.energy = Energy(model.system, _probes(tree, given, open_bonds(graph)))
        self.given_energy = self.energy(given).item()

        relaxed = self._relax(given)
        self.relaxed = constant(relaxed)
        own = self.torsions | ring_variables(model, graph, relaxed, self.torsions)
        self.shape_dihedrals = shape_dihedrals(graph, relaxed, own)
        for name in variables.keys() & {"energy", *Variables(own, {}).names}:
            raise InputError(f"variables.{name}: that name is taken. Choose another")
        own |= {name: on(model, f"variables.{name}") for name, on in variables.items()}
        self.variables = Variables(own, states)
        rigid = self._rigid_bonds(model, tree, relaxed, freed)
        self.stereo = Stereochemistry(graph, relaxed, [(min(b), max(b)) for b in rigid])
        self.stereocentres = stereocentres(graph, self.stereo.centres)
        self._require_same_stereochemistry(model, given)
        self.coordinates = Coordinates(graph, tree, relaxed, rigid)
        self.hessian = self._hessian()
        self.scales = self._scales()

    def reduced_energy(self, positions: Tensor) -> Tensor:
        """U / kT. A clash or another stereoisomer gives infinity, never NaN."""
        energy = self.energy(positions, in_loops=True) / self.kt
        return torch.where(self.stereo(positions) & energy.isfinite(), energy, math.inf)

    @with_autograd
    def minimised(self, positions: Tensor) -> Minimised:
        return minimised(lambda _, x: self.energy(x, in_loops=True), self.graph, positions)

    def is_possible(self, points: Tensor) -> Tensor:
        positions = self.coordinates(points)
        total = self.energy(positions) + self.coordinates.log_jacobian(points)
        return self.stereo(positions) & total.isfinite()

    @with_autograd
    def about(self, centre: Tensor) -> Self:
        """These mechanics, or a copy whose stiff torsions' ranges lie about that point."""
        if not (turns := self.coordinates.turns_towards(centre)).any():
            return self
        moved = copy.deepcopy(self)
        moved.coordinates = self.coordinates.shifted(turns)
        return moved

    def from_listed(self, configurations: Tensor) -> Tensor:
        """(batch, atoms, 3) as users count atoms -> (atoms, 3, batch) in the model's order."""
        positions = configurations.permute(1, 2, 0)
        if not self.is_regrouped:
            return positions.contiguous()
        return positions.new_empty(positions.shape).index_copy(0, self.order, positions)

    def to_listed(self, positions: Tensor) -> Tensor:
        return (take(positions, self.order) if self.is_regrouped else positions).permute(2, 0, 1)

    def gradients(self, points: Tensor, in_loops: bool = False) -> Tensor:
        """Of the energy, with respect to the coordinates."""
        parts = (
            value_and_gradient(lambda x: self.energy(self.coordinates(x), in_loops), part)[1]
            for part in points.split(256 if in_loops else 32)
        )
        return torch.cat(list(parts))

    def _counted_energy(self, positions: Tensor) -> Tensor:
        self.evaluations += positions.shape[-1]
        return self.energy(positions)

    def _relax(self, given: Tensor) -> Tensor:
        """The nearest minimum of the energy."""

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            positions = torch.tensor(flat).view_as(given) / 100
            energy, gradient = value_and_gradient(self._counted_energy, positions)
            return energy.item(), gradient.flatten().numpy() / 100

        if not math.isfinite(self.given_energy):
            raise InputError(
                "the structure's energy is not finite: two atoms are in the same place"
            )
        # In hundredths of a nm, the first trial step cannot tear the molecule. The noise takes
        # atoms off straight lines and saddle points.
        start = 100 * given.flatten().numpy()
        start += np.random.default_rng(0).normal(0, 0.05, len(start))
        found = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxfun": 150})
        return torch.tensor(found.x).view_as(given) / 100

    def _rigid_bonds(
        self, model: Model, tree: Tree, relaxed: Tensor, freed: bool | Collection[str] | None
    ) -> set[frozenset[int]]:
        """Where bond orders are known, amides turn by default, as all single bonds do."""
        graph = self.graph
        if model.chemistry:
            rigid = double_bonds_of(model.chemistry)
            if freed in (None, True):
                return set(map(frozenset, rigid))
        else:
            forces = [f for f in model.system.getForces() if "Torsion" in type(f).__name__]
            rigid = double_bonds(graph, tree, relaxed, OpenMMTerm(forces, len(graph)))
        return set(map(frozenset, [*rigid, *amides(graph)])) - self._freed(freed or False)

    def _freed(self, freed: bool | Collection[str]) -> set[frozenset[int]]:
        turnable = set(map(frozenset, open_bonds(self.graph)))
        if isinstance(freed, bool):
            bonds = set(map(frozenset, amides(self.graph))) if freed else set()
        elif unknown := [name for name in freed if name not in self.torsions]:
            raise InputError(f"free_amides: {unknown[0]} is not one of {', '.join(self.torsions)}")
        else:
            bonds = {frozenset(self.torsions[name][1:3]) for name in freed}
        if bonds - turnable:
            raise InputError("free_amides: an amide in a ring cannot be freed. Name the others")
        return bonds

    def _require_same_stereochemistry(self, model: Model, given: Tensor) -> None:
        changed = (self.stereo.signs(given) != self.stereo.reference)[:, 0].tolist()
        places = [site[0] for site in self.stereo.sites]
        for index, (atom, flipped) in enumerate(zip(places, changed, strict=True)):
            if flipped and (index >= len(self.stereo.centres) or atom in self.stereocentres):
                raise InputError(
                    f"the stereochemistry at {label(list(model.topology.atoms())[atom])} changes "
                    "when the structure relaxes. Give a structure with a sound geometry there"
                )

    def _hessian(self) -> Tensor:
        """At the reference, in kT."""
        reference = self.coordinates.reference
        steps = 1e-4 * torch.eye(len(reference), dtype=torch.float64)
        self.evaluations += 2 * len(steps)
        change = self.gradients(reference + steps) - self.gradients(reference - steps)
        return change / (2e-4 * self.kt)

    def _scales(self) -> Tensor:
        """The inverse square root of the Hessian, with no terms between soft and stiff."""
        soft = self.coordinates.soft
        widths = self.hessian.diag()[:soft].clamp(min=WIDEST_SOFT_STEP**-2).rsqrt()
        return torch.block_diag(widths.diag(), stiff_scales(self.hessian[soft:, soft:]))


def stiff_scales(hessian: Tensor) -> Tensor:
    curvature, axes = torch.linalg.eigh(hessian)
    return axes * curvature.clamp(min=SMALLEST_CURVATURE).rsqrt() @ axes.T


def _probes(tree: Tree, given: Tensor, bonds: list[tuple[int, int]]) -> Tensor:
    """Geometries near the given one, half of them with their open bonds turned at random."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(len(given), 3, PROBES, generator=generator, dtype=torch.float64)
    values = tree.measure(given + 0.004 * noise)
    for bond in bonds:
        turns = torch.rand(PROBES // 2, generator=generator)
        values[TORSION, tree.beyond(bond), ::2] += 2 * math.pi * turns
    return tree(values)
