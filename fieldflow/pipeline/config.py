"""The config file's schema."""

import itertools
import math
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, InstanceOf, StrictInt, ValidationError, WrapValidator, model_validator

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow
from fieldflow.core.options import (
    MOST_DRAWS,
    Compile,
    Count,
    Device,
    Draws,
    File,
    NonNegative,
    OneOrMore,
    Options,
    Positive,
    Precision,
    Real,
    Section,
)
from fieldflow.core.ranks import ALONE, Ranks
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.flows.storage import load_flow
from fieldflow.kernels.tuning import choose_kernel
from fieldflow.lattice.field import ScalarField
from fieldflow.lattice.potential import PotentialOptions
from fieldflow.samplers.annealed import AnnealedOptions
from fieldflow.samplers.flow_mcmc import FlowMcmcOptions
from fieldflow.samplers.hybrid import HybridOptions
from fieldflow.samplers.markov import ChainOptions, LatentOptions
from fieldflow.training.fitting import usable_points
from fieldflow.training.loop import TrainOptions

Method = Literal["neural_is", "flow_mcmc", "neutra_mcmc", "annealed", "hybrid", "local_mcmc"]
USUAL_METHODS: tuple[Method, ...] = ("neural_is", "flow_mcmc", "neutra_mcmc")

KEPT_NUMBERS = 2**22  # 17 MB of configurations for each method
KEPT_PER_FRAME = 20  # so that resampled frames seldom repeat

MOST_POINTS = 999


def _numbers_or_shapes(values: Any, validate: Callable[[Any], Any]) -> Any:
    """One message, where pydantic would give one for each value and each type that it tried."""
    try:
        return validate(values)
    except ValidationError:
        raise ValueError(
            "should be a list of numbers or of lattice shapes. For anything else, such as files "
            "or solvents, make a run for each with --set"
        ) from None


Scanned = Annotated[
    tuple[StrictInt | Real | tuple[Count, ...], ...],
    Field(min_length=1),
    WrapValidator(_numbers_or_shapes),
]
AllOrCount = Annotated[
    NonNegative | None, WrapValidator(lambda value, rest: value if value == "all" else rest(value))
]


class SampleConfig(Section):
    methods: Annotated[tuple[Method, ...], OneOrMore] = USUAL_METHODS
    draws: Draws = 100_000
    anneal_if_weak: bool = True
    chains_if_missed: bool = True
    errors: dict[str, Positive] = Field(default_factory=dict)
    max_draws: Draws = MOST_DRAWS
    configurations: AllOrCount = None
    flow_mcmc: FlowMcmcOptions = FlowMcmcOptions()
    neutra_mcmc: LatentOptions = LatentOptions()
    annealed: AnnealedOptions = AnnealedOptions()
    hybrid: HybridOptions = HybridOptions()
    local_mcmc: ChainOptions = ChainOptions()

    @model_validator(mode="after")
    def _each_method_once(self) -> Self:
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise ValueError("methods must name at least one sampler, and each only once")
        return self


class TrajectoryConfig(Section):
    format: Literal["dcd", "xtc", "pdb"] = "dcd"
    frames: Count = 1000
    resample: bool = True


class FitConfig(Section):
    samples: File
    steps: Count = 500

    def read(self, system: System) -> torch.Tensor:
        """A NumPy array, or for a molecule any trajectory that MDTraj reads."""
        if self.samples.suffix.lower() != ".npy" and getattr(system, "kind", None) == "molecule":
            from fieldflow.molecule.trajectory import read_trajectory

            return torch.from_numpy(read_trajectory(self.samples, system))
        try:
            return torch.from_numpy(np.load(self.samples, allow_pickle=False).astype(float))
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise InputError(f"fit.samples: {self.samples} is not a .npy array: {error}") from None


class Config(Options):
    system: InstanceOf[System]
    seed: NonNegative = 0
    device: Device = "auto"
    precision: Precision = "auto"
    compile: Compile = "auto"
    wall_seconds: Positive | None = None
    checkpoint_seconds: Positive = 20.0
    flow: File | None = None
    retrain: bool = False
    fit: FitConfig | None = None
    train: TrainOptions = TrainOptions()
    sample: SampleConfig = SampleConfig()
    trajectory: TrajectoryConfig | None = None
    effective_potential: PotentialOptions | None = None
    scan: dict[str, Scanned] = Field(default_factory=dict)
    estimates: Annotated[tuple[str, ...], OneOrMore] = ()
    reference: dict[str, tuple[Real, Real]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _known_quantities(self) -> Self:
        known = (*self.system.quantities, *self.system.optional)
        lists = {"estimates": self.estimates, "reference": self.reference}
        for key, names in (lists | {"sample.errors": self.sample.errors}).items():
            if unknown := [name for name in names if name not in known]:
                families = dict.fromkeys(re.sub(r"\.\d+$", ".N", name) for name in known)
                raise ValueError(f"{key}: {unknown[0]} is not one of {', '.join(families)}")
        return self

    @model_validator(mode="after")
    def _trajectory_is_possible(self) -> Self:
        if self.trajectory and getattr(self.system, "kind", None) != "molecule":
            raise ValueError("trajectory: only molecules have one")
        if self.trajectory and self.sample.configurations == 0:
            raise ValueError("trajectory: it needs sample.configurations above 0")
        return self

    @model_validator(mode="after")
    def _potential_is_possible(self) -> Self:
        if self.effective_potential and not isinstance(self.system, ScalarField):
            raise ValueError("effective_potential: only lattice fields have one")
        return self

    @model_validator(mode="after")
    def _every_point_is_valid(self) -> Self:
        if (count := math.prod(map(len, self.scan.values()))) > MOST_POINTS:
            raise ValueError(f"scan: {count:,} points is beyond the limit of {MOST_POINTS}")
        for values in itertools.product(*self.scan.values()) if self.scan else ():
            point = dict(zip(self.scan, values, strict=True))
            try:
                self.model_copy(
                    update={"system": self.system_at(point), "scan": {}, "reference": {}}
                )
            except ValidationError as error:
                cause = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"scan: at {point}: {cause}") from None
        return self

    def prepare(self, ranks: Ranks = ALONE) -> Setup:
        """Check all that needs the user's code or the machine, before anything is written."""
        setup = Setup.of(self.system, self.seed, self.device, self.precision, self.compile, ranks)
        self.system.prepare()
        if self.start is not None:
            self.system.check_start(self.start)
        if self.fit:
            usable_points(self.system, self.fit.read(self.system))
        for method in self.sample.methods:
            if options := getattr(self.sample, method, None):
                choose_kernel(options.kernel, "", self.system)
            if isinstance(options, ChainOptions):
                options.chain_count(setup, self.sample.draws)
        if self.needs_flow:
            self.training.require_room(setup)
        return setup

    def input_files(self) -> list[Path]:
        return [*self.system.input_files(), *([self.fit.samples] if self.fit else [])]

    def system_at(self, point: dict[str, Any]) -> System:
        system: Any = self.system
        names = {field.alias: name for name, field in type(system).model_fields.items()}
        return system.model_copy(update={names.get(key, key): v for key, v in point.items()})

    @cached_property
    def start(self) -> Flow | None:
        return load_flow(self.flow, model=self.system.own_flow) if self.flow else None

    @property
    def training(self) -> TrainOptions:
        """A given flow of the right size is trained further only if that is asked for."""
        fits = (
            self.start is not None
            and self.start.dim == self.system.dim
            and not (self.retrain or self.fit)
        )
        if fits and self.train.steps is None and self.train.seconds is None:
            return self.train.model_copy(update={"steps": 0})
        return self.train

    @property
    def configurations(self) -> float:
        """How many each method stores."""
        if (given := self.sample.configurations) is not None:
            return given if isinstance(given, int) else math.inf
        frames = self.trajectory.frames if self.trajectory else 0
        usual = KEPT_NUMBERS // math.prod(self.system.configuration_shape)
        return max(usual, KEPT_PER_FRAME * frames)

    @property
    def quantities(self) -> tuple[str, ...]:
        """What the run is asked for. With no flow there is no log Z, unless asked by name."""
        left_out = () if self.needs_flow else self.system.log_z_multiples
        usual = (name for name in self.system.quantities if name not in left_out)
        return tuple(dict.fromkeys([*(self.estimates or usual), *self.sample.errors]))

    @property
    def needs_flow(self) -> bool:
        return self.sample.methods != ("local_mcmc",)

    def resolved(self) -> dict[str, Any]:
        """Plain values with every default filled in, which load back as this config."""
        system: Any = self.system
        style: Any = {"mode": "json", "by_alias": True, "exclude_none": True, "warnings": False}
        return {"system": system.model_dump(**style)} | self.model_dump(exclude={"system"}, **style)
