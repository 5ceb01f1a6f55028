"""Users' own observables, and states that are named after the draws were made."""

from collections.abc import Callable, Container, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.observables import population
from fieldflow.estimation.chunks import CONFIGURATIONS, PROBES, SERIES, Chunk, Extended, Series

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

    def members(table: str, rule: StateRule, chunk: Chunk) -> np.ndarray:
        return np.asarray(rule(Series([chunk], table)), dtype=bool)

    formulas = {
        table + SERIES + population(name): partial(members, table, rule)
        for table in (["", PROBES] if f"{PROBES}source" in chunk else [""])
        for name, rule in states.items()
    }
    return Extended(chunk, formulas)
