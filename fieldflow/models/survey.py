"""What the search has found of a density, refined by short chains in each mode."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fieldflow.core.flow import Composite
from fieldflow.kernels.walkers import settling_kernel
from fieldflow.models.search import Modes, Search

WALKERS, ROUNDS, STEPS_PER_ROUND = 128, 4, 24


class Survey(NamedTuple):
    modes: Modes
    walkers: Tensor
    """At rest, (walker, mode, dim)."""
    flaw: str | None = None
    in_pieces: bool = False
    """Whether seams cut the modes into too many parts to list, so that these are only some."""
    countless: bool = False
    """The same, because the coordinates' wells combine freely."""


@torch.no_grad()
def refined(modes: Modes, search: Search, confined: bool) -> Survey:
    """Fit each Gaussian to walkers in its mode, since the curvature at one point can mislead."""
    count, generator, dim = max(4, WALKERS // len(modes)), search.generator, search.dim
    centres, matrices = modes.centres, modes.matrices

    def placed(latent: Tensor) -> Tensor:
        return (latent.view(len(modes), -1, dim) @ matrices + centres[:, None]).flatten(0, 1)

    def own_share(latent: Tensor) -> Tensor:
        """Of the density. Walkers that hopped between nested modes would blur their Gaussians."""
        points = placed(latent)
        if not confined:
            return search.target(points)
        shares = modes.log_densities(points).log_softmax(0).view(len(modes), len(modes), count)
        return search.target(points) + shares.diagonal().T.flatten()

    latent = torch.empty_like(centres.repeat(count, 1)).normal_(generator=generator)
    latent = torch.where(search.target(placed(latent)).isfinite()[:, None], latent, 0.0)
    settling = settling_kernel(own_share, Composite([]), search.differentiable)
    kernel = replace(settling.inner, target=own_share, step_size=0.5 * dim**-0.25)
    thinning, steps = settling.stride, settling.stride * STEPS_PER_ROUND // 2
    for _ in range(ROUNDS):
        kernel, state = kernel.warmed_up(kernel.start(latent), steps, generator)
        trace = []
        for step in range(steps):
            state, _ = kernel.step(state, generator)
            if step % thinning == 0:
                trace.append(state.position.view(len(modes), count, dim))
        mean, root = _moments(torch.cat(trace, 1), independent=3 * count)
        latent = torch.linalg.solve(root, trace[-1] - mean[:, None], left=False).flatten(0, 1)
        centres, matrices = centres + (mean[:, None] @ matrices)[:, 0], root @ matrices
    walkers = placed(latent).view(len(modes), count, dim).transpose(0, 1)
    return Survey(replace(modes, centres=centres, matrices=matrices), walkers)


def _moments(trace: Tensor, independent: int) -> tuple[Tensor, Tensor]:
    """The mean and a root of the covariance, each kept only as far as it stands above the noise."""
    mean, eye = trace.mean(1), torch.eye(trace.shape[2]).to(trace)
    centred = trace - mean[:, None]
    covariance = centred.mT @ centred / trace.shape[1]
    spread = covariance.diagonal(dim1=1, dim2=2).clamp(min=1e-4).sqrt()
    correlation = covariance / (spread[:, None] * spread[:, :, None]) * (1 - eye)

    def shrunk(values: Tensor, entries: int) -> Any:
        signal = values.flatten(1).square().sum(1).clamp(min=1e-300)
        factor = (1 - 2 * entries / independent / signal).clamp(0, 0.99)
        return values * factor.view(-1, *[1] * (values.ndim - 1))

    dim = len(eye)
    root = torch.linalg.cholesky(eye + shrunk(correlation, dim * (dim - 1))).mT
    return shrunk(mean / spread, dim) * spread, root * shrunk(spread.log(), dim).exp()[:, None]
