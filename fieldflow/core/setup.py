"""What every stage of a run shares."""

from dataclasses import dataclass

import torch

from fieldflow.core.options import Compile
from fieldflow.core.ranks import ALONE, Ranks
from fieldflow.core.runtime import random_stream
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

    def shared_stream(self, purpose: str) -> torch.Generator:
        """The same random numbers on every rank."""
        return random_stream(self.seed, purpose, self.device)

    def own_stream(self, purpose: str) -> torch.Generator:
        return self.shared_stream(f"{purpose} on rank {self.ranks.rank}")

    def speedups(self, passes: float, seconds: float = 0.0) -> Speedups:
        passes = passes / self.ranks.size
        return Speedups.choose(self.compile, self.system, self.device, passes, seconds)
