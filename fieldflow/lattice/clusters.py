"""Metropolis sweeps with Swendsen-Wang updates of the field's signs (Brower and Tamayo 1989)."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fieldflow.flows.basis import coordinates, site_index
from fieldflow.kernels.kernel import Kernel, State
from fieldflow.lattice.action import Action


@dataclass(frozen=True)
class Cluster(Kernel):
    """Each of `updates` is a sweep over the sites, then a flip of each cluster by heat bath.

    It acts on the field itself, on the CPU. Clusters remove most of the critical slowing down, and
    cross wells on a single site that no local move can. `target` must be that of `action`.
    """

    action: Action = field(kw_only=True)
    updates: int = 3

    ideal_acceptance = 0.45

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        from fieldflow.lattice.sweeps import update_fields  # numba is slow to import

        action, like = self.action, state.position
        fields = like.to("cpu", copy=True).contiguous()
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        acceptance = update_fields(
            fields.numpy(),
            _neighbours(action.shape, action.periodic),
            (action.stiffness, action.quadratic, action.quartic, action.field),
            float(self.step_size),
            self.updates,
            int(seed),
        )
        return self.start(fields.to(like.device)), torch.from_numpy(acceptance).to(like.device)


@cache
def _neighbours(shape: tuple[int, ...], periodic: bool) -> np.ndarray:
    """(sites, links): forwards along each axis, then backwards. One more site stands for a wall.

    A side of one site links the site to itself, which adds nothing to the action.
    """
    steps = torch.eye(len(shape), dtype=torch.int64)[[not periodic or side > 1 for side in shape]]
    ends = coordinates(shape)[:, None] + torch.cat([steps, -steps])
    inside = ((ends >= 0) & (ends < torch.tensor(shape))).all(2) | periodic
    return torch.where(inside, site_index(ends, shape), len(ends)).numpy().astype(np.uint32)
