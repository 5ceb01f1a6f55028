"""Many geometries taken downhill at once, by BFGS from a model of the molecule's stiffness."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor

from fieldflow.core.target import value_and_gradient

Surface = Callable[[Tensor, Tensor], Tensor]
"""From which of the geometries these are, and their positions (atoms, 3, batch), to kJ/mol."""

# The model is springs, in kJ / mol / nm^2: along bonds, across angles, and weak in all directions.
BOND, ANGLE, SIDEWAYS, ANCHOR = 3e5, 3e4, 3e3, 100.0
ROUNDS = (15, 25, 60, 100, 100)  # of steps. Bonds turn on the way, so each makes the model anew
LONGEST_STEP = 0.03  # nm, for any atom
AT_REST = 0.1  # kJ / mol / nm, on any atom
MATRIX_NUMBERS = 2**22  # in one batch, so that its matrices stay in the cache


class Minimised(NamedTuple):
    positions: Tensor
    energy: Tensor
    is_at_rest: Tensor


def minimised(
    surface: Surface, graph: nx.Graph, positions: Tensor, rounds: tuple[int, ...] = ROUNDS
) -> Minimised:
    """From positions (atoms, 3, batch) in float64."""
    x, count = positions.permute(2, 0, 1).flatten(1).clone(), positions.shape[2]
    energy, is_at_rest = x.new_zeros(count), torch.zeros(count, dtype=torch.bool)
    springs, size = _springs(graph), max(16, MATRIX_NUMBERS // x.shape[1] ** 2 // 16 * 16)
    for steps in rounds:
        for rows in filter(len, (~is_at_rest).nonzero()[:, 0].split(size)):
            own, inverse = partial(surface, rows), _inverse_hessian(springs, x[rows])
            x[rows], energy[rows], is_at_rest[rows] = _descend(own, x[rows], inverse, steps)
    return Minimised(x.T.unflatten(0, (-1, 3)).contiguous(), energy, is_at_rest)


def _descend(
    surface: Callable[[Tensor], Tensor], x: Tensor, inverse: Tensor, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each step tries one point. If that is higher, it still corrects the Hessian."""

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
        energy, gradient = value_and_gradient(surface, x.T.unflatten(0, (-1, 3)).contiguous())
        return energy, gradient.flatten(0, 1).T.nan_to_num(0, 0, 0)

    (energy, gradient), trust = evaluate(x), torch.ones_like(x[:, :1])
    for _ in range(steps):
        if gradient.abs().max() < AT_REST:
            break
        step = -(gradient.float()[:, None] @ inverse)[:, 0].double()
        step *= trust * (LONGEST_STEP / step.abs().amax(1, keepdim=True)).clamp(max=1)
        tried, slope = evaluate(x + step)
        _correct(inverse, step.float(), (slope - gradient).float())
        is_lower = (tried < energy)[:, None]
        x, gradient = torch.where(is_lower, x + step, x), torch.where(is_lower, slope, gradient)
        energy, trust = energy.fmin(tried), torch.where(is_lower, 3 * trust, trust / 3).clamp(max=1)
    return x, energy, gradient.abs().amax(1) < AT_REST


def _correct(inverse: Tensor, step: Tensor, change: Tensor) -> None:
    """The BFGS update, in place, wherever the energy curves upwards along the step."""
    curvature = (step * change).sum(1, keepdim=True)
    is_clear = curvature > 1e-3 * step.norm(dim=1, keepdim=True) * change.norm(dim=1, keepdim=True)
    scaled, guess = torch.where(is_clear, step / curvature, 0), (change[:, None] @ inverse)[:, 0]
    other = (step + scaled * (change * guess).sum(1, keepdim=True)) / 2 - guess
    inverse.baddbmm_(torch.stack([scaled, other], 2), torch.stack([other, scaled], 1))


def _springs(graph: nx.Graph) -> Tensor:
    """The stiffness between each two atoms, (atoms, atoms)."""
    bonds = torch.tensor(nx.to_numpy_array(graph, range(len(graph)))).float()
    return (BOND * bonds).maximum(ANGLE * (bonds @ bonds > 0)).fill_diagonal_(0)


def _inverse_hessian(springs: Tensor, x: Tensor) -> Tensor:
    points, (first, second) = x.float().unflatten(1, (-1, 3)), springs.nonzero().T
    along = torch.nn.functional.normalize(points[:, first] - points[:, second], dim=2)
    blocks = springs[first, second, None, None] * along[..., None] * along[:, :, None]
    hessian = points.new_zeros(len(x), len(springs), len(springs), 3, 3)
    hessian[:, first, second] = -blocks - SIDEWAYS * torch.eye(3)
    atoms = torch.arange(len(springs))
    hessian[:, atoms, atoms] = ANCHOR * torch.eye(3) - hessian.sum(2)
    flat = hessian.transpose(2, 3).reshape(len(x), x.shape[1], -1)
    return torch.cholesky_inverse(torch.linalg.cholesky(flat)).contiguous()
