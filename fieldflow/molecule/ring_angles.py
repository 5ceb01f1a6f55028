"""A density on torsions that starts from a Gaussian about each form of each ring."""

import math

import torch
from torch import Tensor, nn

from fieldflow.core.circle import wrap
from fieldflow.core.flow import Part
from fieldflow.core.indexing import take
from fieldflow.flows.angles import BINS, AngleSplines

FEWEST_FORMS = 6  # in a conditional. Each angle that is known rules out half of the forms or more
LOG_FLOOR = math.log(1e-4)  # so that the network can still learn a form that was not found


class FormMixture(Part):
    """The conditionals, in the order of `angles`, of a mixture with learned weights.

    A ring's torsions depend on each other sharply, and a network alone loses forms before it has
    learned that.
    """

    rate_factor = 3.0

    def __init__(self, angles: list[int], forms: int) -> None:
        super().__init__()
        self.angles, self.columns = angles, nn.Buffer(torch.tensor(angles), persistent=False)
        self.grid = nn.Buffer(torch.linspace(-math.pi, math.pi, BINS + 1)[:-1], persistent=False)
        self.centre = nn.Buffer(torch.zeros(forms, len(angles)))
        self.whitening = nn.Buffer(torch.eye(len(angles)).repeat(forms, 1, 1))
        self.log_weight = nn.Parameter(torch.zeros(forms))

    def forward(self, angles: Tensor, wanted: list[int], is_learning: bool) -> Tensor:
        """The log densities (wanted, batch, bins). The whitening is lower triangular."""
        own = take(angles.detach().T, self.columns)
        gaps = wrap(own - self.centre[..., None])
        white, sharpness = self.whitening @ gaps, self.whitening.diagonal(0, 1, 2)[..., None]
        fits = sharpness.log() - white.square() / 2
        log_weight = self.log_weight if is_learning else self.log_weight.detach()
        rows = []
        for place in map(self.angles.index, wanted):
            batch = slice(None if place else 1)  # the first angle's density is the same for all
            kept = min(len(fits), max(FEWEST_FORMS, len(fits) >> place))
            so_far, forms = (log_weight[:, None] + fits[:, :place, batch].sum(1)).topk(kept, 0)
            steep = sharpness[forms, place, 0]
            mean = own[place, batch] - white[:, place, batch].gather(0, forms) / steep
            bells = steep.square()[..., None] * ((self.grid - mean[..., None]).cos() - 1)
            heights = so_far.log_softmax(0) + steep.log()
            density = (heights[..., None] + bells).clamp(min=LOG_FLOOR).exp().sum(0)
            rows.append(density.log().expand(len(angles), -1))
        return torch.stack(rows)


class RingAngles(AngleSplines):
    """`sites` gives the columns and the number of forms of each ring system."""

    def __init__(self, chained: int, rotors: int, hidden: int, sites: list[list]) -> None:
        super().__init__(chained, rotors, hidden)
        self.arguments |= {"sites": sites}
        self.mixtures = nn.ModuleList(FormMixture(*site) for site in sites)

    def starting_density(self, angles: Tensor, group: slice, is_learning: bool) -> Tensor:
        columns = range(self.count)[group]
        rows = {column: self.prior[column].expand(len(angles), -1) for column in columns}
        for mixture, (own, _) in zip(self.mixtures, self.arguments["sites"], strict=True):
            if wanted := [column for column in own if column in columns]:
                rows |= zip(wanted, mixture(angles, wanted, is_learning), strict=True)
        return torch.stack(list(rows.values()))
