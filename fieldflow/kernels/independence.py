"""Global moves: independence Metropolis-Hastings and i-SIR.

Their proposals do not depend on the chain, so all are drawn and weighed beforehand. Either move
then takes its candidate if a threshold exceeds the current log weight, and only that comparison
runs in sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.options import MoveName
from fieldflow.kernels.kernel import joined, uniform_like


class Weighted(NamedTuple):
    """Points (..., dim) with the target's log p and the log weight log p - log q, (...)."""

    points: Tensor
    log_prob: Tensor
    log_weight: Tensor

    def take(self, index: Tensor | slice) -> "Weighted":
        return Weighted(self.points[index], self.log_prob[index], self.log_weight[index])

    @staticmethod
    def join(parts: "list[Weighted]") -> "Weighted":
        return Weighted(*map(joined, zip(*parts, strict=True)))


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
