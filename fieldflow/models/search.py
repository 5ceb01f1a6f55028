"""Finding a density's modes and their scales, wherever they lie and however narrow they are.

Newton's method is blind to units. Its derivatives are differences over one standard deviation,
which also serves a density with kinks, float32 noise or no gradient.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.target import Target, value_and_gradient

ITERATIONS = 60
STRIDES = [4.0**power for power in range(-6, 3)]
FIRST_RADII = (1, 1, 1, 3, 3, 10, 100, 10_000)
ROUNDS, SCREENINGS, FARTHEST, FEWEST_STARTS = 4, 16, 200.0, 4
NEGLIGIBLE = 25.0  # in log mass, below the heaviest mode
BOUND_DRAWS, PARENTS = 16, 16
HEAVIER = 3.0  # in log mass, which is more than the noise of two bounds on one mode
LEVEL = 1e-5  # in log density
AXIS_LENGTHS = [4.0**power for power in range(-22, 6)]  # relative to the coordinate
# Shares of the way from one peak to another. The valley beside a narrow peak is close to it.
WAYPOINTS = [4.0**-power for power in range(3, 9)] + [share / 16 for share in range(1, 16)]


class NowhereFinite(InputError):
    """The search has no point from which to start."""

    tried: Tensor


@dataclass(frozen=True)
class Modes:
    """The Gaussians centre + z matrix, heaviest first, and the peaks that they belong to."""

    centres: Tensor
    matrices: Tensor
    log_masses: Tensor
    """Lower bounds, from each Gaussian's ELBO."""
    peaks: Tensor
    peak_matrices: Tensor
    peak_log_masses: Tensor

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, index: Tensor | slice | list[int]) -> "Modes":
        return Modes(*(getattr(self, field.name)[index] for field in fields(self)))

    def __add__(self, other: "Modes") -> "Modes":
        names = [field.name for field in fields(self)]
        return Modes(*(torch.cat([getattr(self, n), getattr(other, n)]) for n in names))

    def by_weight(self) -> "Modes":
        return self[self.log_masses.argsort(descending=True, stable=True)]

    def latent(self, points: Tensor) -> Tensor:
        """The points in each Gaussian's units, (mode, point, dim)."""
        return (points - self.centres[:, None]) @ self._inverses

    def log_densities(self, points: Tensor) -> Tensor:
        """Of each Gaussian times its mass, (mode, point)."""
        return self._log_heights[:, None] - self.latent(points).square().sum(2) / 2

    @cached_property
    def _inverses(self) -> Tensor:
        return torch.linalg.inv_ex(self.matrices).inverse

    @cached_property
    def _log_heights(self) -> Tensor:
        return self.log_masses - log_volume(self.matrices)


@dataclass
class Search:
    target: Target
    dim: int
    differentiable: bool
    generator: torch.Generator

    @property
    def climbers(self) -> int:
        """How many starts can be afforded at once."""
        work = self.dim**2 * (1 if self.differentiable else self.dim)
        return max(8, min(128, 2**18 // work))

    @torch.no_grad()
    def modes(self, guesses: Tensor | None, scatter: bool) -> Modes:
        """Climb from the guesses and, to `scatter`, from all around and then around the finds."""
        count = self.climbers
        starts = [] if guesses is None else [guesses.double()]
        if scatter:
            starts.append(self._first_starts(count))
        if not len(found := self.climb(torch.cat(starts))):
            raise InputError(
                "system: no mode was found. Either log_prob cannot be normalised, or it needs "
                "bounds or starting_points"
            )
        found = self._merged(found)
        for _ in range(ROUNDS if scatter else 0):
            known, found = len(found), self.extended(found, self._strays(found, count))
            if len(found) <= known:
                break
        return found

    @torch.no_grad()
    def extended(self, found: Modes, starts: Tensor) -> Modes:
        return self._merged(found + self.climb(starts)) if len(starts) else found

    def recombined(self, found: Modes, enough: int) -> tuple[Modes, bool]:
        """With the modes near points that take each coordinate from one of two heavy peaks.

        Also whether that still gave new ones when there were over `enough`. Wells that combine
        freely have more modes than any search could list.
        """
        for _ in range(ITERATIONS):
            if len(found) < 2:
                break
            parents = found.peaks[:PARENTS]
            first, second = parents[self.noise(2, self.climbers, len(parents)).argmax(2)]
            children = torch.where(self.noise(self.climbers, self.dim) > 0, first, second)
            known, found = found, self.extended(found, children[self.target(children).isfinite()])
            # A far heavier mode shortens the list, since it makes the others negligible.
            if len(found) <= len(known) and found.log_masses[0] < known.log_masses[0] + HEAVIER:
                return known, False
            if len(found) > enough:
                return found, True
        return found, False

    def _first_starts(self, count: int) -> Tensor:
        """At all distances from zero. If the density is zero at nearly all, many more are tried."""
        starts = self.noise(count, self.dim) * self._cycle(FIRST_RADII, count)[:, None]
        for _ in range(SCREENINGS):
            if self.target(starts).isfinite().sum() >= FEWEST_STARTS:
                break
            more = self.noise(min(2**10, 2**17 // self.dim), self.dim)
            # Like coordinates tend to overflow on the same side, so some points have one sign.
            more[::4] = more[::4].abs() * more[::4, :1].sign()
            more = more * 1e6 ** torch.special.ndtr(self.noise(len(more), 1))
            starts = torch.cat([starts, more[self.target(more).isfinite()][:count]])
        return starts

    def _merged(self, found: Modes) -> Modes:
        """One for each peak. A climb that stuck, as on an edge, takes a peak that lies uphill."""
        found = distinct(found)
        heights = self.target(found.peaks)
        order = heights.argsort(descending=True, stable=True)
        owners = torch.arange(len(found), device=order.device)
        for rank, top in enumerate(order.tolist(), 1):
            lower = order[rank:][owners[order[rank:]] == order[rank:]]
            # A level way joins the points of one flat top, but not a plateau to a peak on it.
            floors = heights - LEVEL * (heights > heights[top] - LEVEL).to(heights)
            for share in WAYPOINTS:
                if len(lower):
                    between = found.peaks[lower].lerp(found.peaks[top], share)
                    lower = lower[self.target(between) > floors[lower]]
            owners[lower] = int(owners[top])
        tops = found[owners]
        return distinct(replace(found, peaks=tops.peaks, peak_matrices=tops.peak_matrices))

    def _strays(self, found: Modes, count: int) -> Tensor:
        """Of many points at all distances, some from which no known mode lies uphill.

        This costs two evaluations a point, and so reaches far smaller basins than climbing does.
        """
        strays = []
        for _ in range(SCREENINGS):
            size = min(2**13, 2**17 // self.dim)
            shape = (2, len(found), max(1, size // (2 * len(found))))
            reach = FARTHEST ** torch.special.ndtr(self.noise(*shape, 1))
            about_modes, about_zero = reach * self.noise(*shape, self.dim)
            about_modes = found.centres[:, None] + about_modes @ found.matrices
            points = torch.stack([about_modes, about_zero]).permute(2, 1, 0, 3).flatten(0, 2)
            strays.append(self.astray(points, found))
        return torch.cat(strays)[:count]

    def astray(self, points: Tensor, found: Modes) -> Tensor:
        """Those from which no known mode lies uphill."""
        height = self.target(points)
        for peak in found.peaks:
            stray = height.isfinite() & (self.target(points.lerp(peak, 0.05)) < height)
            points, height = points[stray], height[stray]
            if not len(points):
                break
        return points

    def climb(self, points: Tensor) -> Modes:
        """Each start keeps the best Gaussian on its way up, since a peak may be a funnel's neck."""
        height = self.target(points)
        if not height.isfinite().any():
            error = NowhereFinite(
                "system: log_prob is not finite at any of the points that were tried. Give "
                "bounds, or starting_points at which it is"
            )
            error.tried = points
            raise error
        points, height = points[height.isfinite()], height[height.isfinite()]
        scales = torch.ones_like(points)
        matrices = scales.diag_embed()
        centres, best_matrices, bound = points.clone(), matrices.clone(), height - math.inf
        active = torch.arange(len(points), device=points.device)
        for _ in range(ITERATIONS):
            x, old = points[active], scales[active]
            slope, matrices[active], scales[active] = self.curvature(x, old)
            matrix, fresh = matrices[active], self._bound(x, matrices[active])
            better = active[fresh > bound[active]]
            centres[better], best_matrices[better] = points[better], matrices[better]
            bound[active] = torch.maximum(fresh, bound[active])

            step = slope[:, None] @ matrix.mT @ matrix
            moved, top = self._best_stride(x, step[:, 0])
            # On a straight slope or a steep wall, the curvature says nothing of how far to go.
            promise, gain = torch.linalg.vecdot(slope, step[:, 0]), top - height[active]
            misled = (promise > 1) & (gain < STRIDES[0] * promise)
            if misled.any():
                moved[misled], top[misled] = self._along_axes(moved[misled], slope[misled])
            rising = top > height[active] + 1e-3
            points[active], height[active] = moved, top
            active = active[rising | ((scales[active] / old).log().abs().amax(1) > 0.5)]
            if not len(active):
                break
        laplace = height + log_volume(matrices)
        found = Modes(centres, best_matrices, bound, points, matrices, laplace)
        return found[bound.isfinite() & (scales.amax(1) <= 1e30)]

    def _best_stride(self, points: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The highest of some multiples of each step, and its height."""
        trials = points[:, None] + points.new_tensor([0.0, *STRIDES])[:, None] * steps[:, None]
        top, choice = self.target(trials.flatten(0, 1)).view(len(points), -1).max(1)
        return trials[torch.arange(len(points), device=points.device), choice], top

    def _along_axes(self, points: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Each coordinate finds by itself how far the density rises, and then all move at once."""
        units = ((1 + points.abs()) * slope.sign()).flatten()
        steps, best = 0 * units, self.target(points).repeat_interleave(self.dim)
        axes, going = torch.eye(self.dim).to(points), units.nonzero()[:, 0]
        for length in AXIS_LENGTHS:
            if not len(going):
                break
            trial = length * units[going]
            moved = points[going // self.dim] + trial[:, None] * axes[going % self.dim]
            height = self.target(moved)
            steps[going] = trial.where(height > best[going], steps[going])
            best[going] = height.maximum(best[going])
            going = going[height > best[going] - 1e-3 - 1e-6 * best[going].abs()]
        return self._best_stride(points, steps.view_as(points))

    def curvature(self, points: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient, a root of the inverse curvature, and scales nearer to the true ones."""
        offsets = torch.cat([scales.diag_embed(), -scales.diag_embed()], 1)
        around = torch.cat([points[:, None], points[:, None] + offsets], 1)
        slopes = self.gradient(around, scales[:, None]) * scales[:, None]
        curvature = (slopes[:, self.dim + 1 :] - slopes[:, 1 : self.dim + 1]) / 2
        blocked = ~curvature.diagonal(dim1=1, dim2=2).isfinite()  # a step left the support
        curvature = curvature.nan_to_num(0, 0, 0).clamp(-1e100, 1e100) + 16 * blocked.diag_embed()
        units = curvature.diagonal(dim1=1, dim2=2).abs().clamp(min=1e-2).rsqrt()
        curvature = curvature * units[:, None] * units[:, :, None]
        values, axes = torch.linalg.eigh((curvature + curvature.mT) / 2)
        # The absolute value makes a saddle repel. A flat direction is taken a step at a time.
        flat = torch.where(units.amax(1, keepdim=True) >= 10, 1.0, 1e-10)
        root = axes * values.abs().clamp(min=flat).rsqrt()[:, None] @ axes.mT
        slope = slopes[:, 0].nan_to_num(0, 0, 0) / scales
        return slope, root * (units * scales)[:, None], scales * units.clamp(min=0.1)

    def gradient(self, points: Tensor, scales: Tensor) -> Tensor:
        """NaN where the density is zero."""
        if self.differentiable:
            height, slope = value_and_gradient(self.target, points.flatten(0, 1))
            return torch.where(height.isfinite()[:, None], slope, math.nan).view_as(points)
        slopes = []
        for step in (0.1 * scales).diag_embed().unbind(2):
            above, below = (self.target((points + s).flatten(0, 1)) for s in (step, -step))
            slopes.append((above - below).view(points.shape[:2]) / (2 * step.sum(2)))
        return torch.stack(slopes, 2)

    def _bound(self, centres: Tensor, matrices: Tensor) -> Tensor:
        """The ELBO, from the median so that one draw beyond an edge does not decide it."""
        noise = self.noise(BOUND_DRAWS, self.dim)
        heights = self.target((centres[:, None] + noise @ matrices).flatten(0, 1))
        excess = heights.view(len(centres), -1) + noise.square().sum(1) / 2
        bound = excess.median(1).values + log_volume(matrices)
        return bound.nan_to_num(-math.inf, -math.inf, -math.inf)

    def noise(self, *shape: int) -> Tensor:
        device = self.generator.device
        return torch.randn(shape, generator=self.generator, dtype=torch.float64, device=device)

    def _cycle(self, values: tuple[int, ...], count: int) -> Tensor:
        return torch.tensor(values, device=self.generator.device).repeat(count)[:count]


def log_volume(matrices: Tensor) -> Tensor:
    return matrices.slogdet().logabsdet + matrices.shape[1] * math.log(2 * math.pi) / 2


def distinct(found: Modes, negligible: float = NEGLIGIBLE) -> Modes:
    """One for each peak that matters. Peaks are the same if each lies within the other's width."""
    heaviest = found.log_masses.max()
    found = found[torch.maximum(found.log_masses, found.peak_log_masses) >= heaviest - negligible]
    found = found.by_weight()
    gaps = (found.peaks - found.peaks[:, None]) @ torch.linalg.inv_ex(found.peak_matrices).inverse
    near = gaps.norm(dim=2) < 1.5
    same, kept = (near & near.T).tolist(), list[int]()
    for index, twins in enumerate(same):
        if not any(twins[other] for other in kept):
            kept.append(index)
    return found[kept]
