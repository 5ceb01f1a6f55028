"""Walkers: chains that start in every mode of a system, and come to rest there with no flow."""

from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Bijection, Composite
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.core.target import Target, pullback
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.local import LocalKernel
from fieldflow.kernels.random_walk import RandomWalk

FILL_EVERY_MODE = 64
RANDOM_STEPS_PER_TRAJECTORY = 16


class Settled(NamedTuple):
    """Walkers at rest, and their tuned kernel."""

    points: Tensor
    kernel: PulledBack
    entered: Tensor
    """For each named state, whether a walker started or came to rest in it."""


def settling_kernel(target: Target, coordinates: Bijection, differentiable: bool) -> PulledBack:
    """HMC in those coordinates if there is a gradient, and otherwise a random walk."""
    latent = pullback(target, coordinates)
    if differentiable:
        return PulledBack(HMC(latent), coordinates)
    return PulledBack(RandomWalk(latent), coordinates, RANDOM_STEPS_PER_TRAJECTORY)


def settle_walkers(
    system: System,
    target: Target,
    count: int,
    dtype: torch.dtype,
    generator: torch.Generator,
    own: LocalKernel | None = None,
) -> Settled:
    """Walkers started in every mode and brought to rest there.

    No flow is involved, so the walkers can judge one. One of the system's `own` kernels takes the
    place of the preconditioned one.
    """
    points = system.explorer.starting_points(target, count, generator).to(dtype)
    entered = system.states.contain(points).any(0)
    if own:
        kernel = PulledBack(own, Composite([]))
    else:
        coordinates = system.kernels.preconditioner().to(points)
        kernel = settling_kernel(target, coordinates, system.ensemble.has_gradient())
    kernel, points = kernel.settled(points, generator)
    if not target(points).isfinite().all():
        raise InputError(
            f"system: the log density is not finite in {dtype} at the starting points. Rescale "
            f"the problem{', or set precision: float64' * (dtype != torch.float64)}"
        )
    return Settled(points, kernel, entered | system.states.contain(points).any(0))


def settle_share(
    setup: Setup,
    target: Target,
    count: int,
    generator: torch.Generator,
    own: LocalKernel | None = None,
) -> Settled:
    """The first `count` / ranks walkers are this rank's. Enough follow to fill every mode."""
    share = count // setup.ranks.size
    enough = max(share, min(count, FILL_EVERY_MODE))
    settled = settle_walkers(setup.system, target, enough, setup.dtype, generator, own)
    return settled._replace(points=settled.points.roll(-setup.ranks.rank * share, 0))
