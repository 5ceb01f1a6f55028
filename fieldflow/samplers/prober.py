"""Making the probes: thousands of points that owe nothing to the flow, weighed by it.

estimation/coverage.py finds from them what a sampler has missed.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.core.flow import Flow
from fieldflow.core.runtime import CPU
from fieldflow.core.setup import Setup
from fieldflow.core.speedups import EAGER
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.probes import CROSSING, SEARCH, WALKERS
from fieldflow.kernels.basins import weigh_basins
from fieldflow.kernels.exchange import WARM_TRIPS
from fieldflow.kernels.local import LocalKernel
from fieldflow.kernels.proposals import Proposals, Weighted
from fieldflow.kernels.search import FoldSearch
from fieldflow.kernels.walkers import Settled, settle_walkers

PILOT_DRAWS, HEAVY_DRAWS = 1024, 64
SURE_COUNT = 3  # added to a count of draws, which may be low by chance
SHORTEST_TRACE, MOST_NUMBERS = 8, 2**26
MOST_KEPT, KEPT_NUMBERS = 512, 2**20  # from one source in one state
RARE_STATE = 0.1
SEARCH_SWEEPS, WAITING_SWEEPS = 1.5, 10  # times the square root of the draws
FAR_ABOVE = math.log(30)  # the mean weight
NEGLIGIBLE = math.log(1e-3)  # of Z, for a basin in which no chain need start


class Probes(NamedTuple):
    """One row for each probe."""

    points: Tensor
    log_prob: Tensor
    log_weight: Tensor
    walker: Tensor
    portion: Tensor
    """Of that walker's time."""
    log_least: Tensor
    log_most: Tensor
    """Bounds on the integral of p over the walker's basin, infinite where none were needed."""


class Prober:
    """All the samplers of a run share one. It is the same on every rank."""

    def __init__(self, setup: Setup, flow: Flow, least_draws: int = 0) -> None:
        """Samplers with up to `least_draws` are all judged by the same probes."""
        self.setup, self.system, self.least_draws = setup, setup.system, least_draws
        self.proposals = Proposals(setup.system.log_prob, flow)
        self.log_prob = EAGER.function(setup.system.log_prob)
        self.probes, self._by_walkers = self._once(self._probes), self._once(self._follow_walkers)
        self._by_search = self._once(self._follow_search)

    def _once[Found](self, find: Callable[[int], Found]) -> Callable[[int], Found]:
        remembered = cache(find)
        return lambda draws: remembered(max(draws, self.least_draws))

    @cached_property
    def walkers(self) -> Settled:
        return self._settled(WALKERS)

    def starts(self, chains: int, draws: int) -> Tensor:
        """A walker for each chain, leaving out those whose basins hold next to nothing."""
        points = self.walkers.points
        if WALKERS in self.probes(draws):
            worthless = self._by_walkers(draws)[1] < self._rough_log_z + NEGLIGIBLE
            points = points if worthless.all() else points[~worthless]
        points = points[torch.arange(chains, device=points.device) % len(points)]
        if self.system.explorer.folding and (half := chains // 2):
            found = self._by_search(draws)[0].flatten(0, 1)
            points[-half:] = found[torch.linspace(0, len(found) - 1, half).long().to(found.device)]
        return points

    def unsettled_search(self, draws: int) -> Withheld | None:
        if not self.system.explorer.folding or (trips := self._by_search(draws)[1]) >= WARM_TRIPS:
            return None
        made = told_apart(trips, WARM_TRIPS, 1)
        return Withheld(
            f"the search for folds has not settled: its replicas made {made} round trips each, "
            f"and {WARM_TRIPS} are needed. Train longer, or with no budget",
            Cause.UNSETTLED_SEARCH,
        )

    @cached_property
    @torch.no_grad()
    def drift(self) -> float:
        """How far log q, taken afresh at the flow's draws, surely is from what came with them."""
        gaps = self._weighed(self._pilot.points).log_weight - self._pilot.log_weight
        if not len(gaps := gaps[gaps.isfinite()]):
            return 0.0
        noise = (gaps - gaps.median()).abs().median() / math.sqrt(len(gaps))
        return max(0.0, float(gaps.median().abs() - 10 * noise))

    @torch.no_grad()
    def _probes(self, draws: int) -> dict[str, Probes]:
        """By source, enough to judge that many draws."""
        system, found, needs_walkers = self.system, {}, True
        if (crossing := system.kernels.crossing) and system.kernels.usually_cross(CPU):
            kernel = system.kernels.own(self.setup.device)[crossing]
            trace = self._trace(self._settled(CROSSING, kernel), draws, CROSSING)
            found[CROSSING] = self._thinned(self._rows(trace))
            # These chains leave a rare state at once, where local steps stay in it.
            needs_walkers = any(system.states.contain(trace[-1]).float().mean(0) < RARE_STATE)
        if needs_walkers:
            found[WALKERS] = self._by_walkers(draws)[0]
        if system.explorer.folding:
            found[SEARCH] = self._thinned(self._rows(self._by_search(draws)[0]))
        # One heavy draw of the pilot would pass for a whole mode, so the heaviest count alike.
        cap = self._pilot.log_weight.topk(HEAVY_DRAWS).values[-1]
        if (weights := self._pilot.log_weight.minimum(cap).softmax(0)).isfinite().all():
            marks = (torch.arange(PILOT_DRAWS, device=weights.device) + 0.5) / PILOT_DRAWS
            chosen = torch.searchsorted(weights.cumsum(0), marks)
            for symmetry, images in system.explorer.images(self._pilot.points[chosen]).items():
                found[symmetry] = self._thinned(self._rows(images[None])._replace(walker=chosen))
        return found

    def _follow_walkers(self, draws: int) -> tuple[Probes, Tensor]:
        """The walkers' probes, and each walker's `log_most`.

        A walker shows that its basin exists, and not how much that holds. So the basins of those
        that the flow may lack are weighed.
        """
        trace = self._trace(self.walkers, draws, WALKERS)
        probes = self._rows(trace)
        second = self._excess(Weighted(*probes[:3])).view(trace.shape[:2]).topk(2, 0).values[1]
        least, most = torch.full_like(second, -math.inf), self._most_in_known_basins(trace, probes)
        suspects = ((second > 0) & (most > self._rough_log_z + NEGLIGIBLE)).nonzero()[:, 0]
        if len(suspects):
            generator = self.setup.shared_stream("basins")
            basins = weigh_basins(self.walkers.kernel, trace[-SHORTEST_TRACE:, suspects], generator)
            # Annealing that ends among the flow's draws has weighed some other basin.
            stayed = self._excess(self._weighed(basins.found)) > 0
            least[suspects] = basins.lower.where(stayed, -math.inf)
            most[suspects] = basins.upper.minimum(most[suspects])
        probes = probes._replace(log_least=least[probes.walker], log_most=most[probes.walker])
        return self._thinned(probes), most

    def _most_in_known_basins(self, trace: Tensor, probes: Probes) -> Tensor:
        """An upper bound on the log of the integral of p over each walker's basin.

        The mean of q / p there is the basin's share of the flow's draws, over that integral. The
        share is at most that of the known basins which the walker visited. As with annealing, the
        chance that the bound is too low by more than b is below exp(-b).
        """
        log_weight, known = probes.log_weight.view(trace.shape[:2]), self.system.recipe.basins
        visited = known(probes.points).unflatten(0, trace.shape[:2]).any(0)
        if not visited.shape[1]:
            return torch.full_like(log_weight[0], math.inf)
        drawn = (visited[:, None] | ~known(self._pilot.points)).all(2).sum(1)
        log_mean = (-log_weight).nan_to_num(-math.inf).logsumexp(0) - math.log(len(trace))
        return ((drawn + SURE_COUNT) / PILOT_DRAWS).log() - log_mean

    def _follow_search(self, draws: int) -> tuple[Tensor, float]:
        """Coldest points (sweep, ladder, dim) that training never saw, and the trips so far."""
        points, kernel, _ = self.walkers
        search = FoldSearch(self.system, points, kernel, self.proposals.flow.replicas)
        generator = self.setup.shared_stream(SEARCH)
        while not search.is_warm and search.sweeps < WAITING_SWEEPS * draws**0.5:
            search.sweep(generator)
        trips = search.state.round_trips
        sweeps = SEARCH_SWEEPS * draws**0.5 if search.is_warm else 1
        sweeps = min(sweeps, MOST_NUMBERS / search.state.points[:, 0].numel())
        return torch.stack([search.sweep(generator)[0] for _ in range(math.ceil(sweeps))]), trips

    def _excess(self, weighed: Weighted) -> Tensor:
        """By how much each log weight is beyond those that the flow draws in the same state."""
        limits = weighed.log_weight.new_full((len(self.system.states.names) + 1,), -math.inf)
        strata = self._strata(self._pilot.points)
        for stratum in strata.unique():
            drawn = self._pilot.log_weight[strata == stratum]
            log_mean = drawn.logsumexp(0) - math.log(len(drawn))
            limits[stratum] = torch.maximum(drawn.max(), log_mean + FAR_ABOVE)
        return (weighed.log_weight - limits[self._strata(weighed.points)]).nan_to_num(math.inf)

    @cached_property
    def _pilot(self) -> Weighted:
        return self.proposals.draw(PILOT_DRAWS, self.setup.shared_stream("pilot"))

    @cached_property
    def _rough_log_z(self) -> Tensor:
        return self._pilot.log_weight.logsumexp(0) - math.log(PILOT_DRAWS)

    def _settled(self, source: str, kernel: LocalKernel | None = None) -> Settled:
        system, generator = self.system, self.setup.shared_stream(source)
        count, dtype = system.explorer.walkers, self.setup.dtype
        return settle_walkers(system, system.log_prob, count, dtype, generator, kernel)

    def _trace(self, walkers: Settled, draws: int, source: str) -> Tensor:
        """(move, walker, dim). What can matter to an estimate shrinks as its error does."""
        explorer = self.system.explorer
        wanted = (explorer.crossing_probes if source == CROSSING else explorer.probes) * draws**0.5
        moves = round(min(wanted, MOST_NUMBERS / self.system.dim) / len(walkers.points))
        generator = self.setup.shared_stream(f"trace of {source}")
        return walkers.kernel.trace(walkers.points, max(SHORTEST_TRACE, moves), generator)

    def _weighed(self, points: Tensor) -> Weighted:
        parts = points.split(self.proposals.batch)
        return Weighted.join([self.proposals.weigh(p, self.log_prob(p)) for p in parts])

    def _rows(self, trace: Tensor) -> Probes:
        weighed = self._weighed(trace.flatten(0, 1))
        walker = torch.arange(trace.shape[1], device=trace.device).repeat(len(trace))
        ones = torch.ones_like(weighed.log_weight)
        return Probes(*weighed, walker, ones / len(trace), -math.inf * ones, math.inf * ones)

    def _strata(self, points: Tensor) -> Tensor:
        """The first named state that holds each point, or the number of states if none does."""
        inside = torch.cat([*map(self.system.states.contain, points.split(self.proposals.batch))])
        return pad(inside, (0, 1), value=True).int().argmax(1)

    def _thinned(self, probes: Probes) -> Probes:
        """In each state all the heaviest, then ever fewer, each of which stands for more."""
        strata, rows, repeats = self._strata(probes.points), [], []
        kept = min(MOST_KEPT, max(32, KEPT_NUMBERS // self.system.dim))
        order = probes.log_weight.argsort(descending=True, stable=True)
        for stratum in strata.unique():
            own = order[strata[order] == stratum]
            edges = np.unique(np.geomspace(1, len(own) + 1, kept).round().astype(int)) - 1
            rows.append(own[torch.from_numpy((edges[:-1] + edges[1:]) // 2).to(own.device)])
            repeats.append(torch.from_numpy(np.diff(edges)).to(own.device))
        thinned = Probes(*(field[torch.cat(rows)] for field in probes))
        return thinned._replace(portion=thinned.portion * torch.cat(repeats))
