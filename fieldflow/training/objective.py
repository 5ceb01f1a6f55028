"""The gradients of both KL divergences. Each vanishes point by point when the flow is exact."""

import torch
from torch import Tensor

SMALLEST_FACTOR = 1e-6


def reverse_kl_forces(flow_score: Tensor, target_score: Tensor) -> Tensor:
    """d KL(q || p) / d draws, given grad log q and grad log p at the draws.

    This is the path gradient (Vaitl et al. 2022). It fits the shape of each mode, and is blind to
    their relative weights.
    """
    return (flow_score - target_score) / len(flow_score)


def excess(log_weight: Tensor) -> Tensor:
    """(p - q) / (p + q) at points of which half follow p and half follow q.

    The target's normalisation is fixed by the mean being zero, as in bridge sampling.
    """
    log_z = log_weight.sort().values[len(log_weight) // 2]
    for _ in range(4):
        log_z = log_z + 2 * torch.tanh((log_weight - log_z) / 2).mean()
    return torch.tanh((log_weight - log_z) / 2)


def forward_kl_factors(excess: Tensor) -> Tensor:
    """d KL(p || q) / d log q at walkers and draws pooled. No factor is zero.

    Since q is normalised, the gradient -E_p[grad log q] equals -integral (p - q) grad log q. The
    second form has far less noise than maximum likelihood on the walkers alone.
    """
    factors = 2 * (excess.mean() - excess)
    return factors.abs().clamp(min=SMALLEST_FACTOR).copysign(factors) / len(factors)
