"""Recording observables as a sampler runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Withheld
from fieldflow.core.observables import population
from fieldflow.core.portable import Portable
from fieldflow.core.runtime import CPU, require_memory
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import names
from fieldflow.estimation.chunks import CONFIGURATIONS, KEPT, NOTES, PROBES, SERIES, Chunk
from fieldflow.estimation.observables import Observable, evaluate
from fieldflow.samplers.prober import Prober, Probes

CHUNK_BYTES = 2**22
GROWTH_BETWEEN_CHECKS = 4  # of the draws, which halves their errors
MAX_NUMBERS_IN_MEMORY = 2**31


@dataclass(frozen=True)
class Request:
    """What to record, and where."""

    draws: int
    observables: Mapping[str, Observable] = field(default_factory=dict)
    configurations: float = 0
    """How many to keep, spread evenly over the draws. Infinity keeps those of an extension too."""
    chunks: list[Chunk] = field(default_factory=list)
    prober: Prober | None = None
    """One that other samplers of the same flow have used."""
    stored: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint from which the sampler will go on, whose choices it must repeat."""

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


class Evidence(NamedTuple):
    """What the checks need besides the draws."""

    probes: dict[str, Probes]
    entered: Tensor
    """For each named state, whether a walker has been in it."""
    flaw: Withheld | None
    flow: int = 0
    """Its fingerprint, since only weights from one flow can be pooled."""


class Recorder:
    """Turns rows of points into chunks. A row is one draw of each of `width` chains or particles.

    Each rank adds its share of every row, and the leader joins them. Where a chunk ends depends
    on the draws alone, never on a checkpoint, so a resumed run sums them in the same order.
    """

    saved = names("chains", "count", "goal", "stride", "keeps_until", "bytes", "tail", "written")

    def __init__(
        self,
        setup: Setup,
        request: Request,
        width: int,
        as_chains: bool,
        group: int = 1,
        together: int = 1,
    ) -> None:
        """Each chain may be that many replicas `together`, which count as one draw."""
        self.system, self.ranks, self.request = setup.system, setup.ranks, request
        self.observables = {name: Portable(own) for name, own in request.observables.items()}
        self.width, self.together, self.chains = (
            width,
            together,
            width * together if as_chains else 1,
        )
        self.count, self.goal = 0, request.draws
        self.stride = max(1, int(request.draws / max(width, request.configurations / together)))
        self.keeps_until = self.stride * request.configurations / together
        self.notes = {
            "rounding": np.array(torch.finfo(setup.dtype).eps / 2),
            "seed": np.array(str(setup.seed)),  # it may not fit in 64 bits
            "population": np.array(group),  # consecutive draws that depend on each other
        }
        self.pending: defaultdict[str, list[Tensor]] = defaultdict(list)  # on the device
        self.tail: dict[str, np.ndarray] = {}  # on the leader, in flat rows
        self.bytes = self.written = 0

    def restored(self) -> None:
        self.goal = self.request.draws  # which an extension has raised

    @property
    def rows_left(self) -> int:
        return max(0, math.ceil((self.goal - self.count) / self.width))

    def add(self, points: Tensor, log_prob: Tensor, **columns: Tensor) -> None:
        """Take flat rows of points, with the sampler's own figures for each."""
        system, width = self.system, self.width * self.together // self.ranks.size
        rows = min(len(points) // width, self.rows_left)
        columns = self._series(points, log_prob) | columns
        batch = {key: values.unflatten(0, (-1, width))[:rows] for key, values in columns.items()}

        last = min(rows, max(0, self.keeps_until - self.count) / self.width)
        kept = slice(-(self.count // self.width) % self.stride, math.ceil(last), self.stride)
        batch[KEPT] = torch.zeros(rows, width, dtype=torch.bool)
        batch[KEPT][kept] = True
        if len(chosen := points.unflatten(0, (-1, width))[kept]):
            configurations = system.space.configurations(chosen.flatten(0, 1))
            batch[CONFIGURATIONS] = configurations.unflatten(0, (-1, width)).clone()
        for key, values in batch.items():
            self.pending[key].append(values)
            self.bytes += values.nbytes * self.ranks.size
        if self.count == 0 and type(self.request.chunks) is list:  # and not files
            size, what = self.bytes * self.rows_left / rows, f"draws: {self.goal:,} of them"
            require_memory(size, CPU, what, "Take fewer, or use a run folder")
        self.count += rows * self.width

    def collect(self) -> None:
        """Move what is pending on every rank to the leader's tail."""
        own = {key: torch.cat(parts).cpu().numpy() for key, parts in self.pending.items()}
        self.pending.clear()
        shares = self.ranks.gather(own)
        if not self.ranks.leads:
            return
        begun = set(self.tail or (self.request.chunks[0] if self.written else own))
        for key in own:
            if key.startswith(SERIES) and key not in begun:
                continue  # the release that began this run did not record it
            rows = np.concatenate([share[key] for share in shares], 1)
            rows = rows.reshape(-1, *rows.shape[2:])
            self.tail[key] = np.concatenate([self.tail[key], rows]) if key in self.tail else rows

    def flush_if_due(self, seconds: float, evidence: Callable[[int], Evidence]) -> None:
        """`evidence` is for a number of draws. It is asked for again once they have grown."""
        if self.bytes >= CHUNK_BYTES or (self.bytes and not self.rows_left):
            self.collect()
            self.notes["seconds"] = np.array(seconds)
            self.ranks.lead(lambda: self._write_chunk(evidence))
            self.tail, self.bytes, self.written = {}, 0, self.written + 1

    def _write_chunk(self, evidence: Callable[[int], Evidence]) -> None:
        """Each chunk hands its notes on to the next."""
        latest = self.request.chunks[-1] if self.written else {}
        chunk = {key: latest[key] for key in latest if key.startswith(NOTES)}
        chunk |= {NOTES + name: value for name, value in self.notes.items()}
        if self.goal >= GROWTH_BETWEEN_CHECKS * chunk.get(checked := f"{NOTES}checked_draws", 0):
            chunk.pop(f"{NOTES}flaw", None)  # a search that had not settled may have by now
            chunk |= {checked: np.array(self.goal)} | self._arrays(evidence(self.goal))
        for key, rows in self.tail.items():
            chunk[key] = rows.reshape(-1, self.chains, *rows.shape[1:]).swapaxes(0, 1).copy()
        self.request.chunks.append(chunk)

    def _series(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        system = self.system
        series, states = system.observables.recorded(points, log_prob), system.states
        quicker = states.from_observables
        members = quicker(series) if quicker else states.contain(points)
        series |= dict(zip(map(population, states.names), members.T, strict=True))
        if self.observables:
            taken = [*series, *system.definition.quantities]
            series |= evaluate(self.observables, system.space.configurations(points), taken)
        return {SERIES + name: values for name, values in series.items()}

    def _arrays(self, evidence: Evidence) -> dict[str, np.ndarray]:
        arrays = {
            f"{NOTES}entered": evidence.entered.numpy(),
            f"{NOTES}flow": np.array(evidence.flow),
        }
        if flaw := evidence.flaw:
            arrays[f"{NOTES}flaw"] = np.array([str(flaw), flaw.cause])
        if sources := evidence.probes:
            columns = Probes(*map(torch.cat, zip(*sources.values(), strict=True)))._asdict()
            points = columns.pop("points")
            columns |= self._series(points, columns.pop("log_prob"))
            if self.request.configurations:
                columns[CONFIGURATIONS] = self.system.space.configurations(points)
            arrays |= {PROBES + key: values.cpu().numpy() for key, values in columns.items()}
            counts = [len(probes.points) for probes in sources.values()]
            arrays[f"{PROBES}source"] = np.repeat(list(sources), counts)
        return arrays
