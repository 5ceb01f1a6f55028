"""The last layer of a flow for a quartic action."""

from typing import Any

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Bijection

# Of the strength times the mean of phi^2. More would pull apart a site's own two wells.
STRONGEST = 0.25


class QuarticTails(Bijection):
    """The fixed map from z to x with z^2 = x^2 + c x^4 at each site, for a `strength` c.

    The other layers leave Gaussian tails, and this makes them fall as exp(-x^4).

    >>> QuarticTails(2.0).inverse(torch.tensor([[-2.0]]))[0]
    tensor([[-6.]])
    """

    def __init__(self, strength: float) -> None:
        super().__init__(strength=strength)
        self.strength = nn.Buffer(torch.tensor(strength, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_identity_if_missing)

    @classmethod
    def of(cls, quartic: float, spectrum: Tensor) -> "QuarticTails":
        """Gives a site the action's own term in x^4, if the field has this spectrum."""
        power = spectrum.square()
        precision = power.reciprocal().mean()  # of one site, given all the others
        return cls(float(min(2 * quartic / precision, STRONGEST / power.mean())))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        root = (1 + 4 * self.strength * z * z).sqrt()
        ratio = (0.5 + 0.5 * root).sqrt()
        return z / ratio, (ratio / root).log().sum(1, dtype=torch.float64)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        square = 1 + self.strength * x * x
        ratio = square.sqrt()
        return x * ratio, ((2 * square - 1) / ratio).log().sum(1, dtype=torch.float64)


def _identity_if_missing(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A training checkpoint from release 0.4.0 or before is of a flow without this layer."""
    state.setdefault(prefix + "strength", torch.zeros(()))
