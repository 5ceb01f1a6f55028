"""Coupling layers that commute with the field's symmetry: Z2, or O(N) for N components."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad, silu

from fieldflow.core.flow import Bijection
from fieldflow.core.indexing import take
from fieldflow.core.runtime import suits_loops
from fieldflow.lattice.compiled.formulas import bounded, frames
from fieldflow.lattice.layers.basis import Basis, as_points, by_site, coordinates
from fieldflow.lattice.layers.bend import bend_sites

ODD_TERMS, EVEN_TERMS = 2, 3
OUTPUT_GAIN = 0.15


class ParityNet(nn.Module):
    """One hidden layer, from columns (..., inputs, n) to outputs that are odd, then even, in them.

    Each hidden unit sees both x and -x. Differences of the pair are odd and sums are even.
    `features` (features, inputs) is a fixed map in front. `tilted` adds biases that break parity.
    """

    def __init__(self, features: Tensor, hidden: int, odd: int, even: int, tilted: bool) -> None:
        super().__init__()
        parity = torch.cat([-torch.ones(odd, 1), torch.ones(even, 1)])
        self.features = nn.Buffer(features, persistent=False)
        self.parity = nn.Buffer(parity, persistent=False)
        self.has_bias = nn.Buffer((parity > 0) | tilted, persistent=False)
        self.weight = nn.Parameter(torch.randn(hidden, len(features)) / features.norm())
        self.bias = nn.Parameter(0.5 * torch.randn(hidden, 1))
        self.tilt = nn.Parameter(torch.zeros(hidden, 1), requires_grad=tilted)
        self.output_weight = nn.Parameter(torch.zeros(odd + even, hidden))
        self.output_bias = nn.Parameter(torch.zeros(odd + even, 1))

    def forward(self, columns: Tensor) -> Tensor:
        weight = self.weight @ self.features
        bias = torch.cat([self.bias + self.tilt, self.bias - self.tilt])
        hidden = silu(_linear(bias, torch.cat([weight, -weight]), columns))
        output_weight = torch.cat([self.output_weight, self.output_weight * self.parity], 1)
        return _linear(self.output_bias * self.has_bias, output_weight, hidden, OUTPUT_GAIN)

    def loop_weights(self) -> list[Tensor]:
        """As the compiled loops take them."""
        hidden = self.weight @ self.features, self.bias.view(-1), self.tilt.view(-1)
        return [*hidden, OUTPUT_GAIN * self.output_weight, (self.output_bias * self.has_bias).T]


class VectorNet(nn.Module):
    """`ParityNet` for vectors (sites, inputs, N, batch), under rotations.

    Each hidden unit is a weighted sum of the vectors, with a gate that reads its length. The gated
    sums give the outputs that rotate, and the gates give the invariant ones. `tilted` adds biases
    along the first component.
    """

    def __init__(self, features: Tensor, hidden: int, components: int, tilted: bool) -> None:
        super().__init__()
        self.features, self.tilted = nn.Buffer(features, persistent=False), tilted
        self.first = nn.Buffer(torch.eye(components, 1), persistent=False)
        spread = features.norm() * components**0.5
        self.weight = nn.Parameter(torch.randn(hidden, len(features)) / spread)
        self.bias = nn.Parameter(torch.randn(hidden, 1) - 0.5)
        self.tilt = nn.Parameter(torch.zeros(hidden + ODD_TERMS, 1, 1), requires_grad=tilted)
        self.output_weight = nn.Parameter(torch.zeros(ODD_TERMS + EVEN_TERMS, hidden))
        self.output_bias = nn.Parameter(torch.zeros(EVEN_TERMS, 1))

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """(sites, odd, N, batch) and (sites, even, batch)."""
        sums = _mixed(self.weight @ self.features, vectors)
        if self.tilted:
            sums = sums + self.tilt[ODD_TERMS:] * self.first
        gates = torch.sigmoid(self.bias + (sums * sums).sum(2))
        odd = _mixed(OUTPUT_GAIN * self.output_weight[:ODD_TERMS], sums * gates[:, :, None])
        if self.tilted:
            odd = odd + OUTPUT_GAIN * self.tilt[:ODD_TERMS] * self.first
        return odd, _linear(self.output_bias, self.output_weight[ODD_TERMS:], gates, OUTPUT_GAIN)


def _mixed(weight: Tensor, vectors: Tensor) -> Tensor:
    sums = torch.bmm(weight.expand(len(vectors), -1, -1), vectors.flatten(2))
    return sums.unflatten(2, vectors.shape[2:])


def _linear(bias: Tensor, weight: Tensor, columns: Tensor, gain: float = 1.0) -> Tensor:
    if columns.dim() == 2:
        return torch.addmm(bias, weight, columns, alpha=gain)
    return torch.baddbmm(bias, weight.expand(len(columns), -1, -1), columns, alpha=gain)


class Coupling(Bijection):
    """Moves the active coordinates given the others: x = c + t + w exp(s) bend((z - c) / w, a).

    The centre c and shift t are odd in the frozen coordinates; s, a and w are even. With several
    components, c and t are vectors and the bend acts on lengths.
    """

    active: Tensor
    net: Any
    components = 1

    def terms(self, columns: Tensor) -> Sequence[Tensor]:
        """c, t, s, a and log w for each active site."""
        raise NotImplementedError

    def wiring(self) -> tuple[Tensor, Tensor, Tensor]:
        """If it `has_loops`: the parts of their `Wiring`."""
        raise NotImplementedError

    def loop_weights(self) -> list[Tensor]:
        return self.net.loop_weights()

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self._moved(by_site(z, self.components), inverse=False)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._moved(by_site(x, self.components), inverse=True)

    def _moved(self, columns: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        if self.has_loops and suits_loops(columns):
            from fieldflow.lattice.compiled.couplings import FusedCoupling

            if len(columns) < self._least_dim:  # the loops do not check their indices
                raise IndexError(f"a layer needs {self._least_dim} coordinates, not {len(columns)}")
            moved, log_det = FusedCoupling.apply(
                columns, self._wiring, inverse, *self.loop_weights()
            )
            return moved.T, log_det.sum(0)
        columns = columns.contiguous()
        start, log_before, log_slope, end, log_after = frames(self.terms(columns), inverse)
        straight = (take(columns, self.active) - start) / log_before.exp()
        bent, log_det = bend_sites(straight, log_slope)
        moved = columns.index_copy(0, self.active, torch.addcmul(end, bent, log_after.exp()))
        log_det = log_det.add(log_after - log_before, alpha=self.components)
        return as_points(moved), log_det.sum(0).flatten()

    @cached_property
    def _least_dim(self) -> int:
        return 1 + max(int(indices.max(initial=0)) for indices in self._wiring[::2])

    @cached_property
    def _wiring(self) -> tuple[np.ndarray, ...]:
        kinds = np.uint32, np.float32, np.uint32
        return tuple(map(np.ascontiguousarray, (t.numpy() for t in self.wiring()), kinds))


class DenseCoupling(Coupling):
    """A coupling between two short lists of coordinates, such as the softest modes."""

    has_loops = True

    def __init__(self, active: list[int], frozen: list[int], hidden: int, tilted: bool) -> None:
        super().__init__(active=active, frozen=frozen, hidden=hidden, tilted=tilted)
        self.active = nn.Buffer(torch.tensor(active), persistent=False)
        self.frozen = nn.Buffer(torch.tensor(frozen), persistent=False)
        odd, even = ODD_TERMS * len(active), EVEN_TERMS * len(active)
        self.net = ParityNet(torch.eye(len(frozen)), hidden, odd, even, tilted)

    def terms(self, columns: Tensor) -> Sequence[Tensor]:
        outputs = bounded(self.net(take(columns, self.frozen)))
        return outputs.unflatten(0, (-1, len(self.active))).unbind()

    def wiring(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.frozen[None], torch.ones(1, len(self.frozen)), self.active[None]


class CheckerboardCoupling(Coupling):
    """Moves one colour of a lattice, with one network for each site's neighbourhood.

    It reads the other colour out to a squared distance `reach`. Across the seam of an odd side,
    neighbours of the same colour read as zero. If it is `uniform`, shifts that keep the colours
    commute with it. Otherwise each site also has biases of its own, for edges and defects.
    """

    def __init__(
        self,
        shape: Sequence[int],
        colour: int,
        reach: int,
        hidden: int,
        tilted: bool,
        uniform: bool = True,
        **geometry: Any,
    ) -> None:
        sizes = {"reach": reach, "hidden": hidden, "tilted": tilted, "uniform": uniform}
        super().__init__(shape=list(shape), colour=colour, **sizes, **geometry)
        basis, sites = Basis(shape, **geometry), coordinates(shape)
        is_active, self.components = sites.sum(1) % 2 == colour, basis.components
        steps = range(-int(reach**0.5), int(reach**0.5) + 1)
        offsets = torch.tensor(list(itertools.product(steps, repeat=len(shape))))
        offsets = offsets[(offsets.sum(1) % 2 == 1) & (offsets.square().sum(1) <= reach)]
        neighbours, signs = basis.neighbours(sites[is_active], offsets)
        signs = signs * ~is_active[neighbours]
        self.has_seam, self.uniform = bool((signs != 1).any()), uniform
        self.has_loops = self.components == 1
        self.active = nn.Buffer(is_active.nonzero()[:, 0], persistent=False)
        self.neighbours = nn.Buffer(neighbours.flatten(), persistent=False)
        self.signs = nn.Buffer(signs[..., None], persistent=False)
        # Sums over shells of equal distance join the single sites: most of the map is isotropic.
        distance = offsets.float().norm(dim=1)
        shells = one_hot(distance.unique(return_inverse=True)[1]).T
        features = 0.5 * torch.cat([0.5 * torch.eye(len(offsets)), shells]) / distance
        self.net = (
            ParityNet(features, hidden, ODD_TERMS, EVEN_TERMS, tilted)
            if self.components == 1
            else VectorNet(features, hidden, self.components, tilted)
        )
        if not uniform:
            biases = EVEN_TERMS + ODD_TERMS * (tilted and self.components == 1)
            self.site_bias = nn.Parameter(torch.zeros(len(self.active), biases, 1))

    def terms(self, columns: Tensor) -> Sequence[Tensor]:
        # With the sites outermost, a thread keeps the same ones in its cache from start to end.
        stencils = take(columns.flatten(1), self.neighbours).unflatten(0, (len(self.active), -1))
        if self.has_seam:
            stencils = stencils * self.signs
        if self.components == 1:
            return bounded(self._with_site_biases(self.net(stencils))).unbind(1)
        odd, even = self.net(stencils.unflatten(2, columns.shape[1:]))
        return *odd.unbind(1), *bounded(self._with_site_biases(even)).split(1, 1)

    def wiring(self) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.neighbours.view(self.signs.shape[:2])
        return inputs, self.signs[..., 0], self.active[:, None]

    def loop_weights(self) -> list[Tensor]:
        *others, bias = super().loop_weights()
        return [*others, self._with_site_biases(bias[..., None])[..., 0]]

    def _with_site_biases(self, outputs: Tensor) -> Tensor:
        if self.uniform:
            return outputs
        without = outputs.shape[1] - self.site_bias.shape[1]
        return outputs.add(pad(self.site_bias, (0, 0, without, 0)), alpha=OUTPUT_GAIN)
