"""Shapes of a ring that lie between its minima.

A twist-boat or a seven-membered ring glides along a valley, by pseudorotation. The normal modes at
its minima fit only short stretches of that, so the flow gets more shapes to start from.
"""

import torch
from torch import Tensor

from fieldflow.core.circle import widest_gap
from fieldflow.molecule.dynamics import Dynamics
from fieldflow.molecule.mechanics import Mechanics

CHAINS, MOVES, WARM_MOVES = 96, 40, 12
CANDIDATES = 512
STERNNESS = 4  # the power of a gap, so that wide ones are filled first
WARMTH = 1.3  # times the temperature


@torch.no_grad()
def wandering(mechanics: Mechanics, minima: Tensor) -> Tensor:
    """Points (points, dim) that dynamics reaches from these minima."""
    own = mechanics.like(points := minima[torch.arange(CHAINS) % len(minima)].float())

    def log_prob(points: Tensor) -> Tensor:
        energy = own.reduced_energy(own.coordinates(points))
        return own.coordinates.log_jacobian(points) - energy / WARMTH

    kernel = Dynamics(log_prob, mechanics=mechanics, temperature=WARMTH)
    generator = torch.Generator().manual_seed(0)
    kernel, state = kernel.warmed_up(kernel.start(points), WARM_MOVES, generator)
    return kernel.trace(state.position, MOVES, generator).flatten(0, 1).double()


def least_covered(known: Tensor, visited: Tensor, count: int) -> list[int]:
    """That many rows of the visited angles, each of which most shortens the others' way to one."""
    stride, visited = max(1, len(visited) // CANDIDATES), visited.float()
    to_candidates = widest_gap(visited[::stride, None], visited) ** STERNNESS
    gaps, chosen = widest_gap(known[:, None].float(), visited).amin(0) ** STERNNESS, []
    for _ in range(count):
        chosen.append(best := int(to_candidates.minimum(gaps).sum(1).argmin()))
        gaps = gaps.minimum(to_candidates[best])
    return [row * stride for row in chosen]
