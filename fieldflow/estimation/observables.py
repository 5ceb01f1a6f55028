"""Users' own observables, and states that are named after the draws were made."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.observables import population
from fieldflow.core.system import System
from fieldflow.estimation.chunks import CONFIGURATIONS, PROBES, SERIES, Chunk, Extended, Series
from fieldflow.estimation.memory import Remembered

Observable = Callable[[Tensor], Tensor]
"""A function of configurations, (batch, *shape) -> (batch,)."""
StateRule = Callable[[Mapping[str, np.ndarray]], np.ndarray]
"""From the recorded observables, by name, to whether each draw lies in a state."""


def evaluate(
    observables: Mapping[str, Observable], configurations: Tensor, taken: Container[str]
) -> dict[str, Tensor]:
    """The observables on a batch of configurations, under names that are not `taken`."""
    found = {}
    for name, function in observables.items():
        if name in taken:
            raise InputError(f"the observable name {name!r} is taken. Choose another")
        # A copy, so that a function that works in place cannot change the chains.
        values = torch.as_tensor(function(configurations.clone()))
        if values.shape != configurations.shape[:1] or values.is_complex():
            raise InputError(
                f"the observable {name!r} gave {values.dtype} of shape {tuple(values.shape)} for "
                f"configurations of shape {tuple(configurations.shape)}. "
                "It must give one real number for each configuration"
            )
        found[name] = values.detach().to(torch.float64, copy=True)
    return found


def recorded_at(system: System, points: Tensor) -> dict[str, np.ndarray]:
    """The system's own observables and states at these points, as a chunk with one row for each."""
    series = system.observables.recorded(points, system.log_prob(points))
    members = system.states.contain(points).T
    series |= dict(zip(map(population, system.states.names), members, strict=True))
    return {SERIES + name: values.numpy() for name, values in series.items()}


def measured(chunk: Chunk, observables: Mapping[str, Observable], taken: Container[str]) -> Chunk:
    """The chunk with these observables of its stored configurations: its draws' and its probes'."""
    series = {}
    for table, axes in (("", 2), (PROBES, 1)):
        if table + CONFIGURATIONS in chunk:
            stored = torch.from_numpy(chunk[table + CONFIGURATIONS])
            for name, row in evaluate(observables, stored.flatten(0, axes - 1), taken).items():
                series[table + SERIES + name] = row.view(stored.shape[:axes]).numpy()
    return {**chunk, **series}


def partitioned(chunk: Chunk, states: Mapping[str, StateRule]) -> Chunk:
    """The chunk with whether its draws, and its probes, lie in each of these states."""
    formulas: dict[str, Callable[[Chunk], np.ndarray]] = {}
    for table in ["", PROBES] if f"{PROBES}source" in chunk else [""]:
        members = Members(chunk, table, states)
        formulas |= {table + SERIES + population(n): partial(members.of, n) for n in states}
    return Extended(chunk, formulas)


@dataclass(frozen=True)
class Members:
    """On first use, every rule is applied once to one table of a chunk. A draw takes one bit."""

    chunk: Chunk
    table: str
    rules: Mapping[str, StateRule]

    def of(self, state: str, _: Chunk) -> np.ndarray:
        bits, shape = self._packed[state]
        return np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)

    @cached_property
    def _packed(self) -> dict[str, tuple[np.ndarray, tuple[int, ...]]]:
        """All the rules get the same mapping, so they can share their work on it."""
        recorded, packed = Remembered(Series([self.chunk], self.table)), {}
        for state, rule in self.rules.items():
            members = np.asarray(rule(recorded), dtype=bool)
            packed[state] = np.packbits(members), members.shape
        return packed
