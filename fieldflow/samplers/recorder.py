"""Recording observables as a sampler runs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.runtime import CPU, require_memory
from fieldflow.core.setup import Setup
from fieldflow.estimation.chunks import CONFIGURATIONS, KEPT, NOTES, SERIES, Chunk
from fieldflow.estimation.observables import Observable, evaluate

CHUNK_BYTES = 2**22
MAX_NUMBERS_IN_MEMORY = 2**31


@dataclass(frozen=True)
class Request:
    """What to record, and where."""

    draws: int
    observables: Mapping[str, Observable] = field(default_factory=dict)
    configurations: float = 0
    """How many to keep, spread evenly over the draws. Infinity keeps those of an extension too."""
    chunks: list[Chunk] = field(default_factory=list)

    @classmethod
    def in_memory(
        cls, dim: int, draws: int, observables: Mapping[str, Observable] | None, keep: bool
    ) -> "Request":
        if keep and draws * dim > MAX_NUMBERS_IN_MEMORY:
            raise InputError(
                f"keeping {draws:,} configurations of {dim:,} numbers is beyond the limit of "
                f"{MAX_NUMBERS_IN_MEMORY:,} numbers. Take fewer draws, or record only observables"
            )
        return cls(draws, observables or {}, math.inf if keep else 0)


class Recorder:
    """Turns rows of points into chunks. A row is one draw of each of `width` chains or particles.

    Each rank adds its share of every row, and the leader joins them. Where a chunk ends depends
    on the draws alone, never on a checkpoint, so a resumed run sums them in the same order.
    """

    saved = ("chains", "count", "goal", "stride", "keeps_until", "bytes", "tail", "written")

    def __init__(self, setup: Setup, request: Request, width: int, as_chains: bool) -> None:
        self.system, self.ranks, self.request = setup.system, setup.ranks, request
        self.width, self.chains = width, width if as_chains else 1
        self.count, self.goal = 0, request.draws
        self.stride = max(1, int(request.draws / max(width, request.configurations)))
        self.keeps_until = self.stride * request.configurations
        self.notes = {"rounding": np.array(torch.finfo(setup.dtype).eps / 2)}
        self.pending: defaultdict[str, list[Tensor]] = defaultdict(list)  # on the device
        self.tail: dict[str, np.ndarray] = {}  # on the leader, in flat rows
        self.bytes = self.written = 0

    @property
    def rows_left(self) -> int:
        return max(0, math.ceil((self.goal - self.count) / self.width))

    def add(self, points: Tensor, log_prob: Tensor, **columns: Tensor) -> None:
        """Take flat rows of points, with the sampler's own figures for each."""
        system, width = self.system, self.width // self.ranks.size
        rows = min(len(points) // width, self.rows_left)
        series, in_states = system.observe_with_states(points, log_prob)
        for state, inside in zip(system.state_names, in_states.T, strict=True):
            series[f"population.{state}"] = inside
        if self.request.observables:
            taken = [*series, *system.quantities]
            series |= evaluate(self.request.observables, system.configurations(points), taken)
        columns = {SERIES + name: values for name, values in series.items()} | columns
        batch = {key: values.unflatten(0, (-1, width))[:rows] for key, values in columns.items()}

        last = min(rows, max(0, self.keeps_until - self.count) / self.width)
        kept = slice(-(self.count // self.width) % self.stride, math.ceil(last), self.stride)
        batch[KEPT] = torch.zeros(rows, width, dtype=torch.bool)
        batch[KEPT][kept] = True
        if len(chosen := points.unflatten(0, (-1, width))[kept]):
            configurations = system.configurations(chosen.flatten(0, 1))
            batch[CONFIGURATIONS] = configurations.unflatten(0, (-1, width)).clone()
        for key, values in batch.items():
            self.pending[key].append(values)
            self.bytes += values.nbytes * self.ranks.size
        if self.count == 0 and type(self.request.chunks) is list:  # and not files
            size, what = self.bytes * self.rows_left / rows, f"draws: {self.goal:,} of them"
            require_memory(size, CPU, what, "Take fewer, or use a run folder")
        self.count += rows * self.width

    @property
    def lacks_coverage(self) -> bool:
        """Each chunk hands its notes on to the next, so a resumed run need not take them again."""
        return not self.written and "walker_log_weight" not in self.notes

    def note_coverage(self, walkers: Tensor, log_weight: Tensor, population: int = 1) -> None:
        """What the checks on weighted draws need: the walkers' weights, and the draws' grouping."""
        self.notes |= {
            "walker_log_weight": log_weight.cpu().numpy(),
            "walker_states": self.system.in_states(walkers).cpu().numpy(),
            "population": np.array(population),
        }

    def collect(self) -> None:
        """Move what is pending on every rank to the leader's tail."""
        own = {key: torch.cat(parts).cpu().numpy() for key, parts in self.pending.items()}
        self.pending.clear()
        shares = self.ranks.gather(own)
        for key in own if self.ranks.leads else ():
            rows = np.concatenate([share[key] for share in shares], 1)
            rows = rows.reshape(-1, *rows.shape[2:])
            self.tail[key] = np.concatenate([self.tail[key], rows]) if key in self.tail else rows

    def flush_if_due(self, seconds: float) -> None:
        if self.bytes >= CHUNK_BYTES or (self.bytes and not self.rows_left):
            self.collect()
            self.notes["seconds"] = np.array(seconds)
            self.ranks.lead(self._write_chunk)
            self.tail, self.bytes, self.written = {}, 0, self.written + 1

    def _write_chunk(self) -> None:
        latest = self.request.chunks[-1] if self.written else {}
        chunk = {key: latest[key] for key in latest if key.startswith(NOTES)}
        chunk |= {NOTES + name: value for name, value in self.notes.items()}
        for key, rows in self.tail.items():
            chunk[key] = rows.reshape(-1, self.chains, *rows.shape[1:]).swapaxes(0, 1).copy()
        self.request.chunks.append(chunk)
