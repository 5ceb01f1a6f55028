"""Interactions between long-wavelength modes."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Bijection, Composite
from fieldflow.core.indexing import take
from fieldflow.lattice.layers.basis import Basis, coordinates, site_index
from fieldflow.lattice.layers.bend import bend
from fieldflow.lattice.layers.coupling import CheckerboardCoupling


class BandLayer(Bijection):
    """Moves the field that the lowest modes of a periodic lattice make on a coarser lattice.

    The modes that fit on `coarse` are filtered, taken to its sites, moved there, taken back and
    rescaled. Local couplings cannot do this: they barely change the volume of smooth fields.
    """

    def __init__(self, shape: Sequence[int], coarse: Sequence[int], **arguments: Any) -> None:
        super().__init__(shape=list(shape), coarse=list(coarse), **arguments)
        self.basis = Basis(coarse, periodic=True)
        index, sides = coordinates(coarse), torch.tensor(coarse)
        modes = site_index(torch.where(index > sides // 2, index - sides, index), shape)
        labels, orbit = Basis(shape, periodic=True).orbits()[modes].unique(return_inverse=True)
        self.modes = nn.Buffer(modes, persistent=False)
        self.orbit = nn.Buffer(orbit, persistent=False)
        self.log_filter = nn.Parameter(torch.zeros(len(labels)))
        self.log_gain = nn.Parameter(torch.zeros(len(labels)))
        self.log_width = nn.Parameter(torch.zeros(()))

    def move(self, field: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """The moved coarse field (sites, batch), and the log-determinant."""
        raise NotImplementedError

    def match(self, spectrum: Tensor) -> Self:
        """Start from the filter that gives the field's own spectrum, with unit variance a site."""
        scale = spectrum[self.modes]
        self.log_filter.data[self.orbit] = (scale / scale.square().mean().sqrt()).log().float()
        return self

    def momenta(self) -> Tensor:
        """Of each weight of the filter, (orbits, axes)."""
        momenta = Basis(self.arguments["shape"], periodic=True).momenta().sort(1).values
        table = momenta.new_zeros(len(self.log_filter), momenta.shape[1])
        return table.index_put((self.orbit.cpu(),), momenta[self.modes.cpu()])

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_gain = take(self.log_gain, self.orbit)[:, None]
        moved, log_det = self._filtered_move(take(z.T, self.modes), inverse=False)
        x = z.T.index_copy(0, self.modes, moved * log_gain.exp())
        return x.T, log_det + log_gain.sum()

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_gain = take(self.log_gain, self.orbit)[:, None]
        band, log_det = self._filtered_move(take(x.T, self.modes) / log_gain.exp(), inverse=True)
        return x.T.index_copy(0, self.modes, band).T, log_det - log_gain.sum()

    def _filtered_move(self, band: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        weight = take((self.log_filter - self.log_width).exp(), self.orbit)[:, None]
        field, log_det = self.move(self.basis.transform(band * weight), inverse)
        return self.basis.transform(field) / weight, log_det


class Band(BandLayer):
    """Bends each coarse site. It commutes with shifts by one of them, and Z2 unless `tilted`."""

    def __init__(self, shape: Sequence[int], coarse: Sequence[int], tilted: bool) -> None:
        super().__init__(shape, coarse, tilted=tilted)
        self.log_slope = nn.Parameter(torch.zeros(()))
        self.centre = nn.Parameter(torch.zeros(()), requires_grad=tilted)

    def move(self, field: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        bent, log_slope = bend(field - self.centre, -self.log_slope if inverse else self.log_slope)
        return bent + self.centre, log_slope.sum(0)


class CoupledBand(BandLayer):
    """Moves each colour of the coarse lattice given the other, so it needs shifts by two."""

    compile_payback = 100.0

    def __init__(
        self, shape: Sequence[int], coarse: Sequence[int], reach: int, hidden: int, tilted: bool
    ) -> None:
        super().__init__(shape, coarse, reach=reach, hidden=hidden, tilted=tilted)
        self.couplings = Composite(
            CheckerboardCoupling(coarse, colour, reach, hidden, tilted) for colour in (0, 1)
        )

    def move(self, field: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        moved, log_det = (self.couplings.inverse if inverse else self.couplings)(field.T)
        return moved.T, log_det
