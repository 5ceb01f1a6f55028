"""What every stage of a run shares."""

from dataclasses import dataclass

import torch

from fieldflow.core.flow import Flow
from fieldflow.core.options import Compile, Precision
from fieldflow.core.ranks import ALONE, Ranks
from fieldflow.core.runtime import random_stream, resolve_device
from fieldflow.core.speedups import Speedups
from fieldflow.core.system import System


@dataclass(frozen=True)
class Setup:
    system: System
    seed: int
    device: torch.device
    dtype: torch.dtype
    compile: Compile = "auto"
    ranks: Ranks = ALONE

    @classmethod
    def of(
        cls,
        system: System,
        seed: int,
        device: str,
        precision: Precision,
        compile: Compile = "auto",
        ranks: Ranks = ALONE,
    ) -> "Setup":
        dtype = getattr(torch, system.default_precision if precision == "auto" else precision)
        return cls(system, seed, resolve_device(device), dtype, compile, ranks)

    def shared_stream(self, purpose: str) -> torch.Generator:
        """The same random numbers on every rank."""
        return random_stream(self.seed, purpose, self.device)

    def own_stream(self, purpose: str) -> torch.Generator:
        return self.shared_stream(f"{purpose} on rank {self.ranks.rank}")

    def speedups(self, flow: Flow | None, passes: float, seconds: float = 0.0) -> Speedups:
        """For a job of that many points through the flow, or of that duration if it is shorter."""
        if not self.system.traceable or (flow and not flow.traceable):
            return Speedups(compiling=self.compile is True)
        coordinates = passes * self.system.dim / self.ranks.size
        return Speedups.choose(self.compile, self.device, coordinates, seconds)
