"""The config file's schema."""

import itertools
import math
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import (
    Field,
    InstanceOf,
    StrictInt,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from fieldflow import registry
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
from fieldflow.core.system import Definition
from fieldflow.flows.storage import load_flow
from fieldflow.pipeline.products import Product
from fieldflow.samplers.method import Method
from fieldflow.training.fitting import usable_points
from fieldflow.training.loop import TrainOptions
from fieldflow.training.start import check_start

METHODS: dict[str, type[Method]] = {name: registry.sampler(name) for name in registry.SAMPLERS}
PRODUCTS = {key: resolve_name(address) for key, address in registry.entries("sections").items()}
USUAL_METHODS = ("neural_is", "flow_mcmc", "neutra_mcmc")

KEPT_NUMBERS = 2**22  # 17 MB of configurations for each method
MOST_POINTS = 999


def _numbers_or_shapes(values: Any, validate: Callable[[Any], Any]) -> Any:
    """One message, where pydantic would give one for each value and each type that it tried."""
    try:
        return validate(values)
    except ValidationError:
        raise ValueError(
            "should be a list of numbers or of shapes. For anything else, such as files or names, "
            "make a run for each with --set"
        ) from None


Scanned = Annotated[
    tuple[StrictInt | Real | tuple[Count, ...], ...],
    Field(min_length=1),
    WrapValidator(_numbers_or_shapes),
]
AllOrCount = Annotated[
    NonNegative | None, WrapValidator(lambda value, rest: value if value == "all" else rest(value))
]


MethodName: Any = Literal[tuple(METHODS)]


class Sampling(Section):
    methods: Annotated[tuple[MethodName, ...], OneOrMore] = USUAL_METHODS
    draws: Draws = 100_000
    anneal_if_weak: bool = True
    chains_if_missed: bool = True
    errors: dict[str, Positive] = Field(default_factory=dict)
    max_draws: Draws = MOST_DRAWS
    configurations: AllOrCount = None

    @model_validator(mode="after")
    def _each_method_once(self) -> Self:
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise ValueError("methods must name at least one sampler, and each only once")
        return self

    def method(self, name: str) -> Method:
        return getattr(self, name, None) or METHODS[name]()


# Each sampler that has options gets a section for them.
SAMPLERS_SECTIONS: Any = {name: (m, m()) for name, m in METHODS.items() if m.model_fields}
if TYPE_CHECKING:
    SampleConfig = Sampling
else:
    SampleConfig = create_model("SampleConfig", __base__=Sampling, **SAMPLERS_SECTIONS)


class FitConfig(Section):
    samples: File
    steps: Count = 500

    def read(self, system: Definition) -> torch.Tensor:
        return torch.from_numpy(system.configurations_in(self.samples))


class Config(Options):
    system: InstanceOf[Definition]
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
    scan: dict[str, Scanned] = Field(default_factory=dict)
    estimates: Annotated[tuple[str, ...], OneOrMore] = ()
    reference: dict[str, tuple[Real, Real]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _known_quantities(self) -> Self:
        known = (*self.system.quantities, *self.system.system.observables.optional)
        lists = {"estimates": self.estimates, "reference": self.reference}
        for key, names in (lists | {"sample.errors": self.sample.errors}).items():
            if unknown := [name for name in names if name not in known]:
                families = dict.fromkeys(re.sub(r"\.\d+$", ".N", name) for name in known)
                raise ValueError(f"{key}: {unknown[0]} is not one of {', '.join(families)}")
        return self

    @model_validator(mode="after")
    def _products_are_possible(self) -> Self:
        for key, product in self.products.items():
            if key not in registry.domain_of(kind := self.system.kind).sections:
                raise ValueError(f"{key}: a system of the kind {kind} has none")
            if product.configurations and self.sample.configurations == 0:
                raise ValueError(f"{key}: it needs sample.configurations above 0")
        return self

    @model_validator(mode="after")
    def _every_point_is_valid(self) -> Self:
        if (count := math.prod(map(len, self.scan.values()))) > MOST_POINTS:
            raise ValueError(f"scan: {count:,} points is beyond the limit of {MOST_POINTS}")
        for values in itertools.product(*self.scan.values()) if self.scan else ():
            point = dict(zip(self.scan, values, strict=True))
            try:
                alone = {"system": self.system_at(point), "scan": {}, "reference": {}}
                self.model_copy(update=alone)
            except ValidationError as error:
                cause = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"scan: at {point}: {cause}") from None
        return self

    def prepare(self, ranks: Ranks = ALONE) -> Setup:
        """Check all that needs the user's code or the machine, before anything is written."""
        setup = Setup.of(self.system, self.seed, self.device, self.precision, self.compile, ranks)
        self.system.prepare()
        if self.start is not None:
            check_start(setup.system, self.start)
        if self.fit:
            usable_points(setup.system, self.fit.read(self.system))
        for name in METHODS:  # a run may add a sampler that was not listed
            if name in self.sample.methods or self.sample.method(name) != METHODS[name]():
                self.sample.method(name).check(setup, self.sample.draws)
        if self.needs_flow:
            self.training.require_room(setup)
        return setup

    def input_files(self) -> list[Path]:
        return [*self.system.input_files(), *([self.fit.samples] if self.fit else [])]

    def system_at(self, point: dict[str, Any]) -> Definition:
        system = self.system
        names = {field.alias: name for name, field in type(system).model_fields.items()}
        return system.model_copy(update={names.get(key, key): v for key, v in point.items()})

    @cached_property
    def start(self) -> Flow | None:
        return load_flow(self.flow, model=self.system.system.recipe.own()) if self.flow else None

    @property
    def training(self) -> TrainOptions:
        """A given flow of the right size is trained further only if that is asked for."""
        fits = self.start and self.start.dim == self.system.dim and not (self.retrain or self.fit)
        if fits and self.train.steps is None and self.train.seconds is None:
            return self.train.model_copy(update={"steps": 0})
        return self.train

    @property
    def configurations(self) -> float:
        """How many each method stores."""
        if (given := self.sample.configurations) is not None:
            return given if isinstance(given, int) else math.inf
        usual = KEPT_NUMBERS // math.prod(self.system.system.space.shape)
        return max([usual, *(product.configurations for product in self.products.values())])

    @property
    def products(self) -> dict[str, Product]:
        return {key: product for key in PRODUCTS if (product := getattr(self, key, None))}

    @property
    def quantities(self) -> tuple[str, ...]:
        """What the run is asked for. With no flow there is no log Z, unless asked by name."""
        left_out = () if self.needs_flow else self.system.system.observables.log_z_multiples
        usual = (name for name in self.system.quantities if name not in left_out)
        return tuple(dict.fromkeys([*(self.estimates or usual), *self.sample.errors]))

    @property
    def needs_flow(self) -> bool:
        methods = [METHODS[name] for name in self.sample.methods]
        return any(m.needs_flow or (m.takes_flow and (self.flow or self.fit)) for m in methods)

    def resolved(self) -> dict[str, Any]:
        """Plain values with every default filled in, which load back as this config."""
        style: Any = {"mode": "json", "by_alias": True, "exclude_none": True, "warnings": False}
        rest = self.model_dump(exclude={"system"}, **style)
        return {"system": self.system.model_dump(**style)} | rest


# What a config file may hold: the above, and the sections that the domains add.
DOMAINS_SECTIONS: Any = {key: (product | None, None) for key, product in PRODUCTS.items()}
FullConfig = create_model("FullConfig", __base__=Config, **DOMAINS_SECTIONS)
