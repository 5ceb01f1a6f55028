"""The nonlinearity of the field flows, on scalars and on vectors."""

from torch import Tensor

from fieldflow.lattice.compiled.formulas import bend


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
