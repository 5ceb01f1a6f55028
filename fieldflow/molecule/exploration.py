"""Finding a molecule's basins from one structure, with no flow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection
from fieldflow.core.target import Target, flattened, pullback
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.local import State, metropolis, normal_like, uniform_like
from fieldflow.molecule.coordinates import Coordinates
from fieldflow.molecule.seeds import Seeds, turns

HOTTEST, COOLEST = 6.0, 2.0  # in units of the temperature
JUMPS_PER_TORSION = 15
RING_STEPS = 60
STATE_PULL = 40.0  # in kT


@torch.no_grad()
def explore(
    target: Target,
    in_states: Callable[[Tensor], Tensor],
    coordinates: Coordinates,
    preconditioner: Bijection,
    points: Tensor,
    seeds: Seeds | None,
    generator: torch.Generator,
) -> Tensor:
    """Spread copies of one conformation over the basins, weighted as at a raised temperature.

    Bonds that turn jump to random angles, one at a time. Rings and amines cannot jump: they start
    from the seeds in turn, or else are heated. Half of the points are shared among the named states
    and pulled into them.
    """
    states = in_states(points).shape[1]
    index = torch.arange(len(points), device=points.device)
    period = 2 * max(states, 1)
    wanted = (index % period)[:, None] == torch.arange(states, device=points.device)
    if seeds:
        points = points + seeds.offsets.to(points)[turns(index, len(seeds.offsets), period)]

    def pull(points: Tensor) -> Tensor:
        return STATE_PULL * (in_states(points.detach()) & wanted).any(1)

    if coordinates.turning:
        turning = torch.tensor(coordinates.turning, device=points.device)
        state, pulled = State(points, target(points)), pull(points)
        jumps = JUMPS_PER_TORSION * len(turning)
        for jump in range(jumps):
            temperature = HOTTEST * (COOLEST / HOTTEST) ** (jump / jumps)
            which = turning[(index + jump) % len(turning), None]
            angle = 2 * math.pi * uniform_like(points[:, :1], generator) - math.pi
            moved = state.position.scatter(1, which, angle)
            proposal, moved_pull = State(moved, target(moved)), pull(moved)
            log_ratio = (proposal.log_prob - state.log_prob) / temperature + moved_pull - pulled
            state, _ = metropolis(state, proposal, log_ratio, generator)
            pulled = torch.where((state.position == moved).all(1), moved_pull, pulled)
        points = state.position

    latent, _ = preconditioner.inverse(points)
    stiff = torch.arange(points.shape[1], device=points.device) >= coordinates.soft
    shaken = latent + stiff * normal_like(latent, generator)
    latent = torch.where(target(preconditioner(shaken)[0]).isfinite()[:, None], shaken, latent)
    heated = torch.full_like(index, len(coordinates.turning) < coordinates.soft, dtype=torch.bool)
    if seeds:  # heat would scramble the forms, so it is kept for what they may have left out
        heated = (wanted & ~in_states(points).any(0)).any(1) | (not seeds.complete)
        heated &= index // len(seeds.offsets) % 2 == 1
    if heated.any():
        hot = flattened(target, HOTTEST)
        kernel = HMC(pullback(lambda x: hot(x) + pull(x), preconditioner), leapfrog_steps=16)
        state = kernel.warmed_up(kernel.start(latent), RING_STEPS, generator)[1]
        latent = torch.where(heated[:, None], state.position, latent)
    return preconditioner(latent)[0]
