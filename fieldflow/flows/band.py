"""Interactions between long-wavelength modes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Bijection
from fieldflow.flows.basis import Basis, coordinates, site_index
from fieldflow.flows.bend import bend
from fieldflow.flows.indexing import take


class Band(Bijection):
    """Bends the field that the lowest modes of a periodic lattice make on a coarser lattice.

    The modes that fit on `coarse` are filtered, taken to its sites, bent there one by one, taken
    back and rescaled. Local couplings cannot do this: they barely change the volume of smooth
    fields. The layer commutes with shifts by one coarse site, and with Z2 unless `tilted`.
    """

    def __init__(self, shape: Sequence[int], coarse: Sequence[int], tilted: bool) -> None:
        super().__init__(shape=list(shape), coarse=list(coarse), tilted=tilted)
        self.basis = Basis(coarse, periodic=True)
        index, sides = coordinates(coarse), torch.tensor(coarse)
        modes = site_index(torch.where(index > sides // 2, index - sides, index), shape)
        labels, orbit = Basis(shape, periodic=True).orbits()[modes].unique(return_inverse=True)
        self.modes = nn.Buffer(modes, persistent=False)
        self.orbit = nn.Buffer(orbit, persistent=False)
        self.log_filter = nn.Parameter(torch.zeros(len(labels)))
        self.log_gain = nn.Parameter(torch.zeros(len(labels)))
        self.log_width = nn.Parameter(torch.zeros(()))
        self.log_slope = nn.Parameter(torch.zeros(()))
        self.centre = nn.Parameter(torch.zeros(()), requires_grad=tilted)

    def match(self, spectrum: Tensor) -> "Band":
        """Start from the filter that gives the field's own spectrum, with unit variance a site."""
        scale = spectrum[self.modes]
        self.log_filter.data[self.orbit] = (scale / scale.square().mean().sqrt()).log().float()
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_gain = take(self.log_gain, self.orbit)[:, None]
        bent, log_det = self._bend(take(z.T, self.modes), self.log_slope)
        x = z.T.index_copy(0, self.modes, bent * log_gain.exp())
        return x.T, log_det + log_gain.sum()

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_gain = take(self.log_gain, self.orbit)[:, None]
        bent = take(x.T, self.modes) / log_gain.exp()
        band, log_det = self._bend(bent, -self.log_slope)
        return x.T.index_copy(0, self.modes, band).T, log_det - log_gain.sum()

    def _bend(self, band: Tensor, log_slope: Tensor) -> tuple[Tensor, Tensor]:
        weight = take((self.log_filter - self.log_width).exp(), self.orbit)[:, None]
        field, log_derivative = bend(self.basis.transform(band * weight) - self.centre, log_slope)
        return self.basis.transform(field + self.centre) / weight, log_derivative.sum(0)
