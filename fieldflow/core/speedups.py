"""When to compile, and when to replay CUDA graphs."""

import os
import shutil
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch

from fieldflow.core.graphs import graphed, graphed_target
from fieldflow.core.options import Compile
from fieldflow.core.target import Target

Function = TypeVar("Function", bound=Callable)

# Eager CPU seconds past which compiling a flow, about a minute on two cores, repays itself.
REPAYS_COMPILING = 300.0
# A rough cost of one coordinate in one pass through a flow. Deciding from a count of work, and
# not from a clock, keeps runs with a step budget reproducible.
SECONDS_PER_COORDINATE = 2e-7


class Speedups(NamedTuple):
    compiling: bool = False
    graphs: bool = False

    @classmethod
    def choose(
        cls,
        choice: Compile,
        device: torch.device,
        coordinates: float,
        seconds: float,
        payback: float,
    ) -> "Speedups":
        if choice is False:
            return cls()
        expected = min(filter(None, [seconds, coordinates * SECONDS_PER_COORDINATE]), default=0)
        has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
        repays = expected >= REPAYS_COMPILING + payback and has_compiler
        return cls(choice is True or repays, graphs=device.type == "cuda")

    def function(self, function: Function) -> Function:
        """For a function that `graphed` can take."""
        return graphed(compiled(function, self.compiling), self.graphs)

    def target(self, target: Target) -> Target:
        return graphed_target(compiled(target, self.compiling), self.graphs)


EAGER = Speedups()


def compiled(function: Function, enabled: bool) -> Function:
    return cast(Function, torch.compile(function, dynamic=False)) if enabled else function
