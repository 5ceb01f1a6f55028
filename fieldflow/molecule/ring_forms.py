"""The shape of a ring's stiff coordinates in each of its forms."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldflow.core.flow import Bijection
from fieldflow.core.indexing import take


class RingForms(Bijection):
    """A fixed map of the columns `block`, which the form nearest to the columns `angles` chooses.

    It makes that form's normal modes. The bond that closes a ring bends their valley, so the
    narrow modes also shift by a quadratic in the angles and the first `wide` modes.
    """

    def __init__(
        self, dim: int, angles: list[int], block: list[int], forms: int, wide: int
    ) -> None:
        super().__init__(dim=dim, angles=angles, block=block, forms=forms, wide=wide)
        self.wide, size, leading = wide, len(block), len(angles) + wide
        order = torch.tensor(block + sorted(set(range(dim)) - set(block)))
        self.angles = nn.Buffer(torch.tensor(angles), persistent=False)
        self.order = nn.Buffer(order, persistent=False)
        self.unorder = nn.Buffer(order.argsort(), persistent=False)
        self.sizes = [size, dim - size]

        def for_each_form(*shape: int) -> Tensor:
            return nn.Buffer(torch.zeros(forms, *shape, dtype=torch.float64))

        self.centre, self.log_det = for_each_form(len(angles)), for_each_form()
        self.mean, self.slope = for_each_form(size), for_each_form(len(angles), size)
        self.rotation, self.bend = for_each_form(size, size), for_each_form(leading**2, size - wide)
        self.modes, self.inverse_modes = for_each_form(size, size), for_each_form(size, size)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        form, gaps, mean = self._nearest(z)
        block, rest = take(z.T, self.order).T.split(self.sizes, 1)
        modes = _times(block, self.rotation, form)
        block = mean + _times(modes + self._shift(modes, gaps, form), self.modes, form)
        return take(torch.cat([block.T, rest.T]), self.unorder).T, self.log_det[form]

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        form, gaps, mean = self._nearest(x)
        block, rest = take(x.T, self.order).T.split(self.sizes, 1)
        modes = _times(block - mean, self.inverse_modes, form)
        block = _times(modes - self._shift(modes, gaps, form), self.rotation.mT, form)
        return take(torch.cat([block.T, rest.T]), self.unorder).T, -self.log_det[form]

    def _nearest(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each point's form, its angles' distances from that form's, and the block's mean."""
        angles = take(points.T, self.angles).T
        form = (angles[:, None] - self.centre).cos().sum(2).argmax(1)
        gaps = (angles - self.centre[form]).sin()
        return form, gaps, self.mean[form] + _times(gaps, self.slope, form)

    def _shift(self, modes: Tensor, gaps: Tensor, form: Tensor) -> Tensor:
        leading = torch.cat([gaps, modes[:, : self.wide]], 1)
        products = (leading[:, :, None] * leading[:, None]).flatten(1)
        return pad(_times(products, self.bend, form), (self.wide, 0))


def _times(rows: Tensor, matrices: Tensor, form: Tensor) -> Tensor:
    """Each row times its own form's matrix, with no shape that depends on the data."""
    chosen = form[:, None] == torch.arange(len(matrices), device=form.device)
    products = (rows @ matrices.transpose(0, 1).flatten(1)).unflatten(1, (len(matrices), -1))
    return torch.where(chosen[..., None], products, 0.0).sum(1)
