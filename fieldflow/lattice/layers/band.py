"""Interactions between long-wavelength modes."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Bijection, Composite
from fieldflow.core.indexing import take
from fieldflow.lattice.layers.basis import (
    SEAM_SIGNS,
    Basis,
    as_points,
    by_site,
    coordinates,
    site_index,
)
from fieldflow.lattice.layers.bend import bend_sites
from fieldflow.lattice.layers.coupling import CheckerboardCoupling


class BandLayer(Bijection):
    """Moves the field that the lowest modes of a lattice make on a coarser lattice.

    The modes that fit on `coarse` are filtered, taken to its sites, moved there, taken back and
    rescaled. Local couplings cannot do this: they barely change the volume of smooth fields.
    """

    def __init__(
        self,
        shape: Sequence[int],
        coarse: Sequence[int],
        geometry: dict[str, Any],
        **arguments: Any,
    ) -> None:
        super().__init__(shape=list(shape), coarse=list(coarse), **arguments, **geometry)
        self.basis, self.geometry = Basis(coarse, **geometry), geometry
        index, sides = coordinates(coarse), torch.tensor(coarse)
        # On a ring the upper half of the indices stands for negative momenta.
        signs = torch.tensor([SEAM_SIGNS[boundary] for boundary in self.basis.boundaries])
        is_negative = (2 * index + (signs < 0) > sides) & (signs != 0)
        modes = site_index(torch.where(is_negative, index - sides, index), shape)
        labels, orbit = Basis(shape, **geometry).orbits()[modes].unique(return_inverse=True)
        self.modes = nn.Buffer(modes, persistent=False)
        self.orbit = nn.Buffer(orbit, persistent=False)
        self.log_filter = nn.Parameter(torch.zeros(len(labels)))
        self.log_gain = nn.Parameter(torch.zeros(len(labels)))
        self.log_width = nn.Parameter(torch.zeros(()))

    def move(self, field: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """The moved coarse field, laid out by site, and the log-determinant."""
        raise NotImplementedError

    def match(self, spectrum: Tensor) -> Self:
        """Start from the filter that gives the field's own spectrum, with unit variance a site."""
        scale = spectrum[self.modes]
        self.log_filter.data[self.orbit] = (scale / scale.square().mean().sqrt()).log().float()
        return self

    def momenta(self) -> Tensor:
        """Of each weight of the filter, (orbits, axes)."""
        momenta = Basis(self.arguments["shape"], **self.geometry).orbit_momenta()
        table = momenta.new_zeros(len(self.log_filter), momenta.shape[1])
        return table.index_put((self.orbit.cpu(),), momenta[self.modes.cpu()])

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        columns, log_gain = by_site(z, self.basis.components), self._of_each_mode(self.log_gain)
        moved, log_det = self._filtered_move(take(columns, self.modes), inverse=False)
        x = columns.index_copy(0, self.modes, moved * log_gain.exp())
        return as_points(x), log_det.add(log_gain.sum(), alpha=self.basis.components)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        columns, log_gain = by_site(x, self.basis.components), self._of_each_mode(self.log_gain)
        band = take(columns, self.modes) / log_gain.exp()
        moved, log_det = self._filtered_move(band, inverse=True)
        z = columns.index_copy(0, self.modes, moved)
        return as_points(z), log_det.sub(log_gain.sum(), alpha=self.basis.components)

    def _filtered_move(self, band: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        weight = self._of_each_mode((self.log_filter - self.log_width).exp())
        field, log_det = self.move(self.basis.transform(band * weight), inverse)
        return self.basis.transform(field, inverse=True) / weight, log_det

    def _of_each_mode(self, weights: Tensor) -> Tensor:
        return take(weights, self.orbit).view(-1, *[1] * min(2, self.basis.components))


class Band(BandLayer):
    """Bends each coarse site. It commutes with shifts by one of them, and Z2 unless `tilted`."""

    def __init__(
        self, shape: Sequence[int], coarse: Sequence[int], tilted: bool, **geometry: Any
    ) -> None:
        super().__init__(shape, coarse, geometry, tilted=tilted)
        self.log_slope = nn.Parameter(torch.zeros(()))
        self.centre = nn.Parameter(torch.zeros(()), requires_grad=tilted)
        self.first = nn.Buffer(torch.eye(self.basis.components, 1), persistent=False)

    def move(self, field: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        centre = self.centre * self.first
        bent, log_det = bend_sites(field - centre, -self.log_slope if inverse else self.log_slope)
        return bent + centre, log_det.sum(0).flatten()


class CoupledBand(BandLayer):
    """Moves each colour of the coarse lattice given the other, so it needs shifts by two."""

    compile_payback = 100.0

    def __init__(
        self,
        shape: Sequence[int],
        coarse: Sequence[int],
        reach: int,
        hidden: int,
        tilted: bool,
        uniform: bool = True,
        **geometry: Any,
    ) -> None:
        sizes: Any = {"reach": reach, "hidden": hidden, "tilted": tilted, "uniform": uniform}
        super().__init__(shape, coarse, geometry, **sizes)
        self.couplings = Composite(
            CheckerboardCoupling(coarse, colour, **sizes, **geometry) for colour in (0, 1)
        )

    def move(self, field: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        moved, log_det = (self.couplings.inverse if inverse else self.couplings)(as_points(field))
        return by_site(moved, self.basis.components), log_det
