"""Pieces of small networks."""

import torch
from torch import Tensor, nn

HARMONICS = 3


def harmonics(angles: Tensor) -> Tensor:
    """cos(n x) and sin(n x) for the first few n: (batch, angles) -> (batch, angles * 6)."""
    multiples = angles[..., None] * torch.arange(1, HARMONICS + 1, device=angles.device)
    return torch.cat([multiples.cos(), multiples.sin()], -1).flatten(1)


class Dense(nn.Module):
    """A linear layer with weights of order one, so that one learning rate suits any width.

    A `silent` layer starts at zero, which makes the flow around it start as the identity.
    """

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, silent: bool = False) -> None:
        super().__init__()
        self.scale, self.bias_scale = gain / max(inputs, 1) ** 0.5, 0.3 * gain
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * (not silent))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight, beta=self.bias_scale, alpha=self.scale)
