"""Global moves: independence Metropolis-Hastings and i-SIR.

Their proposals do not depend on the chain, so all are drawn and weighed beforehand. Either move
then takes its candidate if a threshold exceeds the current log weight, and only that comparison
runs in sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fieldflow.core.kernel import Kernel, Visits
from fieldflow.core.options import MoveName
from fieldflow.kernels.local import uniform_like
from fieldflow.kernels.proposals import Proposals, Weighted


@dataclass(frozen=True)
class Independence(Kernel):
    """Offers each chain `fresh_draws` draws of the flow at each step."""

    proposals: Proposals
    move: MoveName = "imh"
    fresh_draws: int = 1

    def start(self, points: Tensor) -> Weighted:
        return self.start_scored(points, self.proposals.target(points))

    def start_scored(self, points: Tensor, log_prob: Tensor) -> Weighted:
        return self.proposals.weigh(points, log_prob)

    def step(self, state: Weighted, generator: torch.Generator) -> tuple[Weighted, Tensor]:
        ((state, visits),) = self.run(state, 1, generator)
        return state, visits.acceptance

    def run(
        self, state: Weighted, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[Weighted, Visits]]:
        offered = self.proposals.draw(steps * len(state.points) * self.fresh_draws, generator)
        yield self.choosing_from(offered, state, generator)

    def choosing_from(
        self, offered: Weighted, state: Weighted, generator: torch.Generator
    ) -> tuple[Weighted, Visits]:
        """As many steps as these draws of the flow are enough for."""
        chains = len(state.points)
        steps = len(offered.points) // (chains * self.fresh_draws)
        visited, moved = independence_moves(self.move, state, offered, steps, generator)
        weights = visited.log_weight, offered.log_weight[:: self.fresh_draws]
        visits = Visits(visited.points, visited.log_prob, moved.flatten(), *weights)
        return visited.take(slice(-chains, None)), visits


def independence_moves(
    move: MoveName, current: Weighted, proposals: Weighted, steps: int, generator: torch.Generator
) -> tuple[Weighted, Tensor]:
    """Run `steps` moves of every chain, on proposals laid out as (steps, chains, candidates).

    Returns the chains after each move, flat in the order (steps, chains), and whether each moved.
    """
    chains = len(current.points)
    log_weight = proposals.log_weight.view(steps, chains, -1)
    log_weight = log_weight.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    index = torch.arange(log_weight.numel(), device=log_weight.device).view_as(log_weight) + chains
    uniform = uniform_like(log_weight[..., 0], generator)
    if move == "imh":
        index, log_weight = index[..., 0], log_weight[..., 0]
        threshold = log_weight - uniform.log()
    else:
        # Choosing among all points by weight is choosing one candidate, then Barker's rule.
        threshold = log_weight.logsumexp(2) + uniform.logit()
        gumbel = -(-uniform_like(log_weight, generator).log()).log()
        choice = (log_weight + gumbel).argmax(2, keepdim=True)
        index, log_weight = index.gather(2, choice)[..., 0], log_weight.gather(2, choice)[..., 0]

    held, decisions = current.log_weight, []
    for bar, offered in zip(threshold, log_weight, strict=True):
        decisions.append(bar > held)
        held = torch.where(decisions[-1], offered, held)
    moved = torch.stack(decisions)
    # Indices grow with the step, so a running maximum finds each chain's latest move.
    source = torch.where(moved, index, torch.arange(chains, device=index.device)).cummax(0).values
    return Weighted.join([current, proposals]).take(source.flatten()), moved
