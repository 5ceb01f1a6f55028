"""The free field's normal modes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldflow.core.flow import Bijection

# Along a side this short, a matrix product is several times faster than an FFT.
LONGEST_MATRIX_SIDE = 64


def hartley(lines: Tensor) -> Tensor:
    """The orthonormal Hartley transform along the last axis: a real Fourier transform."""
    spectrum = torch.view_as_real(torch.fft.fft(lines, norm="ortho"))
    return spectrum[..., 0] - spectrum[..., 1]


def sine(lines: Tensor) -> Tensor:
    """The orthonormal sine transform (DST-I) along the last axis."""
    sites = lines.shape[-1]
    spectrum = torch.view_as_real(torch.fft.rfft(pad(lines, (1, sites + 1))))
    return -math.sqrt(2 / (sites + 1)) * spectrum[..., 1:-1, 1]


class _Symmetric(torch.autograd.Function):
    """A symmetric linear map is its own backward pass, at half the cost of autograd's for FFTs."""

    @staticmethod
    def forward(ctx: Any, lines: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.transform = transform
        return transform(lines)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.transform(gradient), None


class AxisTransform(nn.Module):
    """One axis of `Basis`. It acts on the middle axis of (before, side, after) tensors."""

    def __init__(self, side: int, periodic: bool) -> None:
        super().__init__()
        self.side = side
        self.transform = hartley if periodic else sine
        if side <= LONGEST_MATRIX_SIDE:
            matrix = self.transform(torch.eye(side, dtype=torch.float64))
            self.matrix = nn.Buffer(matrix, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.side <= LONGEST_MATRIX_SIDE:
            return torch.bmm(self.matrix.expand(len(x), -1, -1), x)
        return _Symmetric.apply(x.mT, self.transform).mT


class Basis(Bijection):
    """The orthonormal map between modes and sites, which is its own inverse and costs V log V.

    It diagonalises the Laplacian, with periodic sides or with the field held at zero beyond
    them. Mode 0 is the softest.
    """

    def __init__(self, shape: Sequence[int], periodic: bool) -> None:
        super().__init__(shape=list(shape), periodic=periodic)
        self.shape, self.periodic = tuple(shape), periodic
        self.axes = nn.ModuleList(AxisTransform(side, periodic) for side in shape)

    def transform(self, columns: Tensor) -> Tensor:
        """Transform a (sites, batch) tensor. Layers keep the batch innermost, to vectorise."""
        x = columns
        for axis, along_axis in enumerate(self.axes):
            x = along_axis(x.reshape(math.prod(self.shape[:axis]), self.shape[axis], -1))
        return x.reshape(columns.shape)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform(z.T).T, z.new_zeros(len(z))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(x)

    def momenta(self) -> Tensor:
        """The size of each mode's momentum along each axis, (modes, axes)."""
        index, sides = coordinates(self.shape).double(), torch.tensor(self.shape)
        if self.periodic:
            return 2 * math.pi * (torch.minimum(index, sides - index) / sides)
        return math.pi * (index + 1) / (sides + 1)

    def laplacian(self) -> Tensor:
        """The eigenvalue of minus the Laplacian for each mode."""
        return (2 * torch.sin(self.momenta() / 2)).square().sum(1)

    def orbits(self) -> Tensor:
        """A label for each mode, shared by modes that a reflection or a swap of axes relates."""
        return self.momenta().sort(1).values.unique(dim=0, return_inverse=True)[1]


def coordinates(shape: Sequence[int]) -> Tensor:
    """Every site's coordinates in row-major order, (sites, axes)."""
    return torch.cartesian_prod(*map(torch.arange, shape)).reshape(-1, len(shape))


def site_index(sites: Tensor, shape: Sequence[int]) -> Tensor:
    """The row-major index of coordinates (..., axes), wrapped around the lattice."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (sites % torch.tensor(shape) * torch.tensor(strides)).sum(-1)
