"""Z2-equivariant coupling layers."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, silu

from fieldflow.core.flow import Bijection
from fieldflow.core.indexing import take
from fieldflow.lattice.layers.basis import coordinates, site_index
from fieldflow.lattice.layers.bend import bend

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


def _linear(bias: Tensor, weight: Tensor, columns: Tensor, gain: float = 1.0) -> Tensor:
    if columns.dim() == 2:
        return torch.addmm(bias, weight, columns, alpha=gain)
    return torch.baddbmm(bias, weight.expand(len(columns), -1, -1), columns, alpha=gain)


class Coupling(Bijection):
    """Moves the active coordinates given the others: x = c + t + w exp(s) bend((z - c) / w, a).

    The centre c and shift t are odd in the frozen coordinates; s, a and w are even.
    """

    active: Tensor

    def terms(self, columns: Tensor) -> Tensor:
        """c, t, s, a and log w for each active coordinate, (5, active, batch)."""
        raise NotImplementedError

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        columns = z.T.contiguous()
        centre, shift, log_scale, log_slope, log_width = self.terms(columns).unbind()
        width = log_width.exp()
        bent, log_det = bend((take(columns, self.active) - centre) / width, log_slope)
        moved = torch.addcmul(centre + shift, bent, width * log_scale.exp())
        return columns.index_copy(0, self.active, moved).T, (log_det + log_scale).sum(0)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        columns = x.T.contiguous()
        centre, shift, log_scale, log_slope, log_width = self.terms(columns).unbind()
        width = log_width.exp()
        bent = (take(columns, self.active) - centre - shift) / (width * log_scale.exp())
        straight, log_det = bend(bent, -log_slope)
        moved = torch.addcmul(centre, straight, width)
        return columns.index_copy(0, self.active, moved).T, (log_det - log_scale).sum(0)


class DenseCoupling(Coupling):
    """A coupling between two short lists of coordinates, such as the softest modes."""

    def __init__(self, active: list[int], frozen: list[int], hidden: int, tilted: bool) -> None:
        super().__init__(active=active, frozen=frozen, hidden=hidden, tilted=tilted)
        self.active = nn.Buffer(torch.tensor(active), persistent=False)
        self.frozen = nn.Buffer(torch.tensor(frozen), persistent=False)
        odd, even = ODD_TERMS * len(active), EVEN_TERMS * len(active)
        self.net = ParityNet(torch.eye(len(frozen)), hidden, odd, even, tilted)

    def terms(self, columns: Tensor) -> Tensor:
        return _bounded(self.net(take(columns, self.frozen))).unflatten(0, (-1, len(self.active)))


class CheckerboardCoupling(Coupling):
    """Moves one colour of a periodic lattice, with one network for each site's neighbourhood.

    It reads the other colour out to a squared distance `reach`. Shifts that keep the colours
    commute with it. Across the seam of an odd side, neighbours of the same colour read as zero.
    """

    def __init__(
        self, shape: Sequence[int], colour: int, reach: int, hidden: int, tilted: bool
    ) -> None:
        super().__init__(
            shape=list(shape), colour=colour, reach=reach, hidden=hidden, tilted=tilted
        )
        sites = coordinates(shape)
        is_active = sites.sum(1) % 2 == colour
        steps = range(-int(reach**0.5), int(reach**0.5) + 1)
        offsets = torch.tensor(list(itertools.product(steps, repeat=len(shape))))
        offsets = offsets[(offsets.sum(1) % 2 == 1) & (offsets.square().sum(1) <= reach)]
        neighbours = site_index(sites[is_active, None] + offsets, shape).flatten()
        self.has_seam = bool(is_active[neighbours].any())
        self.active = nn.Buffer(is_active.nonzero()[:, 0], persistent=False)
        self.neighbours = nn.Buffer(neighbours, persistent=False)
        # Sums over shells of equal distance join the single sites: most of the map is isotropic.
        distance = offsets.float().norm(dim=1)
        shells = one_hot(distance.unique(return_inverse=True)[1]).T
        features = torch.cat([0.5 * torch.eye(len(offsets)), shells]) / distance
        self.net = ParityNet(0.5 * features, hidden, ODD_TERMS, EVEN_TERMS, tilted)

    def terms(self, columns: Tensor) -> Tensor:
        if self.has_seam:
            columns = columns.index_fill(0, self.active, 0.0)
        # With the sites outermost, a thread keeps the same ones in its cache from start to end.
        stencils = take(columns, self.neighbours).unflatten(0, (len(self.active), -1))
        return _bounded(self.net(stencils)).transpose(0, 1)


def _bounded(outputs: Tensor) -> Tensor:
    """Keep the map well conditioned, however far out the frozen coordinates lie.

    This is 2 tanh, for which torch's own kernel takes up to ten times as long on a CPU.
    """
    return 4 * torch.sigmoid(2 * outputs) - 2
