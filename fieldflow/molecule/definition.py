"""A molecule as users describe it."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import openmm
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

from fieldflow.core.basins import Finder
from fieldflow.core.options import File, Name, OneOrMore, Options, Positive, Real, located
from fieldflow.core.runtime import reuse_freed_memory
from fieldflow.core.speedups import compiled
from fieldflow.core.system import Comparison, Definition, Plan, System
from fieldflow.molecule import chemistry, parts
from fieldflow.molecule.conformers import conformer_finder
from fieldflow.molecule.description import describe
from fieldflow.molecule.includes import refuse_code, with_includes
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.misread.systems import misreadings
from fieldflow.molecule.models import MMFF, from_force_field, from_mmff, from_topology
from fieldflow.molecule.observables import KJ_PER_KCAL, observables
from fieldflow.molecule.parameters import plain, with_autograd
from fieldflow.molecule.scope import Model, refuse
from fieldflow.molecule.shapes import Gyration, Rmsd
from fieldflow.molecule.skeleton import MOST_LABELLINGS
from fieldflow.molecule.structures import Structure, read_structure, read_trajectory
from fieldflow.molecule.vacuum import in_vacuum
from fieldflow.molecule.variables import Atoms, select

GAS_CONSTANT = 0.00831446261815324  # kJ / (mol K)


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
    """A distance, an angle or a dihedral, by one MDTraj selection for each atom, or a shape."""

    distance: tuple[str, str] | None = None
    angle: tuple[str, str, str] | None = None
    dihedral: tuple[str, str, str, str] | None = None
    radius_of_gyration: str | None = None
    rmsd: File | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        return self

    def on(self, model: Model, key: str) -> Atoms | nn.Module:
        """Its atoms, or for a shape the function of the positions."""
        if self.rmsd:
            return Rmsd(model, self.rmsd, key)
        if self.radius_of_gyration is not None:
            return Gyration(model, self.radius_of_gyration, key)
        return select(model, self.distance or self.angle or self.dihedral or (), key)


class Molecule(Definition):
    """One molecule at a temperature in kelvin, from SMILES, files or OpenMM objects.

    Points are internal coordinates. Users' observables see positions (batch, atoms, 3) in nm.
    """

    kind: Literal["molecule"] = "molecule"
    smiles: str | None = None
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
    pose: File | None = None
    free_amides: Annotated[bool | tuple[str, ...], OneOrMore] | None = None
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
        if self.pose and not self.finder():
            raise ValueError(f"pose: its strain needs conformers, but {self._why_no_conformers}")
        return self

    @cached_property
    def model(self) -> Model:
        if self.given is not None:
            return self.given
        if (self.smiles is None) == (self.structure is None):
            raise ValueError("give either smiles or structure")
        if self.force_field and self.topology:
            raise ValueError("give either force_field or topology")
        if not self.topology and [str(n).lower() for n in self.force_field] in ([], [MMFF]):
            if self.parameters:
                raise ValueError("parameters go with a topology")
            return from_mmff(self._structure(), self.implicit_solvent)
        if self.structure is None:
            raise ValueError(f"smiles goes with {MMFF}. For other parameters, give a structure")
        if self.topology is None:
            if self.implicit_solvent or self.parameters:
                raise ValueError(
                    "implicit_solvent and parameters go with a topology. With force_field, "
                    "list the solvent's file there, such as implicit/obc1.xml"
                )
            return from_force_field(self.structure, list(map(str, self.force_field)))
        parameters = list(map(str, self.parameters))
        return from_topology(self.structure, self.topology, parameters, self.implicit_solvent)

    def _structure(self) -> Structure:
        if self.structure:
            return read_structure(self.structure)
        return Structure.of(chemistry.from_smiles(self.smiles or ""), {})

    @cached_property
    @with_autograd
    def mechanics(self) -> Mechanics:
        variables = {name: variable.on for name, variable in self.variables.items()}
        return Mechanics(self.model, self.kt, variables, self.states, self.free_amides)

    @cached_property
    def _misreadings(self) -> list[str]:
        return misreadings(self.model)

    def prepare(self) -> None:
        """Misread input is refused here and not on loading, so that stored runs still open."""
        refuse(self._misreadings)
        _ = self.forms.pose
        super().prepare()

    @cached_property
    def forms(self) -> parts.Forms:
        return parts.Forms(self.mechanics, self.pose)

    def build(self) -> System:
        return self._system(self.mechanics)

    def system_for(self, weights: Mapping[str, Tensor]) -> System | None:
        """A flow's whitening layer holds the reference point, and so says where each range lies."""
        for name, centre in weights.items():
            if name.endswith("centre") and centre.shape == (self.dim,):
                mechanics = self.mechanics.about(centre)
                if mechanics is self.mechanics:
                    return self.system
                return self.with_own_quantities(self._system(mechanics))
        return None

    def _system(self, mechanics: Mechanics) -> System:
        ensemble = parts.ensemble(mechanics, len(self.model.positions), self._misreadings)
        states = parts.named_states(mechanics, tuple(self.states))
        return System(
            self,
            ensemble,
            parts.explorer(mechanics, self.forms, states),
            parts.recipe(mechanics, self.forms, states),
            observables(mechanics, states),
            states,
            parts.kernels(mechanics, ensemble),
        )

    def plan(self) -> Plan:
        """NeuTra flips no ring or amide, and would take half of a small molecule's run to fail."""
        ending = self.structure.suffix.lower() if self.structure else None
        has_bond_orders = (
            self.smiles is not None or ending in chemistry.FORMATS + chemistry.SMILES_FORMATS
        )
        return Plan(("neural_is", "flow_mcmc"), "tempering") if has_bond_orders else Plan()

    def finder(self) -> Finder | None:
        if self.states or self.forms.labellings is None:
            return None
        return conformer_finder(self.model, self.forms, self._units if self.pose else {})

    @property
    def _why_no_conformers(self) -> str:
        if self.states:
            return "states are named"
        return f"the molecule has over {MOST_LABELLINGS} symmetric labellings"

    def comparisons(self) -> dict[str, Comparison]:
        return {
            f"solvation_free_energy{name}": Comparison("vacuum", partial(in_vacuum, self), unit)
            for name, unit in self._units.items()
        }

    @property
    def _units(self) -> dict[str, float]:
        """kT in each, by the ending of an estimate's name."""
        return {"": 1.0, "_kj_mol": self.kt, "_kcal_mol": self.kt / KJ_PER_KCAL}

    @property
    def kt(self) -> float:
        """In kJ/mol."""
        return GAS_CONSTANT * self.temperature

    def energy(self, positions: Tensor, compile: bool = False) -> Tensor:
        """The potential energy in kJ/mol of positions (batch, atoms, 3) in nm. Differentiable.

        `compile` is for a GPU, where it takes some seconds for each new batch size.
        """
        self.prepare()
        mechanics = self.mechanics.like(positions)
        energy = compiled(mechanics.energy.forward, compile and positions.is_cuda)
        return energy(mechanics.from_listed(positions), in_loops=True)

    @property
    def surfaces(self) -> tuple[tuple[str, ...], ...]:
        """Profiles of the user's variables, the puckers and the main torsions, and phi-psi maps."""
        torsions, variables = self.mechanics.torsions, self.mechanics.variables
        pairs = [(phi, phi.replace("phi", "psi")) for phi in torsions if phi.startswith("phi_")]
        used = [name for intervals in self.states.values() for name in intervals]
        puckers = [name for name in variables.names if name not in variables.atoms]
        usual = (name for name in torsions if name.startswith(("phi", "psi", "chi")) or not pairs)
        telling = sorted(usual, key=lambda name: name not in self.mechanics.shape_dihedrals)
        singles = dict.fromkeys([*self.variables, *used, *puckers, *telling])
        return (*((name,) for name in singles), *(pair for pair in pairs if pair[1] in torsions))

    def configurations_in(self, source: Any) -> Any:
        if isinstance(source, Path) and source.suffix.lower() != ".npy":
            return read_trajectory(source, self.model.listing.topology)
        return super().configurations_in(getattr(source, "xyz", source))  # as of MDTraj

    def assumptions(self) -> list[str]:
        rows = self.describe()
        kept = [name for name in ("stereocentres", "isomers") if rows[name].startswith("kept")]
        return [f"{name.capitalize()} {rows[name]}" for name in [*kept, *rows.keys() & {"folds"}]]

    def caveats(self) -> list[str]:
        is_lacking = not (self.states or self.finder())
        return [f"no conformers are listed, since {self._why_no_conformers}"] * is_lacking

    def input_files(self) -> list[Path]:
        local = [path for name in self.force_field if (path := Path(name)).is_absolute()]
        named = [self.structure, self.topology, self.pose, *self.parameters, *local]
        named += [variable.rmsd for variable in self.variables.values()]
        return [*with_includes(path for path in named if path), *super().input_files()]

    def describe(self) -> dict[str, str]:
        states = "; ".join(
            f"{state}: " + ", ".join(f"{n} in [{a:g}, {b:g})" for n, (a, b) in intervals.items())
            for state, intervals in self.states.items()
        )
        rows = describe(self.model, self.mechanics)
        if folding := self.system.explorer.folding:
            rungs, top = len(folding.temperatures), self.temperature * folding.temperatures[-1]
            rows["folds"] = (
                f"sought in training by replica exchange, on {rungs} rungs to {top:.0f} K"
            )
        return rows | {
            "temperature": f"{self.temperature:g} K (kT = {self.kt:.4f} kJ/mol)",
            "states": states or "none",
        }
