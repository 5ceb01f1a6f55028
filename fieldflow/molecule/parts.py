"""A molecule's mechanics, as the parts of a `System`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.flow import Bijection, Flow
from fieldflow.core.observables import States, nowhere
from fieldflow.core.system import Explorer, FlowRecipe, Folding, Kernels, Patience
from fieldflow.core.target import Target
from fieldflow.flows.affine import Whitening
from fieldflow.kernels.ladder import SPACING
from fieldflow.molecule.dynamics import Dynamics
from fieldflow.molecule.exploration import explore
from fieldflow.molecule.first_flow import first_flow
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.minima import HOPPERS, Minima, lowest_minima
from fieldflow.molecule.parameters import with_autograd
from fieldflow.molecule.poses import NearPose, relaxed_pose
from fieldflow.molecule.rings import smallest_rings
from fieldflow.molecule.scope import refuse
from fieldflow.molecule.seeds import Folds, NearestForm, Seeds, ring_seeds, with_images
from fieldflow.molecule.skeleton import labellings
from fieldflow.molecule.symmetry import mirror_labels, mirrored

RARE_STATES_SHARE = 0.25  # of the flow's draws, for all rare states together
SECTORS, SECTOR_SHARE = 6, 0.09  # the share is divided among the torsions
LOW_TURN, POSE_TURN = 3, 11  # one walker in so many starts in a low minimum, and in the pose
FEW_BONDS = 2
# Conformers are common ones, which an ESS near 0.3 serves: 100 steps cost as much as 1e5 draws.
FOR_CONFORMERS = Patience(0.2, needs_light_tail=False, cooling_steps=100, closing_steps=250)
FOR_STATES = Patience(cooling_steps=150)
FOR_FOLDS = Patience(good_enough=0.05, closing_steps=150)
FOLDING_BONDS = 8  # that turn, without those of methyls. A capped peptide has two for each residue
MACROCYCLE = 9  # atoms. Such a ring has more forms than the flow can hold
MELTING = 2.25  # times the temperature, at which folds are gone


@dataclass(frozen=True)
class InternalSpace(Space):
    """Internal coordinates -> positions (batch, atoms, 3) in nm."""

    mechanics: Mechanics

    @property
    def dim(self) -> int:
        return math.prod(self.shape) - 6

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        coordinates = self.mechanics.like(points).coordinates
        return self.configurations(points), coordinates.log_jacobian(points)

    def configurations(self, points: Tensor) -> Tensor:
        mechanics = self.mechanics.like(points)
        return mechanics.to_listed(mechanics.coordinates(points))

    def points(self, configurations: Tensor) -> Tensor:
        mechanics = self.mechanics.like(configurations)
        return mechanics.coordinates.inverse(mechanics.from_listed(configurations))


def ensemble(mechanics: Mechanics, atoms: int, misreadings: list[str]) -> Ensemble:
    def potential(configurations: Tensor) -> Tensor:
        refuse(misreadings)
        own = mechanics.like(configurations)
        return own.reduced_energy(own.from_listed(configurations))

    space = InternalSpace((atoms, 3), mechanics)
    return Ensemble(space, (potential,), traceable=not mechanics.energy.bridged)


@dataclass
class Forms:
    """The molecule's ring forms, symmetries and pose. Each is found on first use."""

    mechanics: Mechanics
    pose_file: Path | None = None

    @cached_property
    def labellings(self) -> Tensor | None:
        return labellings(self.mechanics.graph, self.mechanics.stereo, self.mechanics.relaxed)

    @cached_property
    @with_autograd
    def pose(self) -> Tensor | None:
        return relaxed_pose(self.pose_file, self.mechanics) if self.pose_file else None

    @cached_property
    @with_autograd
    def lowest(self) -> Tensor | None:
        """Positions at the lowest minima. None where heat or replica exchange finds them."""
        mechanics, coordinates = self.mechanics, self.mechanics.coordinates
        is_sought = FEW_BONDS < _turning_bonds(mechanics) < FOLDING_BONDS
        if not is_sought or self.labellings is None or mechanics.energy.bridged:
            return None
        target = ensemble(mechanics, len(mechanics.graph), []).log_prob
        points = self.explored(
            mechanics, target, nowhere, HOPPERS, torch.Generator().manual_seed(0)
        )
        minima = Minima(mechanics, self.labellings, self.mirror_labels)
        return lowest_minima(minima, points.to(coordinates.reference))

    def images(self, mechanics: Mechanics, points: Tensor) -> dict[str, Tensor]:
        """`mechanics` may have its ranges whole turns away from those that found the forms."""
        labels = self.mirror_labels
        return {"mirror symmetry": mirrored(mechanics, labels, points)} if labels else {}

    def explored(
        self,
        mechanics: Mechanics,
        target: Target,
        in_states: Callable[[Tensor], Tensor],
        count: int,
        generator: torch.Generator,
    ) -> Tensor:
        coordinates = mechanics.coordinates
        points = coordinates.reference.to(generator.device, torch.float32).repeat(count, 1)
        whitening = preconditioner(mechanics).to(points)
        seeds = self.seeds and with_images(self.seeds, coordinates, partial(self.images, mechanics))
        return explore(target, in_states, coordinates, whitening, points, seeds, generator)

    @cached_property
    def near_pose(self) -> NearPose | None:
        if self.pose is None or self.labellings is None:
            return None
        return NearPose(self.mechanics, self.labellings, self.pose)

    @cached_property
    @with_autograd
    def seeds(self) -> Seeds | None:
        return ring_seeds(self.mechanics)

    @property
    def folds(self) -> list[Folds]:
        return self.seeds.folds if self.seeds else []

    @cached_property
    @with_autograd
    def mirror_labels(self) -> list[int] | None:
        given = torch.zeros(1, len(self.mechanics.scales))
        return mirror_labels(self.mechanics, lambda: self.seeds.offsets if self.seeds else given)

    @cached_property
    def nearest(self) -> list[NearestForm]:
        return [NearestForm(site, self.mechanics.coordinates.reference) for site in self.folds]

    def contain(self, points: Tensor) -> Tensor:
        """Whether each form of each ring is the nearest one, and whether the pose is near."""
        sites = [site.like(points)(points) for site in self.nearest]
        if self.near_pose:
            sites.append(
                self.near_pose.like(points)(self.mechanics.like(points).coordinates(points))
            )
        return torch.cat([nowhere(points), *sites], 1)


def preconditioner(mechanics: Mechanics) -> Bijection:
    return Whitening.of(mechanics.coordinates.reference, mechanics.scales)


def kernels(mechanics: Mechanics, ensemble: Ensemble) -> Kernels:
    """Dynamics lacks any force that is left to OpenMM, and would then be rejected too often."""
    whitening = partial(preconditioner, mechanics)
    if mechanics.energy.bridged:
        return Kernels(whitening)
    own = {"dynamics": Dynamics(ensemble.log_prob, mechanics=mechanics)}
    return Kernels(whitening, lambda _: own, lambda on: "dynamics" if on.type == "cpu" else "hmc")


def explorer(mechanics: Mechanics, forms: Forms, states: States) -> Explorer:
    @with_autograd
    def starting_points(target: Target, count: int, generator: torch.Generator) -> Tensor:
        points = forms.explored(mechanics, target, states.contain, count, generator)
        if forms.lowest is not None:
            rows, low = (
                points[LOW_TURN - 1 :: LOW_TURN],
                mechanics.coordinates.inverse(forms.lowest),
            )
            rows.copy_(low[torch.arange(len(rows)) % len(low)].to(points))
        if forms.pose is not None:
            points[POSE_TURN - 1 :: POSE_TURN] = mechanics.coordinates.inverse(forms.pose).to(
                points
            )
        return points

    return Explorer(starting_points, partial(forms.images, mechanics), folding=folding(mechanics))


def _turning_bonds(mechanics: Mechanics) -> int:
    return sum(column < mechanics.coordinates.chained for column in mechanics.coordinates.turning)


def folding(mechanics: Mechanics) -> Folding | None:
    """The rungs are spaced for a harmonic energy, whose spread is sqrt(dim / 2) kT."""
    coordinates = mechanics.coordinates
    if _turning_bonds(mechanics) < FOLDING_BONDS:
        return None
    gaps = math.ceil(math.log(MELTING) * math.sqrt(len(coordinates.reference) / 2) / SPACING)
    ladder = tuple(MELTING ** (rung / gaps) for rung in range(gaps + 1))
    return Folding(ladder, coordinates.reference)


def recipe(mechanics: Mechanics, forms: Forms, states: States) -> FlowRecipe:
    torsions = mechanics.coordinates.chained

    @with_autograd
    def build(points: Tensor) -> Flow:
        return first_flow(mechanics, forms.folds, points.double().cpu())

    def sectors(points: Tensor) -> Tensor:
        sector = (SECTORS * (points[:, :torsions, None] / (2 * math.pi))).floor() % SECTORS
        return (sector == torch.arange(SECTORS, device=points.device)).flatten(1)

    folds = folding(mechanics)
    is_survey = not (states.names or folds)
    patience = FOR_FOLDS if folds else FOR_CONFORMERS if is_survey else FOR_STATES
    return FlowRecipe(
        build,
        stored_numbers=100,
        compiles=False,  # torsion by torsion, its graph takes minutes to compile
        walkers=128,
        hottest=1.5 if is_survey else 3.0,
        patience=patience,
        is_hopeless=any(len(ring) >= MACROCYCLE for ring in smallest_rings(mechanics.graph)),
        setup_evaluations=mechanics.evaluations,
        rare_share=RARE_STATES_SHARE / max(1, len(states.names) - 1),
        regions=sectors,
        region_share=SECTOR_SHARE / max(4, torsions),
        basins=forms.contain,
    )


def named_states(mechanics: Mechanics, names: tuple[str, ...]) -> States:
    def contain(points: Tensor) -> Tensor:
        own = mechanics.like(points)
        return own.variables.in_states(own.variables(own.coordinates(points)))

    def from_observables(measured: Mapping[str, Tensor]) -> Tensor:
        values = torch.stack([measured[name] for name in mechanics.variables.names])
        return mechanics.like(values).variables.in_states(values)

    return States(names, contain, from_observables) if names else States()
