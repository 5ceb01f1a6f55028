"""Starting a field's flow from one that was trained on another size or at other couplings."""

import torch
from torch import Tensor, nn

from fieldflow.core.flow import Flow
from fieldflow.lattice.layers.band import BandLayer
from fieldflow.lattice.layers.basis import Basis
from fieldflow.lattice.layers.coupling import Coupling

SPECTRAL_WEIGHTS = ("log_filter", "log_gain")


def grid_of(flow: Flow) -> Basis | None:
    """The layer that says what lattice the flow was made for."""
    return next((layer for layer in flow.bijection.layers if isinstance(layer, Basis)), None)


@torch.no_grad()
def inherit(flow: Flow, source: Flow) -> Flow:
    """Copy the interactions into an untrained flow, which keeps its own spectrum and wells.

    Layers are paired from the fine end, so each keeps the length scale that it was trained on.
    """
    layers = (
        [layer for layer in reversed(f.bijection.layers) if isinstance(layer, Coupling | BandLayer)]
        for f in (flow, source)
    )
    for ours, theirs in zip(*layers, strict=False):
        if type(ours) is not type(theirs):
            break
        given = dict(theirs.named_parameters())
        for name, weight in ours.named_parameters():
            value = given.get(name, weight).cpu()
            if name in SPECTRAL_WEIGHTS:
                value = _interpolate(value, theirs.momenta(), ours.momenta())
            if weight.requires_grad and weight.shape == value.shape:
                weight.copy_(value)
    return flow


def _interpolate(values: Tensor, known: Tensor, wanted: Tensor) -> Tensor:
    """Inverse-distance weights, which leave the value at a known momentum as it is."""
    rows = []
    for part in wanted.split(1024):
        closeness = (torch.cdist(part, known) + 1e-9) ** -6
        rows.append(nn.functional.normalize(closeness, p=1) @ values.double())
    return torch.cat(rows)
