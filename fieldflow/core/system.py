"""What a domain gives the engine: a definition that users write, and the system that it builds."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter, not_
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fieldflow.core import code
from fieldflow.core.basins import Finder
from fieldflow.core.code import Code
from fieldflow.core.ensemble import Ensemble, Potential, Space
from fieldflow.core.errors import InputError
from fieldflow.core.flow import Bijection, Composite, Flow
from fieldflow.core.formulas import with_users
from fieldflow.core.function import BatchFunction
from fieldflow.core.observables import Observables, States, nowhere
from fieldflow.core.options import ExistingFile, Name, OneOrMore, Options
from fieldflow.core.runtime import CPU, random_stream
from fieldflow.core.target import Target

Formula = Annotated[str, Field(max_length=400)]


@dataclass(frozen=True)
class Folding:
    """How to search for folds: modes that only many coordinates moving together can reach."""

    temperatures: tuple[float, ...]
    """A ladder for replica exchange, as multiples of the system's own temperature."""
    given: Tensor
    """The user's own point, which may be in a fold that no search would find."""


@dataclass(frozen=True)
class Explorer:
    """How to reach every mode without a flow. The checks on the samplers rest on this."""

    starting_points: Callable[[Target, int, torch.Generator], Tensor]
    """That many points, on the generator's device. No mode may be left out.

    The modes take turns, so that the first few points are as well spread as all. A search for the
    points scores them with the given target, which counts its evaluations.
    """
    images: Callable[[Tensor], dict[str, Tensor]] = lambda points: {}
    """The points under each known symmetry of the density, by the symmetry's name."""
    flaw: Callable[[], str | None] = lambda: None
    """Why the density has no finite integral, if a search shows that."""
    walkers: int = 128
    """How many look for what a sampler has missed."""
    probes: float = 10
    """They leave this many probes, times the square root of the sampler's draws."""
    crossing_probes: float = 10
    """The same for walkers that move by the crossing kernel."""
    folding: Folding | None = None
    """For a system that may have modes beyond its starting points."""


@dataclass(frozen=True)
class Patience:
    """For training that has no budget."""

    good_enough: float = 0.08
    """The mismatch below which training may end. The closing steps then give an ESS near 0.8."""
    needs_light_tail: bool = True
    """Whether a good flow trains on while its weights might fail the check on their tail."""
    cooling_steps: int = 300
    closing_steps: int = 50
    """Over which the learning rate falls to zero."""


@dataclass(frozen=True)
class FlowRecipe:
    """How to make a flow for the system, and how it is best trained."""

    build: Callable[[Tensor], Flow]
    """An untrained flow, with its scales set from points that are at rest in their modes."""
    own: Callable[[], Flow | None] = lambda: None
    """The user's flow, which is then used instead."""
    adapt: Callable[[Flow, Tensor], Flow] = lambda start, points: copy.deepcopy(start)
    """Like `build`, but going on from a trained flow."""
    can_resize: Callable[[Flow], bool] = lambda start: False
    """Whether `adapt` can use this flow even if it has another dimension."""
    smaller: Callable[[], "Definition | None"] = lambda: None
    """A cheaper system, whose trained flow is a good start for this one."""
    stand_in: Callable[[], "System | None"] = lambda: None
    """The system on which to train instead, such as this one with other starting points."""
    umbrella: Callable[[Tensor], Potential | None] = lambda points: None
    """A term that training adds to log p, given its walkers once they are at rest."""

    precision: str = "float32"
    stored_numbers: int = 30
    """For each coordinate of a point, in a pass through the flow that keeps its gradients."""
    compiles: bool = True
    """Whether a long training compiles the flow as well as the target."""
    walkers: int = 64
    hottest: float = 1.0
    """Training cools from this multiple of the temperature."""
    patience: Patience = Patience()
    is_hopeless: bool = False
    """Whether a run with default settings should go straight to its last resort, with no flow."""
    setup_evaluations: int = 0
    """Configurations that were scored to build the system."""

    rare_share: float = 0.025
    """The least share of the flow's draws that each metastable state gets."""
    regions: Callable[[Tensor], Tensor] = nowhere
    """From points to their membership of regions that may hold rare basins, (batch, regions)."""
    region_share: float = 0.0
    """The share that each region is lifted towards."""
    basins: Callable[[Tensor], Tensor] = nowhere
    """From points to their membership of known basins that the user has not named."""


@dataclass(frozen=True)
class Kernels:
    """What the system knows about local moves."""

    preconditioner: Callable[[], Bijection] = lambda: Composite([])
    """A fixed map from coordinates in which the target has roughly unit scales."""
    own: Callable[[torch.device], Mapping[str, Any]] = lambda device: {}
    """By name, each `LocalKernel` on the points that the domain adds or does faster."""
    usual: Callable[[torch.device], str] = lambda device: "hmc"
    """The name of the kernel that `auto` means."""
    crossing: str | None = None
    """The name of an own kernel that crosses between the modes."""
    redraw: Callable[[Tensor, torch.Generator], Tensor] | None = None
    """A move that is exact without a test. Chains make it between blocks of steps."""

    def usually_cross(self, device: torch.device) -> bool:
        return self.usual(device) == self.crossing


@dataclass(frozen=True, eq=False, repr=False)
class System:
    """All that the engine knows of what it samples."""

    definition: "Definition"
    ensemble: Ensemble
    explorer: Explorer
    recipe: FlowRecipe
    observables: Observables
    states: States = field(default_factory=States)
    kernels: Kernels = field(default_factory=Kernels)

    @property
    def space(self) -> Space:
        return self.ensemble.space

    @property
    def dim(self) -> int:
        return self.space.dim

    @property
    def log_prob(self) -> Target:
        return self.ensemble.log_prob

    def __reduce__(self) -> tuple[Any, ...]:
        """Its parts hold functions that cannot be pickled, so a copy is built afresh."""
        return attrgetter("system"), (self.definition,)


@dataclass(frozen=True)
class Comparison:
    """An estimate that needs a second run: this system's free energy less another's."""

    name: str
    """That of the second run's folder."""
    other: Callable[[], "Definition"]
    unit: float
    """What one kT of that difference adds to the estimate."""
    corrected: Callable[[float], float] = lambda difference: difference
    """Applied to the difference before the unit is. It may raise `Withheld`."""


@dataclass(frozen=True)
class Plan:
    """The samplers that a run uses unless it is told otherwise."""

    methods: tuple[str, ...] = ("neural_is", "flow_mcmc", "neutra_mcmc")
    last_resort: str = "annealed"
    """It is added if the flow is too weak for those."""


class Definition(Options):
    """A system as users write it, in a config's `system` block or in Python.

    Validating or building one never runs the user's own code, so that any stored run can be read.
    """

    kind: str
    observables: dict[Name, Code] = Field(default_factory=dict, exclude_if=not_)
    """The user's own functions of configurations."""
    derived: dict[Name, Formula] = Field(default_factory=dict, exclude_if=not_)
    files: Annotated[tuple[ExistingFile, ...], OneOrMore] = Field((), exclude_if=not_)
    """Those that the user's code reads."""

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        for name in self.observables.keys() & self.derived.keys():
            raise ValueError(f"derived: {name} is also an observable. Choose another name")
        return self

    @abstractmethod
    def build(self) -> System: ...

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """What was understood from the input, for a person to read."""

    @cached_property
    def system(self) -> System:
        return self.with_own_quantities(self.build())

    def with_own_quantities(self, system: System) -> System:
        """The system with the user's `observables` and `derived` quantities, which come first."""
        if not (self.observables or self.derived):
            return system

        def measure(points: Tensor) -> dict[str, Tensor]:
            configurations = system.space.configurations(points)
            return {name: function(configurations) for name, function in self._measures.items()}

        usual = replace(system.observables, own=measure)
        observables = with_users(usual, system.states, self.observables, self.derived)
        return replace(system, observables=observables)

    @cached_property
    def examples(self) -> tuple[Tensor, Tensor]:
        """Two small batches of configurations, on which the user's functions are first tried."""
        system, generator = self.system, random_stream(0, "examples", CPU)
        points = system.explorer.starting_points(system.log_prob, 10, generator)
        first, second = system.space.configurations(points.double()).chunk(2)
        return first, second

    @cached_property
    def _measures(self) -> dict[str, BatchFunction]:
        return {
            name: BatchFunction(code.resolve(function), f"observables.{name}", *self.examples)
            for name, function in self.observables.items()
        }

    def system_for(self, weights: Mapping[str, Tensor]) -> System | None:
        """The system in the space that these weights were made in, if they say which that is."""
        return None

    def prepare(self) -> None:
        """Run and check the user's code and files, before a run begins."""
        _ = self._measures

    def plan(self) -> Plan:
        """This must not need the system to be built."""
        return Plan()

    def finder(self) -> Finder | None:
        """For a system whose states a run can find by itself."""
        return None

    def comparisons(self) -> dict[str, Comparison]:
        """By the names under which users ask for them."""
        return {}

    def assumptions(self) -> list[str]:
        """What was taken as given, for the closing table."""
        return []

    def caveats(self) -> list[str]:
        """What a finished run should say of the limits of its checks."""
        return []

    def input_files(self) -> list[Path]:
        """The files that define the system. A run folder keeps copies."""
        return [*code.scripts_of(self.observables.values()), *self.files]

    def configurations_in(self, source: Any) -> Any:
        """The array in what a user gives to fit a flow to: a file's path, or an object."""
        try:
            return np.load(source).astype(float) if isinstance(source, Path) else source
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise InputError(f"fit.samples: {source} is not a .npy array: {error}") from None

    @property
    def dim(self) -> int:
        return self.system.dim

    def log_prob(self, points: Tensor) -> Tensor:
        """The unnormalised log density of points (batch, dim), in float64."""
        return self.system.log_prob(points)

    @property
    def quantities(self) -> tuple[str, ...]:
        """The name of everything that a run estimates by default."""
        observables, states = self.system.observables, self.system.states
        differences = (f"delta_f.{name}" for name in states.names[1:])
        return (*observables.log_z_multiples, *differences, *observables.reported)

    def __getstate__(self) -> dict[Any, Any]:
        fields = {k: value for k, value in vars(self).items() if k not in ("system", "_measures")}
        return super().__getstate__() | {"__dict__": fields}

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Any:
        return self  # it is immutable
