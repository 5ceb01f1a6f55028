"""Checking a flow that this package did not build. A wrong density biases every estimate."""

import copy

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow

POINTS = 64
REACHES = (4.0, 6.0, 12.0, 40.0)  # in standard deviations of the base
MUST_BE_FINITE = 6.0  # farther out, an overflow is harmless
TOLERANCE = 1e-4
LARGEST_JACOBIAN = 4096


def verify(flow: Flow) -> None:
    """Refuse a flow that is not invertible, or whose log-determinants are wrong."""
    flow = copy.deepcopy(flow).to("cpu", torch.float64).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    try:
        latent = flow.base.sample(POINTS, generator)
        _require_inverse(flow, latent, "on its own draws", finite=True)
        _require_log_det(flow, latent[: 3 if flow.dim <= 256 else 1])
        for reach in REACHES:
            far = _pushed_out(latent, reach, generator)
            far = far[flow.base.log_prob(far).isfinite()]
            where = f"in the tails, {reach:g} standard deviations out"
            _require_inverse(flow, far, where, finite=reach <= MUST_BE_FINITE)
    except InputError:
        raise
    except Exception as error:
        cause = "a layer has no inverse" if isinstance(error, NotImplementedError) else "it fails"
        raise InputError(f"flow: {cause}: {type(error).__name__}: {error}") from error


def _pushed_out(latent: Tensor, reach: float, generator: torch.Generator) -> Tensor:
    """Points with one coordinate each moved that far, on either side."""
    columns = torch.randperm(latent.shape[1], generator=generator)[:512].repeat(2)
    sides = torch.tensor([-reach, reach]).repeat_interleave(len(columns) // 2)
    rows = torch.arange(len(columns))
    far = latent[rows % len(latent)]
    far[rows, columns] = (latent.mean(0)[columns] + sides * latent.std(0)[columns]).to(far)
    return far


def _require_inverse(flow: Flow, latent: Tensor, where: str, finite: bool) -> None:
    if not len(latent):
        return
    points, log_det = flow.bijection(latent)
    back, inverse_log_det = flow.bijection.inverse(points)
    miss = ((back - latent).abs() / (1 + latent.abs())).amax(1)
    mismatch = (log_det + inverse_log_det).abs() / (1 + log_det.abs())
    # Where the map stretches by many orders of magnitude, rounding alone spoils the way back.
    judged = finite | ((points.abs().amax(1) < 1e6) & (log_det.abs() < 14))
    if not (miss[judged] <= TOLERANCE).all():
        raise InputError(
            f"flow: it is not invertible {where}: going there and back misses by "
            f"{miss[judged].max():.2g}. Replace the layer that is at fault"
        )
    if not (mismatch[judged] <= TOLERANCE).all():
        raise InputError(
            f"flow: the log-determinants of forward and inverse do not cancel {where}. Each "
            "direction must return its own"
        )


def _require_log_det(flow: Flow, latent: Tensor) -> None:
    if flow.dim > LARGEST_JACOBIAN:
        raise InputError(
            f"flow: {flow.dim:,} dimensions is beyond the limit of {LARGEST_JACOBIAN:,} for a flow "
            "of your own, whose whole Jacobian is checked"
        )
    for point in latent:
        rows = []
        for outputs in torch.eye(flow.dim, dtype=torch.float64).split(128):
            copies = point.repeat(len(outputs), 1).requires_grad_()
            with torch.enable_grad():
                images, claimed = flow.bijection(copies)
                rows.append(torch.autograd.grad(images, copies, outputs)[0])
        true = torch.cat(rows).slogdet().logabsdet
        if not (claimed[0] - true).abs() <= TOLERANCE * (1 + true.abs()):
            raise InputError(
                f"flow: its log-determinant is wrong: it gives {claimed[0].detach():.5g} where its "
                f"Jacobian has {true:.5g}"
            )
