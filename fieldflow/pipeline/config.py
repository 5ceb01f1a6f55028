"""The config file's schema."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, WrapValidator, model_validator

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
from fieldflow.core.system import System
from fieldflow.flows.storage import load_flow
from fieldflow.samplers.flow_mcmc import FlowMcmcOptions
from fieldflow.samplers.markov import ChainOptions
from fieldflow.samplers.neutra_mcmc import NeutraOptions
from fieldflow.training.loop import TrainOptions

Method = Literal["neural_is", "flow_mcmc", "neutra_mcmc", "local_mcmc"]
USUAL_METHODS: tuple[Method, ...] = ("neural_is", "flow_mcmc", "neutra_mcmc")

KEPT_NUMBERS = 2**22  # 17 MB of configurations for each method
KEPT_PER_FRAME = 20  # so that resampled frames seldom repeat

AllOrCount = Annotated[
    NonNegative | None, WrapValidator(lambda value, rest: value if value == "all" else rest(value))
]


class SampleConfig(Section):
    methods: Annotated[tuple[Method, ...], OneOrMore] = USUAL_METHODS
    draws: Draws = 100_000
    errors: dict[str, Positive] = Field(default_factory=dict)
    max_draws: Draws = MOST_DRAWS
    configurations: AllOrCount = None
    flow_mcmc: FlowMcmcOptions = FlowMcmcOptions()
    neutra_mcmc: NeutraOptions = NeutraOptions()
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


class Config(Options):
    system: InstanceOf[System]
    seed: NonNegative = 0
    device: Device = "auto"
    precision: Precision = "float32"
    compile: Compile = "auto"
    wall_seconds: Positive | None = None
    checkpoint_seconds: Positive = 20.0
    flow: File | None = None
    train: TrainOptions = TrainOptions()
    sample: SampleConfig = SampleConfig()
    trajectory: TrajectoryConfig | None = None
    estimates: Annotated[tuple[str, ...], OneOrMore] = ()
    reference: dict[str, tuple[Real, Real]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _known_quantities(self) -> Self:
        known = self.system.quantities
        lists = {"estimates": self.estimates, "reference": self.reference}
        for key, names in (lists | {"sample.errors": self.sample.errors}).items():
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{key}: {unknown[0]} is not one of {', '.join(known)}")
        return self

    @model_validator(mode="after")
    def _trajectory_is_possible(self) -> Self:
        if self.trajectory and getattr(self.system, "kind", None) != "molecule":
            raise ValueError("trajectory: only molecules have one")
        if self.trajectory and self.sample.configurations == 0:
            raise ValueError("trajectory: it needs sample.configurations above 0")
        return self

    @model_validator(mode="after")
    def _flow_fits(self) -> Self:
        if self.start is not None:
            self.start.require_dim(self.system.dim)
        return self

    @cached_property
    def start(self) -> Flow | None:
        return load_flow(self.flow) if self.flow else None

    @property
    def training(self) -> TrainOptions:
        """A given flow is trained further only if there is a budget for it."""
        if self.start and self.train.steps is None and self.train.seconds is None:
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
        usual = (name for name in self.system.quantities if name != "log_z" or self.needs_flow)
        return tuple(dict.fromkeys([*(self.estimates or usual), *self.sample.errors]))

    @property
    def needs_flow(self) -> bool:
        return self.sample.methods != ("local_mcmc",)

    def resolved(self) -> dict[str, Any]:
        """Plain values with every default filled in, which load back as this config."""
        return self.model_dump(
            mode="json", by_alias=True, exclude_none=True, serialize_as_any=True, warnings=False
        )
