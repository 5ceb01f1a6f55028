"""Linear layers that act on each coordinate."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldflow.core.flow import Bijection


class Rescale(Bijection):
    """The fixed map x = scale z + shift, which gives a field its units."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim=dim)
        self.scale = nn.Buffer(torch.ones(dim, dtype=torch.float64))
        self.shift = nn.Buffer(torch.zeros(dim, dtype=torch.float64))

    @classmethod
    def of(cls, scale: Tensor, shift: Tensor | float = 0.0) -> "Rescale":
        layer = cls(len(scale))
        layer.scale.copy_(scale)
        layer.shift.add_(shift)
        return layer

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z * self.scale + self.shift, self._log_det().expand(len(z))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x - self.shift) / self.scale, -self._log_det().expand(len(x))

    def _log_det(self) -> Tensor:
        return self.scale.double().log().sum()


class Profile(Bijection):
    """Gives a well its shape: x_k = exp(s_k) z_k + a_k z_0 + b_k for every mode k > 0.

    The offsets b break Z2, and stay zero unless `tilted`.
    """

    def __init__(self, dim: int, tilted: bool) -> None:
        super().__init__(dim=dim, tilted=tilted)
        self.log_scale = nn.Parameter(torch.zeros(dim - 1))
        self.shear = nn.Parameter(torch.zeros(dim - 1))
        self.offset = nn.Parameter(torch.zeros(dim - 1), requires_grad=tilted)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, log_det = self._terms(z)
        return z * scale + shift, log_det

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, log_det = self._terms(x)
        return (x - shift) / scale, -log_det

    def _terms(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_scale, shear, offset = pad(torch.stack([self.log_scale, self.shear, self.offset]), (1, 0))
        log_det = log_scale.sum(dtype=torch.float64).expand(len(z))
        return log_scale.exp(), torch.addcmul(offset, z[:, :1], shear), log_det
