"""A map of stiff coordinates that depends on some angles."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from fieldflow.core.flow import Bijection
from fieldflow.core.indexing import take
from fieldflow.flows.dense import HARMONICS, Dense, harmonics


class GatedCoupling(nn.Module):
    """An affine coupling whose hidden units the context both shifts and scales.

    The scaling makes it a low-rank linear mixing that changes with the angles.
    """

    def __init__(self, dim: int, context: int, hidden: int) -> None:
        super().__init__()
        order = torch.randperm(dim)
        self.order, self.unorder = nn.Buffer(order), nn.Buffer(order.argsort())
        self.sizes = [dim // 2, dim - dim // 2]
        self.read = Dense(self.sizes[0], hidden)
        self.modulate = Dense(context, 2 * hidden)
        self.write = Dense(hidden, 2 * self.sizes[1], gain=0.1, silent=True)

    def forward(self, y: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        frozen, active = take(y.T, self.order).T.split(self.sizes, 1)
        gate, offset = self.modulate(context).chunk(2, 1)
        reading = self.read(frozen)
        hidden = torch.addcmul(silu(reading + offset), reading, gate)
        shift, log_scale = self.write(hidden).chunk(2, 1)
        active, log_det = _affine(active, shift, 0.5 * log_scale.tanh(), inverse)
        return take(torch.cat([frozen.T, active.T]), self.unorder).T, log_det


class GivenAngles(Bijection):
    """Shapes the coordinates after the first `soft`, which are angles that only condition it.

    Couplings make the correlations and the anharmonicity; a last affine map makes the mean
    and the scales that belong to those angles.
    """

    rate_factor = 2.5  # its path gradient is far less noisy than the angles' gradient

    def __init__(self, dim: int, soft: int, hidden: int, couplings: int) -> None:
        super().__init__(dim=dim, soft=soft, hidden=hidden, couplings=couplings)
        self.soft, stiff, features = soft, dim - soft, 2 * HARMONICS * soft
        self.first, self.second = Dense(features, hidden, gain=1.5), Dense(hidden, hidden)
        self.couplings = nn.ModuleList(
            GatedCoupling(stiff, hidden, hidden // 2) for _ in range(couplings)
        )
        self.trend = Dense(features, stiff, gain=0.3, silent=True)
        self.mean = Dense(hidden, stiff, gain=0.3, silent=True)
        self.log_scale = Dense(hidden, stiff, gain=0.1, silent=True)

    def match(self, points: Tensor) -> "GivenAngles":
        """Start from a ridge regression of the stiff coordinates on the angles' harmonics."""
        features, stiff = harmonics(points[:, : self.soft]), points[:, self.soft :]
        centre = features.mean(0)
        centred = features - centre
        ridge = 0.005 * len(points) * torch.eye(len(centre))
        slope = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ stiff)
        self.trend.weight.data.copy_(slope / self.trend.scale)
        self.trend.bias.data.copy_((stiff.mean(0) - centre @ slope) / self.trend.bias_scale)
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        angles, y = z[:, : self.soft], z[:, self.soft :]
        context, mean, log_scale = self._condition(angles)
        total = 0.0
        for coupling in self.couplings:
            y, log_det = coupling(y, context, inverse=False)
            total = total + log_det
        y, log_det = _affine(y, mean, log_scale, inverse=False)
        return torch.cat([angles, y], 1), total + log_det

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        angles, y = x[:, : self.soft], x[:, self.soft :]
        context, mean, log_scale = self._condition(angles)
        y, total = _affine(y, mean, log_scale, inverse=True)
        for coupling in reversed(self.couplings):
            y, log_det = coupling(y, context, inverse=True)
            total = total + log_det
        return torch.cat([angles, y], 1), total

    def _condition(self, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = harmonics(angles)
        context = silu(self.first(features))
        context = context + silu(self.second(context))
        return context, self.trend(features) + self.mean(context), self.log_scale(context)


def _affine(y: Tensor, shift: Tensor, log_scale: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    if inverse:
        return (y - shift) / log_scale.exp(), -log_scale.sum(1)
    return torch.addcmul(shift, y, log_scale.exp()), log_scale.sum(1)
