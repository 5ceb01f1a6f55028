"""The gradients of both KL divergences. Each vanishes point by point when the flow is exact."""

import torch
from torch import Tensor

SMALLEST_FACTOR = 1e-6
LARGEST_FORCE = 3.0  # times the median


def reverse_kl_forces(flow_score: Tensor, target_score: Tensor, log_prob: Tensor) -> Tensor:
    """d KL(q || p) / d draws, given grad log q, grad log p and log p at the draws.

    This is the path gradient (Vaitl et al. 2022). It fits the shape of each mode, and is blind to
    their relative weights. No one draw with a huge force may outweigh the rest.
    """
    forces = flow_score - target_score
    size = forces.norm(dim=1, keepdim=True)
    limit = LARGEST_FORCE * size.sort(0).values[len(size) // 2]
    forces = forces * (limit / size.clamp(min=1e-30)).clamp(max=1) / len(forces)
    return torch.where(log_prob.isneginf()[:, None] | size.isinf(), 0.0, forces)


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
