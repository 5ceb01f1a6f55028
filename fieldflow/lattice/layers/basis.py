"""The free field's normal modes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldflow.core.flow import Bijection

# Along a side this short, a matrix product is several times faster than an FFT.
LONGEST_MATRIX_SIDE = 64

Boundary = Literal["periodic", "antiperiodic", "fixed", "open"]
SEAM_SIGNS = {"periodic": 1.0, "antiperiodic": -1.0, "fixed": 0.0, "open": 0.0}
"""The factor with which a site is seen from across the end of an axis."""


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


FAST_TRANSFORMS = {"periodic": hartley, "fixed": sine}


def _modes(side: int, boundary: Boundary) -> Tensor:
    """The Laplacian's orthonormal eigenvectors on one axis, (sites, modes)."""
    if transform := FAST_TRANSFORMS.get(boundary):
        return transform(torch.eye(side, dtype=torch.float64))
    index = torch.arange(side, dtype=torch.float64)
    if boundary == "open":
        waves = torch.cos(math.pi / side * (index[:, None] + 0.5) * index)
    else:
        phase = 2 * math.pi / side * (index[:, None] + 0.5) * (index + 0.5)
        waves = phase.cos() + phase.sin()
    return waves / waves.norm(dim=0)


def _momenta(side: int, boundary: Boundary) -> Tensor:
    index = torch.arange(side, dtype=torch.float64) + 0.5 * (boundary == "antiperiodic")
    if boundary == "fixed":
        return math.pi * (index + 1) / (side + 1)
    if boundary == "open":
        return math.pi * index / side
    return 2 * math.pi * (torch.minimum(index, side - index) / side)


class AxisTransform(nn.Module):
    """One axis of `Basis`. It acts on the middle axis of (before, side, after) tensors."""

    def __init__(self, side: int, boundary: Boundary) -> None:
        super().__init__()
        self.is_symmetric = boundary != "open"
        self.fast = FAST_TRANSFORMS.get(boundary) if side > LONGEST_MATRIX_SIDE else None
        if not self.fast:
            self.matrix = nn.Buffer(_modes(side, boundary), persistent=False)

    def forward(self, x: Tensor, inverse: bool) -> Tensor:
        if self.fast:
            return _Symmetric.apply(x.mT, self.fast).mT
        matrix = self.matrix.T if inverse and not self.is_symmetric else self.matrix
        return torch.bmm(matrix.expand(len(x), -1, -1), x)


class Basis(Bijection):
    """The orthonormal map from the Laplacian's modes to sites. Mode 0 is the softest.

    Every axis is `periodic` or else fixed, unless `boundaries` names each. Each site and mode has
    that many `components`, innermost. Modes that a swap of axes relates are alike if `isotropic`.
    The other layers pass these arguments on as their `geometry`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        periodic: bool = True,
        boundaries: Sequence[Boundary] | None = None,
        components: int = 1,
        isotropic: bool = True,
    ) -> None:
        usual: Boundary = "periodic" if periodic else "fixed"
        self.boundaries = tuple(boundaries or [usual] * len(shape))
        geometry = {"boundaries": self.boundaries, "components": components, "isotropic": isotropic}
        super().__init__(shape=list(shape), **geometry)
        self.shape, self.components = tuple(shape), components
        self.swaps_axes = isotropic and len(set(self.boundaries)) == 1
        self.axes = nn.ModuleList(map(AxisTransform, shape, self.boundaries))

    def transform(self, columns: Tensor, inverse: bool = False) -> Tensor:
        """Transform a (sites, ...) tensor. Layers keep the batch innermost, to vectorise."""
        x = columns
        for axis, along_axis in enumerate(self.axes):
            x = along_axis(x.reshape(math.prod(self.shape[:axis]), self.shape[axis], -1), inverse)
        return x.reshape(columns.shape)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform(z.T).T, z.new_zeros(len(z))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform(x.T, inverse=True).T, x.new_zeros(len(x))

    def momenta(self) -> Tensor:
        """The size of each mode's momentum along each axis, (modes, axes)."""
        each = map(_momenta, self.shape, self.boundaries)
        return torch.cartesian_prod(*each).reshape(-1, len(self.shape))

    def laplacian(self) -> Tensor:
        """The eigenvalue of minus the Laplacian for each mode."""
        return (2 * torch.sin(self.momenta() / 2)).square().sum(1)

    def orbit_momenta(self) -> Tensor:
        """`momenta`, but equal for all the modes that a reflection or a swap of axes relates."""
        return self.momenta().sort(1).values if self.swaps_axes else self.momenta()

    def orbits(self) -> Tensor:
        """A label for each mode, which those modes share."""
        return self.orbit_momenta().unique(dim=0, return_inverse=True)[1]

    def neighbours(self, sites: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The index of each site plus each offset, and its sign as seen from there."""
        ends = sites[:, None] + offsets
        crossings = ends.div(torch.tensor(self.shape), rounding_mode="floor").abs()
        signs = torch.tensor([SEAM_SIGNS[boundary] for boundary in self.boundaries]) ** crossings
        return site_index(ends, self.shape), signs.prod(-1)


def by_site(points: Tensor, components: int) -> Tensor:
    """Points as (sites, batch), or as (sites, components, batch) for a vector field."""
    return points.T if components == 1 else points.T.unflatten(0, (-1, components))


def as_points(columns: Tensor) -> Tensor:
    """The inverse of `by_site`."""
    return columns.flatten(end_dim=-2).T


def coordinates(shape: Sequence[int]) -> Tensor:
    """Every site's coordinates in row-major order, (sites, axes)."""
    return torch.cartesian_prod(*map(torch.arange, shape)).reshape(-1, len(shape))


def site_index(sites: Tensor, shape: Sequence[int]) -> Tensor:
    """The row-major index of coordinates (..., axes), wrapped around the lattice."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (sites % torch.tensor(shape) * torch.tensor(strides)).sum(-1)
