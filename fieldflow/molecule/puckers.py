"""How a ring is puckered, in the coordinates of Cremer and Pople (1975)."""

import math

import torch
from torch import Tensor, nn

from fieldflow.core.indexing import take
from fieldflow.molecule.parameters import constant


class Pucker(nn.Module):
    """Positions (atoms, 3, batch) -> a row for each of `names`, in nm and degrees.

    Every ring has an amplitude. One of five atoms or more has the phase of its pseudorotation.
    One of six also has theta, which is 0 and 180 in the chairs, and 90 in boats and twist-boats.
    """

    def __init__(self, ring: list[int], name: str) -> None:
        super().__init__()
        kinds = ["amplitude", "phi", "theta"][: {4: 1, 6: 3}.get(len(ring), 2)]
        self.names = [f"{name}_{kind}" for kind in kinds]
        self.periodic = self.names[1:2]
        turn = torch.arange(len(ring), dtype=torch.float64) * (2 * math.pi / len(ring))
        waves = [turn.sin(), turn.cos(), (2 * turn).cos(), -(2 * turn).sin(), (3 * turn).cos()]
        self.atoms, self.waves = constant(torch.tensor(ring)), constant(torch.stack(waves))

    def forward(self, positions: Tensor) -> Tensor:
        x = take(positions, self.atoms)
        x = x - x.mean(0)
        normal = torch.linalg.cross(*torch.tensordot(self.waves[:2], x, 1), dim=0)
        heights = (x * normal).sum(1) / normal.norm(dim=0)
        cos, sin, alternating = self.waves[2:] @ heights
        angles = [sin.atan2(cos), (math.sqrt(2) * cos.hypot(sin)).atan2(alternating)]
        return torch.stack([heights.norm(dim=0), *map(torch.rad2deg, angles)][: len(self.names)])
