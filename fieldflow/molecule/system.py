"""A molecule as a system that the engine can train on and sample."""

import copy
import math
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import openmm
import torch
from openmm import app
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    ValidationInfo,
    model_validator,
)
from torch import Tensor, nn

from fieldflow.core.flow import Bijection, Flow
from fieldflow.core.options import File, Name, OneOrMore, Options, Positive, Real, located
from fieldflow.core.runtime import reuse_freed_memory
from fieldflow.core.speedups import compiled
from fieldflow.core.system import Derived, System, TrainingStyle, mean_of
from fieldflow.core.target import Target
from fieldflow.flows.affine import Whitening
from fieldflow.molecule.description import describe
from fieldflow.molecule.exploration import explore
from fieldflow.molecule.first_flow import first_flow
from fieldflow.molecule.includes import refuse_code, with_includes
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.misread.systems import misreadings
from fieldflow.molecule.models import from_force_field, from_topology
from fieldflow.molecule.parameters import plain
from fieldflow.molecule.scope import Model, refuse
from fieldflow.molecule.seeds import Folds, NearestForm, Seeds, ring_seeds, with_images
from fieldflow.molecule.symmetry import mirror_labels, mirrored

GAS_CONSTANT = 0.00831446261815324  # kJ / (mol K)
KJ_PER_KCAL = 4.184
RARE_STATES_SHARE = 0.25  # of the flow's draws, for all rare states together
SECTORS, SECTOR_SHARE = 6, 0.09  # the share is divided among the torsions
CACHED_PAIRS = 2**18  # pairs times geometries in one pass on a CPU

# Set-up needs forces, and what it keeps is differentiated later. This undoes a caller's
# `inference_mode`, and `no_grad` too.
with_autograd = torch.inference_mode(False)


def _local_or_built_in(name: str | Path, info: ValidationInfo) -> str:
    if (path := located(Path(name), info)).is_file():
        return str(_free_of_code(path, info))
    # OpenMM would look in the working directory, and the run folder would then lack the file.
    if Path(name).is_file() or ".." in Path(name).parts:
        raise ValueError(f"there is no file {path}. Paths are relative to the file that names them")
    return str(name)


def _free_of_code(path: Path, info: ValidationInfo) -> Path:
    if path.is_file() and not (info.context or {}).get("trusted", True):
        refuse_code(path)
    return path


def _topology(path: Path, info: ValidationInfo) -> Path:
    return _free_of_code(path, info) if path.suffix.lower() == ".xml" else path


Solvent = Annotated[
    Literal["vacuum", "hct", "obc1", "obc2", "gbn2"],
    BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
]


class Variable(Options):
    """A distance, an angle or a dihedral, by one MDTraj selection for each atom."""

    distance: tuple[str, str] | None = None
    angle: tuple[str, str, str] | None = None
    dihedral: tuple[str, str, str, str] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.distance, self.angle, self.dihedral].count(None) != 2:
            raise ValueError("give exactly one of distance, angle and dihedral")
        return self

    @property
    def selections(self) -> tuple[str, ...]:
        return self.distance or self.angle or self.dihedral or ()


class Molecule(Options, System):
    """One molecule at a temperature in kelvin, from files or from OpenMM objects.

    Points are internal coordinates. Users' observables see positions (batch, atoms, 3) in nm.
    """

    stored_numbers: ClassVar = 100
    has_light_tails: ClassVar = True

    kind: Literal["molecule"] = "molecule"
    structure: File | None = None
    force_field: Annotated[
        tuple[Annotated[str | Path, AfterValidator(_local_or_built_in)], ...], OneOrMore
    ] = ()
    topology: Annotated[File, AfterValidator(_topology)] | None = None
    parameters: Annotated[tuple[File, ...], OneOrMore] = ()
    implicit_solvent: Solvent | None = None
    temperature: Positive
    variables: dict[Name, Variable] = Field(default_factory=dict)
    states: dict[Name, Annotated[dict[str, tuple[Real, Real]], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    free_amides: Annotated[bool | tuple[str, ...], OneOrMore] = False
    given: InstanceOf[Model] | None = Field(default=None, exclude=True, repr=False)

    @classmethod
    def from_openmm(
        cls, system: openmm.System, topology: app.Topology, positions: Any, **options: Any
    ) -> Self:
        """From OpenMM objects, with positions in nm unless they carry units.

        The options are the fields `temperature`, `states`, `variables` and `free_amides`.
        """
        array = np.array(plain(positions), dtype=float)
        return cls(given=Model(system, topology, array), **options)

    @model_validator(mode="after")
    def _load(self) -> Self:
        reuse_freed_memory()
        _ = self.mechanics, self._misreadings
        return self

    @cached_property
    def model(self) -> Model:
        if self.given is not None:
            return self.given
        if self.structure is None:
            raise ValueError("structure is required")
        if bool(self.force_field) == bool(self.topology):
            raise ValueError("give either force_field or topology")
        if self.topology is None:
            if self.implicit_solvent or self.parameters:
                raise ValueError(
                    "implicit_solvent and parameters go with a topology. With force_field, "
                    "list the solvent's file there, such as implicit/obc1.xml"
                )
            return from_force_field(self.structure, list(map(str, self.force_field)))
        parameters = list(map(str, self.parameters))
        return from_topology(self.structure, self.topology, parameters, self.implicit_solvent)

    @cached_property
    @with_autograd
    def mechanics(self) -> Mechanics:
        selections = {name: variable.selections for name, variable in self.variables.items()}
        return Mechanics(self.model, self.kt, selections, self.states, self.free_amides)

    @cached_property
    def _misreadings(self) -> list[str]:
        return misreadings(self.model)

    def prepare(self) -> None:
        """Misread input is refused here and not on loading, so that stored runs still open."""
        refuse(self._misreadings)

    @cached_property
    @with_autograd
    def _mirror_labels(self) -> list[int] | None:
        given = torch.zeros(1, self.dim)
        return mirror_labels(self.mechanics, lambda: self._seeds.offsets if self._seeds else given)

    @cached_property
    @with_autograd
    def _seeds(self) -> Seeds | None:
        return ring_seeds(self.model.system, self.mechanics)

    @property
    def _folds(self) -> list[Folds]:
        return self._seeds.folds if self._seeds else []

    @cached_property
    def _copies(self) -> dict[tuple[torch.device, torch.dtype], Mechanics]:
        return {}

    def __getstate__(self) -> dict[Any, Any]:
        """Without the copies, for another process may not have their devices."""
        return super().__getstate__() | {"__dict__": vars(self) | {"_copies": {}}}

    def _like(self, points: Tensor) -> Mechanics:
        key = (points.device, points.dtype)
        if key not in self._copies:
            self._copies[key] = self._converted(*key)
        return self._copies[key]

    @with_autograd
    def _converted(self, device: torch.device, dtype: torch.dtype) -> Mechanics:
        return copy.deepcopy(self.mechanics).to(device, dtype)

    @property
    def kt(self) -> float:
        """In kJ/mol."""
        return GAS_CONSTANT * self.temperature

    @property
    def configuration_shape(self) -> tuple[int, ...]:
        return (len(self.model.positions), 3)

    @property
    def dim(self) -> int:
        return 3 * len(self.model.positions) - 6

    def configurations(self, points: Tensor) -> Tensor:
        mechanics = self._like(points)
        return mechanics.to_listed(mechanics.coordinates(points))

    def points(self, configurations: Tensor) -> Tensor:
        mechanics = self._like(configurations)
        return mechanics.coordinates.inverse(mechanics.from_listed(configurations))

    def energy(self, positions: Tensor, compile: bool = False) -> Tensor:
        """The potential energy in kJ/mol of positions (batch, atoms, 3) in nm. Differentiable.

        Compiling takes some seconds for each new batch size, and is then several times faster.
        """
        self.prepare()
        mechanics = self._like(positions)
        energy = compiled(mechanics.energy.forward, compile)
        parts = self._in_parts(positions, fused=compile)
        return torch.cat([energy(mechanics.from_listed(part)) for part in parts])

    def log_prob(self, points: Tensor) -> Tensor:
        self.prepare()
        if torch.compiler.is_compiling():
            return self._like(points)(points)  # a loop over parts would be unrolled
        return torch.cat([self._like(points)(part) for part in self._in_parts(points)])

    def _in_parts(self, batch: Tensor, fused: bool = False) -> tuple[Tensor, ...]:
        """Parts whose pair tables fit in a CPU's cache, or in a GPU's memory."""
        pairs = CACHED_PAIRS * (4 if fused else 1) if batch.device.type == "cpu" else 2**27
        return batch.split(2 ** max(4, int(math.log2(pairs / len(self.model.positions) ** 2))))

    def preconditioner(self) -> Bijection:
        return Whitening.of(self.mechanics.coordinates.reference, self.mechanics.scales)

    def align_with(self, module: nn.Module) -> None:
        for layer in module.modules():
            if isinstance(layer, Whitening) and len(layer.centre) == self.dim:
                for mechanics in (self.mechanics, *self._copies.values()):
                    mechanics.coordinates.align_with(layer.centre)

    @with_autograd
    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        coordinates = self.mechanics.coordinates
        points = coordinates.reference.to(generator.device, torch.float32).repeat(count, 1)
        preconditioner = self.preconditioner().to(points)
        seeds = self._seeds and with_images(self._seeds, coordinates, self.images)
        return explore(
            target, self.in_states, coordinates, preconditioner, points, seeds, generator
        )

    def images(self, points: Tensor) -> dict[str, Tensor]:
        labels = self._mirror_labels
        return {"mirror symmetry": mirrored(self.mechanics, labels, points)} if labels else {}

    @with_autograd
    def build_flow(self, points: Tensor) -> Flow:
        return first_flow(self.mechanics, self._folds, points.double().cpu())

    @property
    def training_style(self) -> TrainingStyle:
        return TrainingStyle(
            walkers=128,
            rare_share=RARE_STATES_SHARE / max(1, len(self.states) - 1),
            region_share=SECTOR_SHARE / max(4, self.mechanics.coordinates.chained),
            hottest=3.0,
            compiles_flow=False,  # torsion by torsion, its graph takes minutes to compile
            setup_evaluations=self.mechanics.evaluations,
        )

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self.states)

    def in_states(self, points: Tensor) -> Tensor:
        if not self.states:
            return points.new_zeros(len(points), 0, dtype=torch.bool)
        mechanics = self._like(points)
        return mechanics.variables.in_states(mechanics.variables(mechanics.coordinates(points)))

    def in_regions(self, points: Tensor) -> Tensor:
        """Sectors of each soft torsion."""
        turns = points[:, : self.mechanics.coordinates.chained, None] / (2 * math.pi)
        sector = (SECTORS * turns).floor() % SECTORS
        return (sector == torch.arange(SECTORS, device=points.device)).flatten(1)

    def forms_like(self, points: Tensor) -> list[nn.Module]:
        reference, folds = self.mechanics.coordinates.reference, self._folds
        return [NearestForm(site, reference).to(points.device, points.dtype) for site in folds]

    def observe(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        return self.observe_with_states(points, log_prob)[0]

    def observe_with_states(
        self, points: Tensor, log_prob: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        mechanics = self._like(points)
        values = mechanics.variables(mechanics.coordinates(points))
        energy = self.kt * (mechanics.coordinates.log_jacobian(points) - log_prob)
        named = dict(zip(mechanics.variables.names, values, strict=True))
        return {"energy": energy} | named, mechanics.variables.in_states(values)

    @property
    def reported(self) -> dict[str, Derived]:
        def delta_f(state: str, unit: float) -> Derived:
            populations = (f"population.{state}", f"population.{self.state_names[0]}")
            return Derived(lambda p, first: unit * math.log(first / p), populations)

        units = {"kj_mol": self.kt, "kcal_mol": self.kt / KJ_PER_KCAL}
        return {
            **{
                f"delta_f_{name}.{state}": delta_f(state, unit)
                for state in self.state_names[1:]
                for name, unit in units.items()
            },
            **{f"population.{state}": mean_of(f"population.{state}") for state in self.states},
            "energy": mean_of("energy"),
        }

    @property
    def angles(self) -> dict[str, tuple[float, float]]:
        return dict.fromkeys(self.mechanics.variables.periodic, (-180.0, 180.0))

    @property
    def surfaces(self) -> tuple[tuple[str, ...], ...]:
        """Profiles of the backbone, side chains and any torsion in a state; Ramachandran plots."""
        torsions = self.mechanics.torsions
        used = {name for intervals in self.states.values() for name in intervals}
        pairs = [(phi, phi.replace("phi", "psi")) for phi in torsions if phi.startswith("phi_")]
        singles = [
            (n,) for n in torsions if n in used or not pairs or n[:3] in ("phi", "psi", "chi")
        ]
        return (*singles, *(pair for pair in pairs if pair[1] in torsions))

    @property
    def traceable(self) -> bool:
        return not self.mechanics.energy.bridged

    def input_files(self) -> list[Path]:
        local = [path for name in self.force_field if (path := Path(name)).is_absolute()]
        named = [self.structure, self.topology, *self.parameters, *local]
        return with_includes(path for path in named if path)

    def describe(self) -> dict[str, str]:
        states = "; ".join(
            f"{state}: " + ", ".join(f"{n} in [{a:g}, {b:g})" for n, (a, b) in intervals.items())
            for state, intervals in self.states.items()
        )
        return describe(self.model, self.mechanics) | {
            "temperature": f"{self.temperature:g} K (kT = {self.kt:.4f} kJ/mol)",
            "states": states or "none",
        }
