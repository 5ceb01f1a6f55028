"""Models from normflows, as flows of this package."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Base, Bijection, Flow
from fieldflow.core.runtime import CPU, seeded_globally
from fieldflow.flows.normal import StandardNormal
from fieldflow.flows.verify import verify

AnyFlow = nn.Module
"""A `Flow`, or a `normflows.NormalizingFlow`."""


class ForeignBase(Base):
    """A base of normflows, which draws from torch's global generator."""

    traceable = False

    def __init__(self, distribution: nn.Module, shape: torch.Size) -> None:
        super().__init__()
        self.distribution: Any = distribution
        self.shape, self.dim = shape, shape.numel()
        self.like = nn.Buffer(torch.zeros(()), persistent=False)  # some bases ignore `to`

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        device = generator.device if generator else CPU
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        with seeded_globally(seed, device):
            return self.distribution(count)[0].detach().flatten(1).to(self.like)

    def log_prob(self, z: Tensor) -> Tensor:
        base = self.distribution
        log_prob = base.log_prob(z.reshape(-1, *self.shape)).double()
        if type(base).__name__ == "UniformGaussian":  # whose own density ignores its edges
            outside = (2 * z.abs() > base.scale)[:, base.ind].any(1)
            log_prob = log_prob.masked_fill(outside, -torch.inf)
        return log_prob


class ForeignLayers(Bijection):
    """All the layers of `model`. normflows' own passes would add log-determinants in float32."""

    traceable = False
    rate_factor = 0.15  # its networks' weights are small, where ours are of order one

    def __init__(self, model: Any, shapes: tuple[torch.Size, torch.Size], scales: bool) -> None:
        super().__init__()
        self.model, self.shapes, self.scales = model, shapes, scales

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z, total = z.reshape(-1, *self.shapes[0]), z.new_zeros(len(z), dtype=torch.float64)
        if self.scales:
            base = self.model.q0
            z, total = base.loc + base.log_scale.exp() * z, total + base.log_scale.sum()
        for layer in self.model.flows:
            z, log_det = layer(z.clone())  # some layers write into their input
            total = total + log_det
        return z.flatten(1), total

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, total = x.reshape(-1, *self.shapes[1]), x.new_zeros(len(x), dtype=torch.float64)
        for layer in reversed(self.model.flows):
            x, log_det = layer.inverse(x.clone())
            total = total + log_det
        if self.scales:
            base = self.model.q0
            x, total = (x - base.loc) / base.log_scale.exp(), total - base.log_scale.sum()
        return x.flatten(1), total


def as_flow(given: nn.Module) -> Flow:
    """A checked flow. A model from normflows is copied, and so is never changed."""
    flow = given if isinstance(given, Flow) else _wrap(given)
    if not flow.verified:
        verify(flow)
        flow.verified = True
    return flow


def _wrap(given: nn.Module) -> Flow:
    nf = sys.modules.get("normflows")
    if nf is None or not isinstance(given, nf.NormalizingFlow):
        raise InputError(
            f"flow: {type(given).__name__} is neither a fieldflow.Flow nor a "
            "normflows.NormalizingFlow"
        )
    if isinstance(given.q0, nf.distributions.GaussianPCA):
        raise InputError("flow: GaussianPCA's density is not that of its draws. Use another base")
    model = copy.deepcopy(given).eval()  # dropout or batch statistics would make q random
    weights = [weight for weight in model.state_dict().values() if weight.is_floating_point()]
    like = max(weights, key=Tensor.element_size, default=torch.zeros(()))
    model.to(like)  # normflows makes some of its weights in float64
    with torch.no_grad(), seeded_globally(0):
        try:  # this pass also sets up any ActNorm
            shapes = model.q0(2)[0].shape[1:], model.sample(256)[0].shape[1:]
        except Exception as error:
            raise InputError(f"flow: it cannot draw: {type(error).__name__}: {error}") from error
    # A diagonal Gaussian becomes a layer, which leaves NeuTra a latent space of unit scale.
    scales = type(model.q0) is nf.distributions.DiagGaussian and model.q0.temperature is None
    base = StandardNormal(shapes[0].numel()) if scales else ForeignBase(model.q0, shapes[0])
    return Flow(base, [ForeignLayers(model, shapes, scales)]).to(like)
