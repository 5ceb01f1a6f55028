"""The constrained effective potential, by integrating the mean force at fixed magnetization.

U(m) = -ln P(m) / V (O'Raifeartaigh, Wipf and Yoneyama 1986). Chains are held at each m, so they
reach the barrier between the wells however high it is.
"""

from typing import NamedTuple

import numpy as np
import scipy  # which loads each submodule on its first use
import torch
from torch import Tensor

from fieldflow.core.job import Job
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import names
from fieldflow.core.target import value_and_gradient
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.local import normal_like
from fieldflow.kernels.walkers import FILL_EVERY_MODE, settle_walkers

REPLICAS = 24  # at each m. Half start uniform, and half as two domains
MAX_GAP = 4.5  # in standard errors, between the two starts or the two halves of the run
REACH = 1.2  # of the grid, over the largest m that settled walkers have


class PotentialCurve(NamedTuple):
    """U(m) for each site, zero at its lowest. It is NaN where `reason` says that it is withheld."""

    m: np.ndarray
    value: np.ndarray
    error: np.ndarray
    reason: str | None


class MeanForce(Job):
    """A third of the steps are warm-up. Every rank does the whole job."""

    name = "effective_potential"
    saved = names("seconds", "generator", "kernel", "grid", "held", "state", "done", "sums")

    def __init__(
        self, setup: Setup, intervals: int, steps: int, limit: float | None = None
    ) -> None:
        super().__init__(setup.ranks)
        system, self.generator = setup.system, setup.shared_stream(self.name)
        self.log_prob, self.third = system.log_prob, steps // 3
        walkers, tuned, _ = settle_walkers(
            system, system.log_prob, FILL_EVERY_MODE, setup.dtype, self.generator
        )
        self.preconditioner, reach = tuned.coordinates, walkers.mean(1).abs()
        limit = limit or REACH * reach.max().item()
        self.grid = np.linspace(-limit, limit, intervals + 1).tolist()
        self.held = walkers.new_tensor(self.grid).repeat_interleave(REPLICAS)[:, None]

        # The preconditioner is linear, so m depends on one latent direction alone.
        _, normal = value_and_gradient(lambda z: self.preconditioner(z)[0].mean(1), walkers[:1])
        self.normal = normal[0] / normal.norm()
        direction = self.preconditioner(normal)[0]
        self.direction = direction / direction.mean()

        self.kernel = HMC(self._constrained, tuned.inner.step_size)
        self.state = self.kernel.start(self._starts(reach.mean()))
        self.done, self.sums = 0, walkers.new_zeros(2, len(self.held), dtype=torch.float64)

    @property
    def progress(self) -> float:
        return self.done / (3 * self.third)

    @torch.no_grad()
    def step(self) -> None:
        self.state, acceptance = self.kernel.step(self.state, self.generator)
        if self.done < self.third:
            self.kernel = self.kernel.adapted(acceptance, self.done / self.third)
        else:
            _, score = value_and_gradient(self.log_prob, self._fields(self.state.position))
            self.sums[self.done // self.third - 1] -= (score * self.direction).mean(1)
        self.done += 1

    def forces(self) -> np.ndarray:
        """dU/dm, (half of the run, m, replica). The odd replicas began as two domains."""
        return self.sums.cpu().numpy().reshape(2, -1, REPLICAS) / self.third

    def result(self) -> PotentialCurve:
        halves = self.forces()
        force, grid = halves.mean(0), np.array(self.grid)
        curves = integral(grid, force)(grid)
        lowest = int(curves.mean(1).argmin())
        curves -= curves[lowest]
        # The change from halving the grid is a generous bound on the error of the integral.
        coarse = integral(grid[::2], force.mean(1)[::2])
        bias = coarse(grid) - coarse(grid[lowest]) - curves.mean(1)
        value, error = curves.mean(1), np.hypot(_error_of_mean(curves), bias)

        gaps = [halves[1] - halves[0], force[:, ::2] - force[:, 1::2]]
        stuck = unsettled(grid, gaps, force, lowest)
        for point in stuck:
            beyond = np.sign(point - lowest) * (np.arange(len(grid)) - point) >= 0
            value[beyond] = error[beyond] = np.nan
        reason = (
            f"at m = {', '.join(f'{m:.3g}' for m in grid[stuck])} the chains have not forgotten "
            "how they began, so the integral stops there. Take more steps"
        )
        return PotentialCurve(grid, value, error, reason if len(stuck) else None)

    def _fields(self, latent: Tensor) -> Tensor:
        free = self.preconditioner(latent)[0]
        return free + (self.held - free.mean(1, keepdim=True)) * self.direction

    def _constrained(self, latent: Tensor) -> Tensor:
        """The direction that no longer moves the field is left a unit Gaussian."""
        return self.log_prob(self._fields(latent)) - 0.5 * (latent @ self.normal).square()

    def _starts(self, well: Tensor) -> Tensor:
        place = torch.linspace(-1, 1, len(self.normal), device=well.device)
        domains = torch.where(place * well < self.held, well, -well)
        domains[::2] = 0.0
        latent = self.preconditioner.inverse(domains)[0]
        latent = latent - (latent @ self.normal)[:, None] * self.normal
        return latent + normal_like(latent, self.generator)


def unsettled(
    grid: np.ndarray, gaps: list[np.ndarray], force: np.ndarray, origin: int
) -> np.ndarray:
    """The points at which one of these differences of forces, (m, replica), is not zero.

    Gaps of one sign add up in the integral from `origin`, where each alone would pass.
    """
    gaps = gaps + [(area := integral(grid, gap)(grid)) - area[origin] for gap in gaps]
    fine = [abs(gap.mean(1)) <= MAX_GAP * _error_of_mean(gap, force) for gap in gaps]
    return np.flatnonzero(~np.all(fine, 0))


def _error_of_mean(replicas: np.ndarray, scale: np.ndarray | float = 0.0) -> np.ndarray:
    """With a floor for the rounding of numbers of that scale, since a free field has no noise."""
    return replicas.std(1, ddof=1) / np.sqrt(replicas.shape[1]) + 1e-6 * np.abs(scale).max()


def integral(grid: np.ndarray, force: np.ndarray) -> "scipy.interpolate.PPoly":
    return scipy.interpolate.CubicSpline(grid, force).antiderivative()
