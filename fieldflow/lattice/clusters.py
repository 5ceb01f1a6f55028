"""Swendsen-Wang updates of the field's signs (Brower and Tamayo 1989)."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit
from torch import Tensor

from fieldflow.lattice.action import Action


def flip_clusters(action: Action, points: Tensor, sweeps: int, rng: np.random.Generator) -> Tensor:
    """Resample the signs of the fields (batch, sites), keeping exp(-S) invariant.

    Where each site has deep wells of its own, no local move can do this.
    """
    phi = points.cpu().numpy().flatten()
    site = np.arange(phi.size).reshape(-1, *action.shape)
    if action.periodic:
        axes = range(1, site.ndim)
        here = np.tile(site.ravel(), len(axes))
        there = np.concatenate([np.roll(site, 1, axis).ravel() for axis in axes])
    else:
        here, there = site[:, 1:].ravel(), site[:, :-1].ravel()
    for _ in range(sweeps):
        bonded = rng.exponential(size=here.size) < 2 * action.stiffness * phi[here] * phi[there]
        bonds = coo_array((bonded[bonded], (here[bonded], there[bonded])), shape=(phi.size,) * 2)
        count, cluster = connected_components(bonds, directed=False)
        flipped = rng.random(count) < expit(-2 * action.field * np.bincount(cluster, phi))
        phi = np.where(flipped[cluster], -phi, phi)
    return torch.from_numpy(phi).view_as(points).to(points.device)
