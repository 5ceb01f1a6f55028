"""Recording observables as a sampler runs."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.system import System
from fieldflow.estimation.samples import Observable, evaluate

MAX_KEPT_COORDINATES = 2**31


def require_room(system: System, draws: int) -> None:
    if draws * system.dim > MAX_KEPT_COORDINATES:
        raise InputError(
            f"keeping {draws:,} configurations of {system.dim:,} numbers is beyond the limit of "
            f"{MAX_KEPT_COORDINATES:,} numbers. Take fewer draws, or record only observables"
        )


class Recorder:
    """Takes batches of points in the order (draw, chain), and gives the fields of `Samples`."""

    def __init__(
        self,
        system: System,
        chains: int,
        length: int,
        observables: Mapping[str, Observable] | None,
        keep_configurations: bool,
    ) -> None:
        if keep_configurations:
            require_room(system, chains * length)
        self.system, self.chains, self.length = system, chains, length
        self.observables = observables or {}
        self.keep_configurations = keep_configurations
        self.started = time.monotonic()
        self.series: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.weights: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.configurations: list[Tensor] = []
        self.count = 0

    @property
    def progress(self) -> float:
        return self.count / (self.chains * self.length)

    def add(self, points: Tensor, log_prob: Tensor, **log_weights: Tensor) -> None:
        system = self.system
        series = {
            name: values.double() for name, values in system.observe(points, log_prob).items()
        }
        for state, inside in zip(system.state_names, system.in_states(points).T, strict=True):
            series[f"population.{state}"] = inside
        if self.observables:
            taken = [*series, *system.quantities]
            series |= evaluate(self.observables, system.configurations(points), taken)
        for store, batch in ((self.series, series), (self.weights, log_weights)):
            for name, values in batch.items():
                store[name].append(values)
        if self.keep_configurations:
            self.configurations.append(system.configurations(points).cpu())
        self.count += len(points)
        self.rounding = torch.finfo(points.dtype).eps / 2

    def fields(self) -> dict[str, Any]:
        return {
            "system": self.system,
            "series": {name: self._by_chain(parts).numpy() for name, parts in self.series.items()},
            **{name: self._by_chain(parts).numpy() for name, parts in self.weights.items()},
            "configurations": self._by_chain(self.configurations) if self.configurations else None,
            "rounding": self.rounding,
            "seconds": time.monotonic() - self.started,
        }

    def _by_chain(self, parts: list[Tensor]) -> Tensor:
        by_draw = torch.cat(parts).unflatten(0, (-1, self.chains))[: self.length]
        return by_draw.transpose(0, 1).contiguous().cpu()
