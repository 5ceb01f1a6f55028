"""An optimizer that bad gradients cannot harm."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from fieldflow.core.flow import Part
from fieldflow.core.snapshots import names

MOMENTUM, VARIANCE_MEMORY = 0.9, 0.99
CLIP_RATIO = 2.0


def flat(tensors: Iterable[Tensor]) -> Tensor:
    """Weights, or their gradients, as the optimizer lays them out."""
    return torch.cat([tensor.flatten() for tensor in tensors])


class GuardedAdam:
    """Adam on one flat vector, which skips and counts steps whose gradient is not finite.

    Gradients are clipped to twice their recent norm. torch.optim can skip a step only by asking
    the device for the answer, and it imports the compiler, which takes seconds.
    """

    saved = names("mean", "variance", "usual_norm", "taken", "skipped")

    def __init__(self, model: nn.Module) -> None:
        self.attach(model)
        self.mean, self.variance = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.usual_norm = self.weights.new_zeros(())
        self.taken = self.weights.new_zeros((), dtype=torch.int64)
        self.skipped = torch.zeros_like(self.taken)

    def attach(self, model: nn.Module) -> None:
        """Take charge of the weights, also after a checkpoint has replaced the model's layers."""
        self.parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self.weights = flat(self.parameters).detach() if self.parameters else torch.zeros(0)
        factors = {
            weight: part.rate_factor
            for part in model.modules()
            if isinstance(part, Part) and part.rate_factor != 1
            for weight in part.parameters()
        }
        sizes = torch.tensor([weight.numel() for weight in self.parameters], dtype=torch.int64)
        each = torch.tensor([factors.get(weight, 1.0) for weight in self.parameters])
        self.rate_factors = each.repeat_interleave(sizes).to(self.weights)
        vector_to_parameters(self.weights, self.parameters)  # they become views of the vector

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        norm = gradient.norm()
        finite = norm.isfinite()
        self.taken += finite
        self.skipped += ~finite

        usual = torch.where(self.usual_norm > 0, self.usual_norm, norm)
        clipped = torch.minimum(norm, CLIP_RATIO * usual)
        self.usual_norm = torch.where(finite, torch.lerp(usual, clipped, 0.1), self.usual_norm)
        scale = torch.where(finite, clipped / norm.clamp(min=1e-30), 0.0)
        gradient = gradient.nan_to_num(0, 0, 0).mul_(scale)

        # In place, and skipping by a factor of zero: a large flow has a million weights.
        counts, taken = finite.to(norm.dtype), self.taken.clamp(min=1)
        self.mean.lerp_(gradient, counts * (1 - MOMENTUM))
        self.variance.lerp_(gradient.square_(), counts * (1 - VARIANCE_MEMORY))
        spread = (self.variance / (1 - VARIANCE_MEMORY**taken)).sqrt_().add_(1e-8)
        rates = self.rate_factors * (counts * learning_rate / (1 - MOMENTUM**taken))
        self.weights.addcdiv_(rates.mul_(self.mean), spread, value=-1)
