"""The smooth scalar nonlinearity of the field flows."""

import torch
from torch import Tensor


def bend(u: Tensor, log_slope: Tensor) -> tuple[Tensor, Tensor]:
    """y = asinh(a sinh u) and log dy/du, for a = exp(log_slope).

    The map is odd, with slope a at zero and 1 in the tails. Negating `log_slope` inverts it.

    >>> y, _ = bend(torch.tensor([0.5, -200.0]), torch.tensor(1.0))
    >>> bend(y, torch.tensor(-1.0))[0]
    tensor([   0.5000, -200.0000])
    """
    # exp(|u|) is factored out of sinh and cosh, which would overflow.
    sign = torch.ones_like(u).copysign(u.detach())
    decay = torch.exp(-2 * sign * u)
    half_slope = 0.5 * log_slope.exp()
    sinh = half_slope * (1 - decay)
    cosh = torch.addcmul(decay, sinh, sinh).sqrt()
    bent = torch.addcmul(u, sign, torch.log(sinh + cosh))
    return bent, torch.log(half_slope * (1 + decay) / cosh)


def bend_sites(field: Tensor, log_slope: Tensor) -> tuple[Tensor, Tensor]:
    """Bend each site of a field (sites, batch), or each vector's length in (sites, N, batch).

    Also gives the log-determinant at each site, with the axes of `log_slope`.
    """
    if field.dim() == 2:
        return bend(field, log_slope)
    length = lengths(field)
    return stretched(field, length, *bend(length, log_slope))


def lengths(vectors: Tensor) -> Tensor:
    """Of vectors (..., N, batch), as (..., 1, batch). They are never quite zero."""
    return (vectors.square().sum(-2, keepdim=True) + 1e-12).sqrt()


def stretched(
    vectors: Tensor, old: Tensor, new: Tensor, log_slope: Tensor
) -> tuple[Tensor, Tensor]:
    """The vectors with new lengths, and the log-determinant from log d new / d old."""
    ratio = new / old
    return vectors * ratio, log_slope.add(ratio.log(), alpha=vectors.shape[-2] - 1)
