"""Users' own observables."""

from collections.abc import Callable, Container, Mapping

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.estimation.chunks import CONFIGURATIONS, PROBES, SERIES, Chunk

Observable = Callable[[Tensor], Tensor]
"""A function of configurations, (batch, *shape) -> (batch,)."""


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
