"""Finding components that hold weight but have no peak of their own: a slab under a spike.

A climb follows height, and so passes them by. Here each known Gaussian is heated and chilled by
factors up to thousands, and then relaxes to the nearest maximum of its ELBO, which follows weight.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fieldflow.models.search import NEGLIGIBLE, Modes, Search, log_volume

OCTAVES, RUNGS_PER_OCTAVE = 13, 3
ROUNDS, ITERATIONS, MOST_SHARPENED, MOST_SCANNED, MOST_NEW = 3, 30, 32, 16, 8
FULL_MATRIX_DIMENSIONS = 128
AT_REST = 0.02  # the last change in each standard deviation and of the centre, relatively
SMALLEST_DIP, LEAST_INSIDE = 0.03, 0.4
ZERO_DENSITY = -1e30


@dataclass
class Nested:
    search: Search

    @torch.no_grad()
    def added_to(self, climbed: Modes) -> Modes:
        """With the hidden components, or unchanged if there are none."""
        known = self._sharpened(climbed)
        seeds, before = known[:MOST_SCANNED], len(known)
        for _ in range(ROUNDS):
            count = len(known)
            found = self._relaxed(*self._starts(seeds))
            found = found[found.log_masses > known.log_masses.max() - NEGLIGIBLE]
            for index in found.log_masses.argsort(descending=True).tolist():
                one = found[[index]]
                if len(known) < before + MOST_NEW and self._is_new(one, known) and self._fits(one):
                    known = known + one
            if not len(seeds := known[count:]):
                break
        return known.by_weight() if len(known) > before or self.any_among(known) else climbed

    @torch.no_grad()
    def any_among(self, modes: Modes) -> bool:
        """Whether a narrow mode lies within a broad one, and is not just its tapering end."""
        within = modes.latent(modes.centres).norm(dim=2) < math.sqrt(self.search.dim) + 2
        volumes = log_volume(modes.matrices)
        pairs = (within & (volumes[:, None] > volumes + 1)).nonzero()[:MOST_NEW].tolist()
        return any(
            self._fits(modes[[broad]]) and self._dips_between(modes[[broad]], modes[[narrow]])
            for broad, narrow in pairs
        )

    @cached_property
    def _noise(self) -> Tensor:
        """With the exact mean and variances, so that one step fits a Gaussian exactly."""
        dim = self.search.dim
        if dim > FULL_MATRIX_DIMENSIONS:
            half = self.search.noise(16, dim)
            half = half / half.square().mean(0).sqrt()
        else:
            pairs = max(96, dim + 16)
            half = torch.linalg.qr(self.search.noise(pairs, dim)).Q * math.sqrt(pairs)
        return torch.cat([half, -half])

    def _sharpened(self, climbed: Modes) -> Modes:
        """A climb can end with a Gaussian between two components' widths, which hides them both."""
        first = climbed[:MOST_SHARPENED]
        relaxed = self._relaxed(first.centres.clone(), first.matrices.clone())
        relaxed = replace(relaxed, peaks=first.peaks)
        better = [
            index
            for index in range(len(first))
            if relaxed.log_masses[index].isfinite()
            and self._fits(relaxed[[index]])
            and not self._dips_between(relaxed[[index]], first[[index]])
        ]
        known = climbed[:0]
        for index in better:
            if not len(known) or self._is_new(relaxed[[index]], known):
                known = known + relaxed[[index]]
        rest = [index for index in range(len(climbed)) if index not in better]
        return (known + climbed[rest]).by_weight()

    def _starts(self, seeds: Modes) -> tuple[Tensor, Tensor]:
        """The widths at which the ELBO has a maximum, and as many others as the cost allows."""
        dim, middle = self.search.dim, OCTAVES * RUNGS_PER_OCTAVE
        rungs = torch.arange(-middle, middle + 1, device=seeds.centres.device)
        factors = 2 ** (rungs.double() / RUNGS_PER_OCTAVE)
        work = len(seeds) * dim**2 * (1 if self.search.differentiable else dim)
        octaves_apart = min(OCTAVES, 1 + len(seeds) // 2 + work // 4000)
        regular = (rungs % (octaves_apart * RUNGS_PER_OCTAVE) == 0) & (rungs != 0)
        starts = []
        for centre, peak, matrix in zip(seeds.centres, seeds.peaks, seeds.matrices, strict=True):
            centres = torch.where(rungs[:, None] < 0, peak, centre)
            points = centres[:, None] + factors[:, None, None] * (self._noise @ matrix)
            bound = _elbo(self._excess(points)) + dim * factors.log()
            chosen = regular.clone()
            chosen[1:-1] |= (bound[1:-1] > bound[:-2]) & (bound[1:-1] > bound[2:])
            starts.append((centres[chosen], factors[chosen, None, None] * matrix))
        return torch.cat([c for c, _ in starts]), torch.cat([m for _, m in starts])

    def _relaxed(self, centres: Tensor, matrices: Tensor) -> Modes:
        """By Newton's method with derivatives averaged over each. No rest means no mass."""
        active = torch.arange(len(centres), device=centres.device)
        rested = torch.zeros_like(active, dtype=torch.bool)
        pace, last = torch.ones_like(centres[:, :1]), torch.zeros_like(centres)
        for _ in range(ITERATIONS):
            shift, stretches, axes, inside = self._newton(centres[active], matrices[active])
            change = stretches.log().abs().amax(1).maximum(shift.square().mean(1).sqrt())
            # Where the density is far from Gaussian, full steps swing to and fro.
            move = torch.linalg.vecdot(axes.square(), stretches.log()[:, None]) + shift
            swings = torch.linalg.vecdot(move, last[active])[:, None] < 0
            pace[active] = (pace[active] * torch.where(swings, 0.6, 1.1)).clamp(max=1)
            last[active] = move
            centres[active] += ((pace[active] * shift)[:, None] @ matrices[active])[:, 0]
            stretch = axes * (stretches ** pace[active])[:, None] @ axes.mT
            matrices[active] = stretch @ matrices[active]
            rested[active] = inside & (change < AT_REST)
            if not len(active := active[inside & (change >= AT_REST)]):
                break
        masses = torch.full_like(centres[:, 0], -math.inf)
        if rested.any():
            masses[rested] = self._log_masses(centres[rested], matrices[rested])
        return Modes(centres, matrices, masses, centres, matrices, masses)

    def _newton(self, centres: Tensor, matrices: Tensor) -> tuple[Tensor, ...]:
        """In each Gaussian's units: the step, factors for its widths, and their axes.

        Last comes whether enough of it lies where the density is not zero.
        """
        noise = self._noise
        points = centres[:, None] + noise @ matrices
        # Differences must be short beside the narrowest axis, which may be oblique.
        steps = 0.01 / torch.linalg.inv_ex(matrices).inverse.norm(dim=2)
        slopes = self.search.gradient(points, steps[:, None]) @ matrices.mT
        usable = slopes.abs().amax(2) < -ZERO_DENSITY
        slopes = torch.where(usable[:, :, None], slopes, -noise)  # beyond an edge, ask no change
        if self.search.dim > FULL_MATRIX_DIMENSIONS:
            values = -(noise * slopes).mean(1)
            axes = torch.ones_like(values).diag_embed()
        else:
            curvature = -noise.T @ slopes / len(noise)
            values, axes = torch.linalg.eigh((curvature + curvature.mT) / 2)
        stretches = values.abs().clamp(min=1e-12).rsqrt()
        shift = (slopes.mean(1, keepdim=True) @ axes * stretches[:, None].square() @ axes.mT)[:, 0]
        # Growing by stages, a chilled Gaussian reaches the very top while it can see a spike there.
        stretches = torch.where(values > 0, stretches.clamp(max=16), 2.0)
        return shift, stretches, axes, usable.double().mean(1) > LEAST_INSIDE

    def _fits(self, one: Modes) -> bool:
        """Whether it has the shape of the density, unlike one that spans several modes."""
        excess = self._excess(one.centres[:, None] + self._noise @ one.matrices)
        low, high = excess.nanquantile(excess.new_tensor([0.25, 0.75]))
        return bool(high - low < 0.5 + 0.6 * math.sqrt(self.search.dim))

    def _is_new(self, one: Modes, known: Modes) -> bool:
        """Whether it holds weight that the known modes lack, and is more than the tail of one."""
        points = one.centres + self._noise @ one.matrices[0]
        heights = self.search.target(points)
        points, heights = points[heights > ZERO_DENSITY], heights[heights > ZERO_DENSITY]
        explained = known.log_densities(points)
        if (heights - explained.logsumexp(0)).median() < math.log(2):
            return False
        nearest = explained.median(1).values.argsort(descending=True)[:MOST_NEW]
        return all(self._dips_between(one, known[[index]]) for index in nearest.tolist())

    def _dips_between(self, one: Modes, other: Modes) -> bool:
        """Whether the ELBO falls and rises again as one Gaussian turns into the other."""
        _, ratios, axes = torch.linalg.svd(other.matrices[0] @ one.matrices[0].inverse())
        way = torch.linspace(0, 1, 17).to(ratios)[:, None]
        matrices = (ratios**way)[:, :, None] * (axes @ one.matrices[0])
        masses = self._log_masses(one.centres.lerp(other.centres, way), matrices)
        rim = masses.cummax(0).values.minimum(masses.flip(0).cummax(0).values.flip(0))
        return bool((masses < rim - SMALLEST_DIP).any())

    def _log_masses(self, centres: Tensor, matrices: Tensor) -> Tensor:
        return _elbo(self._excess(centres[:, None] + self._noise @ matrices)) + log_volume(matrices)

    def _excess(self, points: Tensor) -> Tensor:
        """Of the log density over that of the noise, which the points follow. NaN if it is zero."""
        heights = self.search.target(points.flatten(0, 1)).view(len(points), -1)
        return heights.where(heights > ZERO_DENSITY, math.nan) + self._noise.square().sum(1) / 2


def _elbo(excess: Tensor) -> Tensor:
    """Less the volume, for the part of each Gaussian in which the density is not zero."""
    inside = excess.isfinite().double().mean(1)
    return (excess.nanmean(1) + inside.log()).nan_to_num(-math.inf, -math.inf, -math.inf)
