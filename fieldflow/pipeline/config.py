"""The config file's schema."""

import math
import re
from functools import cached_property
from operator import not_
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import (
    Field,
    InstanceOf,
    WrapValidator,
    create_model,
    model_validator,
)

from fieldflow import registry
from fieldflow.core.basins import Finder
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
from fieldflow.core.system import Comparison, Definition, Plan
from fieldflow.flows.storage import load_flow
from fieldflow.pipeline.axes import as_numbers, is_library
from fieldflow.pipeline.found_states import is_of_found_state
from fieldflow.pipeline.products import Product
from fieldflow.pipeline.unbuilt import PLAIN, by_field_names, scanned_files
from fieldflow.samplers.method import Method
from fieldflow.training.fitting import usable_points
from fieldflow.training.loop import USUAL_DRAWS, TrainOptions
from fieldflow.training.start import check_start

METHODS: dict[str, type[Method]] = {name: registry.sampler(name) for name in registry.SAMPLERS}
PRODUCTS = {key: resolve_name(address) for key, address in registry.entries("sections").items()}

KEPT_NUMBERS = 2**22  # 17 MB of configurations for each method

AllOrCount = Annotated[
    NonNegative | None, WrapValidator(lambda value, rest: value if value == "all" else rest(value))
]


MethodName: Any = Literal[tuple(METHODS)]


class Sampling(Section):
    methods: Annotated[tuple[MethodName, ...], OneOrMore] = Plan().methods
    given_draws: Draws | None = Field(None, alias="draws")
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

    @property
    def draws(self) -> int:
        return self.given_draws or USUAL_DRAWS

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
    scan: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    """A library is a scan over the key that names its file."""
    paired: tuple[str, ...] = Field((), exclude_if=not_)
    """Scanned keys whose values go together, in place of every combination of them."""
    estimates: Annotated[tuple[str, ...], OneOrMore] = ()
    reference: dict[str, tuple[Real, Real]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _usual_methods(cls, content: dict[str, Any]) -> dict[str, Any]:
        system, sample = content.get("system"), content.get("sample")
        if isinstance(system, Definition) and isinstance(sample, dict | None):
            return content | {"sample": {"methods": system.plan().methods} | (sample or {})}
        return content

    @model_validator(mode="after")
    def _paired_keys_are_scanned(self) -> Self:
        if self.paired and (len(set(self.paired)) < 2 or set(self.paired) - set(self.scan)):
            raise ValueError("paired: should list two or more of the keys under scan")
        return self

    @model_validator(mode="after")
    def _known_quantities(self) -> Self:
        if not self.scans_only_numbers:
            return self  # each point checks its own
        observables, finder = self.system.system.observables, self.system.finder()
        known = (*self.system.quantities, *observables.optional, *self.system.comparisons())
        kinds = ("population", "delta_f", *observables.between_states) if finder else ()
        found = [*finder.of_marked, *(f"{k}.{finder.noun}_N" for k in kinds)] if finder else []
        lists = {"estimates": self.estimates, "reference": self.reference}
        for key, names in (lists | {"sample.errors": self.sample.errors}).items():
            for name in names:
                if name not in known and re.sub(r"_[1-9]\d*$", "_N", name) not in found:
                    families = dict.fromkeys(re.sub(r"\.\d+$", ".N", n) for n in [*known, *found])
                    raise ValueError(f"{key}: {name} is not one of {', '.join(families)}")
        if self.sample.configurations == 0 and finder and self.asks_for(finder):
            raise ValueError(f"sample.configurations: finding {finder.noun}s needs some")
        return self

    def asks_for(self, finder: Finder) -> bool:
        asked = self.estimates or finder.of_marked
        return any(is_of_found_state(name, finder) for name in [*asked, *self.sample.errors])

    @property
    def finder(self) -> Finder | None:
        """None unless the run is to find its own states."""
        finder, is_usual = self.system.finder(), not self.estimates and self.configurations
        return finder if finder and (is_usual or self.asks_for(finder)) else None

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """Those that were asked for."""
        return {name: c for name, c in self.system.comparisons().items() if name in self.quantities}

    @model_validator(mode="after")
    def _products_are_possible(self) -> Self:
        for key, product in self.products.items():
            if key not in registry.domain_of(kind := self.system.kind).sections:
                raise ValueError(f"{key}: a system of the kind {kind} has none")
            if product.configurations and self.sample.configurations == 0:
                raise ValueError(f"{key}: it needs sample.configurations above 0")
        return self

    @property
    def scans_only_numbers(self) -> bool:
        """True without a scan. If it is false, `system` is not built: only each point's is."""
        return all(map(as_numbers, self.scan.values()))

    def prepare(self, ranks: Ranks = ALONE) -> Setup:
        """Check all that needs the user's code or the machine, before anything is written."""
        setup = Setup.of(self.system, self.seed, self.device, self.precision, self.compile, ranks)
        self.system.prepare()
        for product in self.products.values():
            product.check(setup.system)
        for comparison in self.comparisons.values():
            comparison.other()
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
        scanned = {key: values for key, values in self.scan.items() if not as_numbers(values)}
        own = scanned_files(self.system, scanned) if scanned else self.system.input_files()
        return [*own, *([self.fit.samples] if self.fit else [])]

    def system_at(self, point: dict[str, Any]) -> Definition:
        return self.system.model_copy(update=by_field_names(self.system, point))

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
    def last_resort(self) -> str | None:
        """None unless the methods are the system's usual ones."""
        plan = self.system.plan()
        return plan.last_resort if self.sample.methods == plan.methods else None

    @property
    def methods(self) -> tuple[str, ...]:
        """The listed ones, unless they are the defaults and no flow is worth training."""
        wants_flow = self.flow or self.fit or self.train != TrainOptions()
        if self.last_resort != "tempering" or wants_flow or not self.scans_only_numbers:
            return self.sample.methods
        return ("tempering",) if self.system.system.recipe.is_hopeless else self.sample.methods

    @property
    def needs_flow(self) -> bool:
        methods = [METHODS[name] for name in self.methods]
        return any(m.needs_flow or (m.takes_flow and (self.flow or self.fit)) for m in methods)

    def resolved(self) -> dict[str, Any]:
        """Plain values with every default filled in, which load back as this config."""
        system, rest = self.system.model_dump(**PLAIN), self.model_dump(exclude={"system"}, **PLAIN)
        for key, values in list(rest["scan"].items())[:1]:
            if values == [system.get(key)] and is_library(self.system.kind, key, *values):
                del rest["scan"][key]  # the system implies it
        return {"system": system} | rest


# What a config file may hold: the above, and the sections that the domains add.
DOMAINS_SECTIONS: Any = {key: (product | None, None) for key, product in PRODUCTS.items()}
FullConfig = create_model("FullConfig", __base__=Config, **DOMAINS_SECTIONS)
