"""Linear layers."""

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Bijection


class Rescale(Bijection):
    """The fixed map x = scale z + shift."""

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


class Whitening(Bijection):
    """The fixed map x = centre + z M, for a matrix M with a positive determinant."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim=dim)
        self.centre = nn.Buffer(torch.zeros(dim, dtype=torch.float64))
        self.matrix = nn.Buffer(torch.eye(dim, dtype=torch.float64))
        self.inverse_matrix = nn.Buffer(torch.eye(dim, dtype=torch.float64))
        self.log_det = nn.Buffer(torch.zeros((), dtype=torch.float64))

    @classmethod
    def of(cls, centre: Tensor, matrix: Tensor) -> "Whitening":
        layer = cls(len(centre))
        inverse = {"inverse_matrix": matrix.inverse(), "log_det": matrix.logdet()}
        layer.load_state_dict({"centre": centre, "matrix": matrix, **inverse})
        return layer

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z @ self.matrix + self.centre, self.log_det.expand(len(z))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x - self.centre) @ self.inverse_matrix, -self.log_det.expand(len(x))
