"""What every stage of a run shares."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow, Part
from fieldflow.core.graphs import Graphs
from fieldflow.core.job import Job
from fieldflow.core.options import Compile, Precision
from fieldflow.core.progress import progress_line
from fieldflow.core.ranks import ALONE, Ranks
from fieldflow.core.runtime import random_stream, require_memory, resolve_device, reuse_freed_memory
from fieldflow.core.speedups import Speedups, repays_compiling, will_compile
from fieldflow.core.system import Definition, System


@dataclass(frozen=True)
class Setup:
    system: System
    seed: int
    device: torch.device
    dtype: torch.dtype
    compile: Compile = "auto"
    ranks: Ranks = ALONE
    graphs: Graphs = field(default_factory=Graphs)

    def __post_init__(self) -> None:
        reuse_freed_memory()

    @classmethod
    def of(
        cls,
        definition: Definition,
        seed: int,
        device: str,
        precision: Precision,
        compile: Compile = "auto",
        ranks: Ranks = ALONE,
    ) -> "Setup":
        if ranks.size > 1 and device.startswith("cuda:"):
            raise InputError(f"device: {device} would put every rank on one GPU. Write cuda")
        place, neighbours = resolve_device(device), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if place.type == "cuda" and ranks.size > 1 and neighbours > torch.cuda.device_count():
            raise InputError(
                f"device: {neighbours} ranks cannot share {torch.cuda.device_count()} GPUs. Start "
                "one rank for each, or set device: cpu"
            )
        system = definition.system
        dtype = getattr(torch, system.recipe.precision if precision == "auto" else precision)
        return cls(system, seed, place, dtype, compile, ranks)

    def matching(self, weights: Mapping[str, Tensor]) -> "Setup":
        """With the system in the space for which a flow or a checkpoint holds these weights."""
        return replace(self, system=self.system.definition.system_for(weights) or self.system)

    def shared_stream(self, purpose: str) -> torch.Generator:
        """The same random numbers on every rank."""
        return random_stream(self.seed, purpose, self.device)

    def own_stream(self, purpose: str) -> torch.Generator:
        return self.shared_stream(f"{purpose} on rank {self.ranks.rank}")

    def require_room(self, key: str, through_flow: int, plain: int) -> None:
        """For that many points with gradients through the flow, and that many held as they are."""
        numbers = self.system.dim * (through_flow * self.system.recipe.stored_numbers + plain)
        size = numbers * self.dtype.itemsize / self.ranks.size
        require_memory(size, self.device, f"{key}: so many", "Use fewer")

    def speedups(self, flow: Flow | None, passes: float, seconds: float = 0.0) -> Speedups:
        """For a job of that many points through the flow, or of that duration if it is shorter."""
        parts = [part for part in flow.modules() if isinstance(part, Part)] if flow else []
        payback = sum(part.compile_payback for part in parts)
        if self.device.type == "cpu" and any(part.has_loops for part in parts):
            payback = math.inf
        coordinates = passes * self.system.dim / self.ranks.size
        repays = self._traceable(flow) and repays_compiling(coordinates, seconds, payback)
        compiling = will_compile(self.compile, repays, self.device)
        return self.uncompiled(flow)._replace(compiling=compiling)

    def uncompiled(self, flow: Flow | None) -> Speedups:
        """For work that is too little to be worth compiling."""
        replays = self.device.type == "cuda" and self.compile and self._traceable(flow)
        return Speedups(graphs=self.graphs if replays else None)

    def _traceable(self, flow: Flow | None) -> bool:
        return self.system.ensemble.traceable and (flow is None or flow.traceable)


class CarryOut(Protocol):
    """Builds the job of a stage, and runs it to its end. A run folder first restores it."""

    def __call__[AnyJob: Job](
        self, stage: str, setup: Setup, build: Callable[[Setup], AnyJob]
    ) -> AnyJob: ...


def directly(progress: bool) -> CarryOut:
    """For a call from Python, which keeps no checkpoints."""

    def carry_out[AnyJob: Job](
        stage: str, setup: Setup, build: Callable[[Setup], AnyJob]
    ) -> AnyJob:
        with progress_line(f"set-up of {stage}", progress):
            return build(setup).finish(progress)

    return carry_out
