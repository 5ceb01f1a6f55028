"""When to compile, and when to replay CUDA graphs."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.graphs import Graphs
from fieldflow.core.options import Compile
from fieldflow.core.pieces import InPieces
from fieldflow.core.target import Target, value_and_gradient, with_gradient

# Eager CPU seconds past which compiling a flow, about a minute on two cores, repays itself.
REPAYS_COMPILING = 300.0
# A rough cost of one coordinate in one pass through a flow. Deciding from a count of work, and
# not from a clock, keeps runs with a step budget reproducible.
SECONDS_PER_COORDINATE = 2e-7


class Speedups(NamedTuple):
    compiling: bool = False
    graphs: Graphs | None = None

    def replayed[Function: Callable](self, function: Function) -> Function:
        return self.graphs.replayed(function) if self.graphs else function

    def function[Function: Callable](self, function: Function) -> Function:
        """For a function that treats each row on its own, and that `Graphs` can replay."""
        return cast(Function, self._in_pieces(function, compiled(function, self.compiling)))

    def target(self, target: Target) -> Target:
        """The same for a target, which stays differentiable in the points."""
        quicker = compiled(target, self.compiling)
        value = self._in_pieces(*(torch.no_grad()(f) for f in (target, quicker)))
        both = self._in_pieces(*(partial(value_and_gradient, f) for f in (target, quicker)))

        def log_prob(points: Tensor) -> Tensor:
            if not points.is_cuda:
                return quicker(points)
            if not points.requires_grad:
                return value(points)
            values, gradient = both(points.detach())
            return with_gradient(values, points.T, gradient.T)

        return log_prob

    def _in_pieces(self, function: Callable, quicker: Callable) -> InPieces:
        free_graphs = self.graphs.captured.clear if self.graphs else lambda: None
        return InPieces(function, self.replayed(quicker), free_graphs)


EAGER = Speedups()


def compiled[Function: Callable](function: Function, enabled: bool) -> Function:
    return cast(Function, torch.compile(function, dynamic=False)) if enabled else function


def repays_compiling(coordinates: float, seconds: float, payback: float) -> bool:
    """For that many coordinates through a flow, or for that duration if it is shorter."""
    expected = min(filter(None, [seconds, coordinates * SECONDS_PER_COORDINATE]), default=0)
    return expected >= REPAYS_COMPILING + payback


def will_compile(choice: Compile, repays: bool, device: torch.device) -> bool:
    if not (repays if choice == "auto" else choice):
        return False
    if failure := _compiler_failure(device):
        message = f"compile: torch.compile does not work on this {device.type} ({failure})"
        if choice is True:
            raise InputError(f"{message}. Mend that, or set compile: auto")
        warnings.warn(f"{message}, so the run goes on without it", stacklevel=1)
    return not failure


@cache
def _compiler_failure(device: torch.device) -> str | None:
    """Only a trial shows whether there is a C++ compiler, Triton, and a card that it supports."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None
