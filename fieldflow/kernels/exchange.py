"""Replica exchange: copies of a system at rising temperatures, which trade places."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fieldflow.core.ensemble import Ensemble
from fieldflow.core.kernel import Kernel, Visits
from fieldflow.core.snapshots import names
from fieldflow.core.target import pullback
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.independence import Independence
from fieldflow.kernels.local import uniform_like

JUMPS_PER_STEP = 4
WARM_TRIPS = 3  # round trips for each replica, each of which leaves less of where it began


class Replicas(NamedTuple):
    """Independent ladders. Each field has the axes (ladder, rung, ...), with the coldest first."""

    points: Tensor
    log_prob: Tensor
    """At the system's own temperature."""
    energy: Tensor
    """In kT of the system's own temperature."""
    label: Tensor
    """Which of its ladder's replicas is on this rung."""
    legs: Tensor
    """How often that replica has reached the top and the bottom of the ladder, in turn."""

    @property
    def round_trips(self) -> float:
        """The mean for one replica."""
        return self.legs.double().mean().item() / 2

    def reordered(self, order: Tensor) -> "Replicas":
        ladder = torch.arange(len(order), device=order.device)[:, None]
        return Replicas(*(field[ladder, order] for field in self))


@dataclass(frozen=True)
class Exchange(Kernel):
    """One step is swaps, a local move on every rung, and the flow's jumps on the coldest.

    Even pairs of rungs try to swap and then odd ones, in that fixed order. A replica then keeps
    its direction until a swap fails, which makes round trips far quicker (Syed et al. 2022).
    """

    ensemble: Ensemble
    local: PulledBack
    """Its step size has one entry for each rung, before it is scaled up for the temperature."""
    temperatures: Tensor
    jumps: Independence | None = None

    saved: ClassVar = names("local", "temperatures")

    def start(self, points: Tensor) -> Replicas:
        """From flat points, in the order (ladder, rung)."""
        label = torch.arange(len(self.temperatures), device=points.device)
        label = label.repeat(len(points) // len(label), 1)
        return self._scored(points, self.ensemble.log_prob(points), 1.0, label, 0 * label)

    def placed(self, state: Replicas, points: Tensor) -> Replicas:
        return self.start(points)._replace(label=state.label, legs=state.legs)

    def is_warm(self, state: Replicas) -> bool:
        return state.round_trips >= WARM_TRIPS

    def located(self, state: Replicas) -> tuple[Tensor, Tensor]:
        return state.points.flatten(0, 1), state.log_prob.flatten()

    def adapted(self, acceptance: Tensor, fraction: float) -> Self:
        by_rung = acceptance.view(-1, len(self.temperatures))
        return replace(self, local=self.local.adapted(by_rung, fraction))

    def step(self, state: Replicas, generator: torch.Generator) -> tuple[Replicas, Tensor]:
        state, acceptance = self.moved_locally(self._swapped(state, generator), generator)
        return self._jumped(state, generator)[0], acceptance

    def run(
        self, state: Replicas, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[Replicas, Visits]]:
        """Visits follow each replica through its swaps. All get their coldest one's weights."""
        for _ in range(steps):
            state, acceptance = self.moved_locally(self._swapped(state, generator), generator)
            state, weights = self._jumped(state, generator)
            rung = state.label.argsort(1)
            points, log_prob, energy, *_ = (field.flatten(0, 1) for field in state.reordered(rung))
            shared = (weight.repeat_interleave(rung.shape[1]) for weight in weights)
            accepted = acceptance.view_as(rung).gather(1, rung).flatten().float()
            heat = {"energy": energy, "temperature": self.temperatures[rung.flatten()]}
            yield state, Visits(points, log_prob, accepted, *shared)._replace(**heat)

    def moved_locally(self, state: Replicas, generator: torch.Generator) -> tuple[Replicas, Tensor]:
        ladders, local = len(state.points), self.local
        temperature = self.temperatures.repeat(ladders)
        target = pullback(self.ensemble.ladder([temperature]).log_prob, local.coordinates)
        steps = torch.as_tensor(local.inner.step_size).repeat(ladders)[:, None].to(state.points)
        inner = replace(local.inner, step_size=steps).heated(target, temperature[:, None].to(steps))
        hot = replace(local, inner=inner)
        chains = hot.start(state.points.flatten(0, 1))
        for _ in range(local.stride):
            chains, acceptance = hot.step(chains, generator)
        return self._scored(*hot.located(chains), temperature, *state[3:]), acceptance

    def _swapped(self, state: Replicas, generator: torch.Generator) -> Replicas:
        coldness = 1 / self.temperatures
        for first in (0, 1):
            lower = torch.arange(first, len(coldness) - 1, 2, device=coldness.device)
            gap = state.energy[:, lower] - state.energy[:, lower + 1]
            log_ratio = (coldness[lower] - coldness[lower + 1]) * gap
            swaps = (uniform_like(log_ratio, generator).log() < log_ratio).long()
            order = torch.arange(len(coldness), device=lower.device).repeat(len(swaps), 1)
            order[:, lower], order[:, lower + 1] = lower + swaps, lower + 1 - swaps
            state = state.reordered(order)
            state.legs[:, 0] += state.legs[:, 0] % 2
            state.legs[:, -1] += 1 - state.legs[:, -1] % 2
        return state

    def _jumped(self, state: Replicas, generator: torch.Generator) -> tuple[Replicas, list[Tensor]]:
        """Also log p - log q at each ladder's coldest point, and at a draw of the flow."""
        if not self.jumps:
            return state, []
        cold = self.jumps.start_scored(state.points[:, 0], state.log_prob[:, 0])
        ((cold, visits),) = self.jumps.run(cold, JUMPS_PER_STEP, generator)
        landed = self._scored(
            cold.points, cold.log_prob, 1.0, state.label[:, :1], state.legs[:, :1]
        )
        fields = (torch.cat([new, old[:, 1:]], 1) for new, old in zip(landed, state, strict=True))
        assert visits.flow_log_weight is not None
        return Replicas(*fields), [cold.log_weight, visits.flow_log_weight[: len(cold.points)]]

    def _scored(
        self,
        points: Tensor,
        log_prob: Tensor,
        temperature: Tensor | float,
        label: Tensor,
        legs: Tensor,
    ) -> Replicas:
        """From flat points and their log density at that temperature."""
        _, log_jacobian = self.ensemble.space(points)
        free = 0.0 if log_jacobian is None else log_jacobian
        energy = (temperature * (free - log_prob)).view(label.shape)
        cold = (free - energy.flatten()).view_as(energy)
        return Replicas(points.unflatten(0, label.shape), cold, energy, label, legs)
