"""A molecule's untrained flow, which already knows the shape of each form of its rings."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection, Composite, Flow
from fieldflow.flows.affine import Whitening
from fieldflow.flows.angles import AngleSplines
from fieldflow.flows.given_angles import GivenAngles
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.molecule.mechanics import Mechanics, stiff_scales
from fieldflow.molecule.ring_angles import FormMixture, RingAngles
from fieldflow.molecule.ring_forms import RingForms
from fieldflow.molecule.seeds import Folds

MOST_WIDE_MODES = 16
SMALLEST_CURVATURE = 0.2  # of that at the reference
WIDENING, NARROWEST_ANGLE, WIDEST_ANGLE = 1.1, 0.03, 0.3  # of a form's torsions, in radians
DEEPEST = 3.0  # in kT: no form starts with less weight than that
STEP = 0.01  # of the finite differences, in standard deviations


def first_flow(mechanics: Mechanics, all_folds: list[Folds], points: Tensor) -> Flow:
    """Soft torsions one after another, then the whitened stiff coordinates given them."""
    coordinates, dim = mechanics.coordinates, points.shape[1]
    # A ring of sp2 atoms may fold along stiff torsions, which the flow must then treat as soft.
    extra = [c for folds in all_folds for c in folds.telling if c >= coordinates.soft]
    chained, soft = coordinates.chained + len(extra), coordinates.soft + len(extra)
    order = [*range(coordinates.chained), *extra]
    order += sorted(set(range(dim)) - set(order))

    whitening = _whitening(mechanics, order, soft)
    fixed: list[Bijection] = []
    sites = [[[order.index(c) for c in folds.telling], len(folds.offsets)] for folds in all_folds]
    vibrations, *torsions = _learning_layers(dim, chained, coordinates.rotors, sites)
    for index, folds in enumerate(all_folds):
        mixture, minima = torsions[0].mixtures[index], coordinates.reference + folds.offsets
        block = [place for column in folds.columns if (place := order.index(column)) >= soft]
        fixed.append(_ring_forms(mechanics, whitening, minima, mixture, block))
    fixed.append(whitening)
    whitened = Composite(fixed).inverse(points)[0]
    layers = [layer.match(whitened[:, :soft]) for layer in torsions]
    flow = Flow(TwoSidedNormal(dim, tilted=False), [*layers, vibrations.match(whitened), *fixed])
    if all_folds:
        plain = partial(_drop_ring_forms_if_absent, coordinates.chained, coordinates.rotors)
        flow.register_load_state_dict_pre_hook(plain)
    return flow


def _learning_layers(dim: int, chained: int, rotors: int, sites: list[list]) -> list[Any]:
    """Those of the stiff coordinates, and of the soft ones if there are any."""
    width = min(256, 32 * math.ceil(dim / 24))
    vibrations = GivenAngles(dim, chained + rotors, width, couplings=4)
    if sites:
        return [vibrations, RingAngles(chained, rotors, width // 2, sites)]
    torsions = [AngleSplines(chained, rotors, width // 2)] if chained + rotors else []
    return [vibrations, *torsions]


def _drop_ring_forms_if_absent(
    chained: int, rotors: int, flow: Flow, state: dict[str, Tensor], *_: Any
) -> None:
    """A checkpoint from release 0.4.0 or before goes on with the layers that it had."""
    if not any(name.endswith(".bend") for name in state):
        layers = [*reversed(_learning_layers(flow.dim, chained, rotors, [])), Whitening(flow.dim)]
        flow.bijection = Composite(layers).to(flow.device, flow.dtype)


def _whitening(mechanics: Mechanics, order: list[int], soft: int) -> Whitening:
    """From the flow's columns, of which the first `soft` are angles, to the molecule's."""
    centre, stiff = mechanics.coordinates.reference.clone(), order[soft:]
    centre[: mechanics.coordinates.soft] = 0.0
    scales = stiff_scales(mechanics.hessian[stiff][:, stiff])
    matrix = torch.block_diag(torch.eye(soft), scales)[:, torch.tensor(order).argsort()]
    matrix[-1] *= matrix.slogdet().sign
    return Whitening.of(centre, matrix)


def _ring_forms(
    mechanics: Mechanics,
    whitening: Whitening,
    minima: Tensor,
    mixture: FormMixture,
    block: list[int],
) -> RingForms:
    """From the energy's derivatives at each minimum, which also fill the mixture."""
    angles = mixture.angles
    wide = min(MOST_WIDE_MODES, len(block) // 3)
    layer = RingForms(minima.shape[1], angles, block, len(minima), wide)
    turns, axes = whitening.matrix[angles], whitening.matrix[block]
    centres, _ = whitening.inverse(minima)
    for form, (minimum, centre) in enumerate(zip(minima, centres, strict=True)):

        def gradient(steps: Tensor, along: Tensor = axes, minimum: Tensor = minimum) -> Tensor:
            return (
                mechanics.gradients(minimum + STEP * steps, in_loops=True) @ along.T / mechanics.kt
            )

        steps = torch.cat([turns, axes])
        own, second = _hessian(gradient, steps).split([len(angles), len(block)], 1)
        mixed, hessian = second.split([len(angles), len(block)])
        curvature, vectors = torch.linalg.eigh(hessian)
        scales = vectors * curvature.clamp(min=SMALLEST_CURVATURE).rsqrt() @ vectors.T
        rotation = torch.linalg.svd(scales @ axes, full_matrices=False).U
        modes, slope = rotation.T @ scales, -mixed @ scales @ scales
        leading = torch.cat([turns + slope @ axes, modes[:wide] @ axes])
        mixture.centre[form] = centre[angles]
        mixture.whitening[form] = _triangular_whitening(own[: len(angles)] + slope @ mixed.T)
        layer.centre[form], layer.slope[form] = centre[angles], slope
        layer.mean[form] = centre[block] - gradient(0 * axes[:1])[0] @ scales @ scales
        layer.rotation[form], layer.log_det[form] = rotation, scales.logdet()
        layer.modes[form], layer.inverse_modes[form] = modes, modes.inverse()
        layer.bend[form] = -_second_derivatives(gradient, leading) @ modes[wide:].T / 2
    depths = mechanics.energy(mechanics.coordinates(minima)) / mechanics.kt
    mixture.log_weight.data.copy_((depths.min() - depths).clamp(min=-DEEPEST))
    return layer


def _hessian(gradient: Callable[[Tensor, Tensor], Tensor], axes: Tensor) -> Tensor:
    return (gradient(axes, axes) - gradient(-axes, axes)) / (2 * STEP)


def _triangular_whitening(hessian: Tensor) -> Tensor:
    curvature, vectors = torch.linalg.eigh(hessian)
    variances = (curvature / WIDENING**2).clamp(WIDEST_ANGLE**-2, NARROWEST_ANGLE**-2).reciprocal()
    return torch.linalg.cholesky(vectors * variances @ vectors.T).inverse().tril()


def _second_derivatives(function: Callable[[Tensor], Tensor], directions: Tensor) -> Tensor:
    """Along each pair of directions, (directions^2, outputs)."""
    count = len(directions)
    first, second = torch.triu_indices(count, count)
    steps = directions[first] + directions[second]
    even = function(steps) + function(-steps) - 2 * function(0 * steps[:1])
    table = even.new_empty(count, count, even.shape[1])
    table[first, second] = table[second, first] = even / STEP**2
    own = table.diagonal().T / 4
    return ((table - own - own[:, None]) / 2).flatten(0, 1)
