"""A coupling layer and its backward pass, each in one loop.

In torch, most of a layer's time goes into writing intermediate tensors and reading them back. Here
they stay in registers, and the backward pass computes them again.

A network reads the inputs of one group, and moves that group's active coordinates. An array of
lanes has one row for each coordinate and block of points, with the blocks innermost.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.lanes import inline_all, inlined, row_access
from fieldflow.core.loops import jitted, shared_out
from fieldflow.core.rows import Rows, as_rows, filled_up, zero_rows
from fieldflow.core.target import refuse_second_derivatives
from fieldflow.lattice.compiled import formulas
from fieldflow.lattice.compiled.formulas import bend, bend_backward, bounded, bounded_slope, frames

Wiring = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each group's inputs, the signs with which it sees them, and its active coordinates."""
Weights = tuple[np.ndarray, ...]
"""The hidden units' weights, biases and tilts, the outputs' weights, and their biases."""

TERMS = 5
BLOCK = 32  # points. Each step of a move waits for the last, so fewer would leave the CPU idle
SATURATED = 32.0  # beyond this a sigmoid is flat, and the square of its exponential overflows
GROUPS_IN_A_SUM = 32  # so that no sum in float32 grows large
MOVES_PER_THREAD = 600  # of a block each. Fewer are not worth handing over

load, store, add = row_access(BLOCK)
inline_all(formulas)


class FusedCoupling(torch.autograd.Function):
    """From columns (dim, batch) to the moved ones, and parts (n, batch) of the log-determinant."""

    @staticmethod
    def forward(
        ctx: Any, columns: Tensor, wiring: Wiring, inverse: bool, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, batch = filled_up(columns, BLOCK), columns.shape[1]
        moved = x.clone()
        log_det = x.new_zeros(math.ceil(len(wiring[0]) / GROUPS_IN_A_SUM), x.shape[1])
        ctx.save_for_backward(x, *weights)
        ctx.wiring, ctx.inverse = wiring, inverse
        _run(_move, (x, moved, log_det), wiring, weights, inverse)
        return moved[:, :batch], log_det[:, :batch]

    @staticmethod
    def backward(ctx: Any, by_moved: Tensor, by_log_det: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        (x, *weights), learns = ctx.saved_tensors, any(ctx.needs_input_grad[3:])
        by_x = torch.zeros_like(x)
        by_x[:, : by_moved.shape[1]] = by_moved
        arrays = x, by_x, filled_up(by_log_det, BLOCK)
        shares = _run(_move_backward, arrays, ctx.wiring, weights, ctx.inverse, learns)
        by_weights = [
            torch.from_numpy(sum(parts)).view_as(weight) if learns else None
            for weight, *parts in zip(weights, *shares, strict=True)
        ]
        return by_x[:, : by_moved.shape[1]], None, None, *by_weights


def _run(loop: Any, arrays: tuple[Tensor, ...], wiring: Wiring, weights: Any, *flags: bool) -> list:
    blocks, rows = arrays[0].shape[1] // BLOCK, [as_rows(array, BLOCK) for array in arrays]
    numbers = tuple(weight.detach().contiguous().numpy() for weight in weights)

    def run(part: slice) -> Any:
        return loop(*rows, part.start, part.stop, blocks, wiring, numbers, *flags)

    return shared_out(run, blocks, math.ceil(MOVES_PER_THREAD / max(1, wiring[2].size)))


@jitted
def _move(
    x: Rows,
    moved: Rows,
    log_det: Rows,
    first: int,
    last: int,
    blocks: int,
    wiring: Wiring,
    weights: Weights,
    inverse: bool,
) -> None:
    (inputs, signs, active), (weight, bias, tilt, output, offset) = wiring, weights
    seen, units, odds = zero_rows(inputs.shape[1], x), zero_rows(4 * len(bias), x), np.exp(-bias)
    for group in range(len(active)):
        for block in range(first, last):
            for n in range(inputs.shape[1]):
                store(seen, n, load(x, inputs[group, n] * blocks + block) * signs[group, n])
            _hidden_units(seen, weight, bias, odds, tilt, units, False)
            for place in range(active.shape[1]):
                terms = _terms(units, output, offset, min(group, len(offset) - 1), place)
                start, log_before, log_slope, end, log_after = frames(terms, inverse)
                row = active[group, place] * blocks + block
                y, log_bent = bend((load(x, row) - start) * (-1.0 * log_before).exp(), log_slope)
                store(moved, row, end + y * log_after.exp())
                total = group // GROUPS_IN_A_SUM * blocks + block
                add(log_det, total, log_bent + (log_after - log_before))


@jitted
def _move_backward(
    x: Rows,
    by_x: Rows,
    by_log_det: Rows,
    first: int,
    last: int,
    blocks: int,
    wiring: Wiring,
    weights: Weights,
    inverse: bool,
    learns: bool,
) -> Weights:
    """`by_x` comes as a loss's slopes in the moved points, and leaves as those in `x`.

    Returns its slopes in the weights if the layer `learns`.
    """
    (inputs, signs, active), (weight, bias, tilt, output, offset) = wiring, weights
    (hidden, count), places = weight.shape, active.shape[1]
    seen, units, odds = zero_rows(count, x), zero_rows(4 * hidden, x), np.exp(-bias)
    by_units, by_sums = zero_rows(2 * hidden, x), zero_rows(hidden, x)
    by_weight, by_bias, by_tilt = (
        zero_rows(weight.size, x),
        zero_rows(hidden, x),
        zero_rows(hidden, x),
    )
    by_output, by_offset = zero_rows(output.size, x), zero_rows(offset.size, x)
    for group in range(len(active)):
        own = min(group, len(offset) - 1)
        for block in range(first, last):
            for n in range(count):
                store(seen, n, load(x, inputs[group, n] * blocks + block) * signs[group, n])
            _hidden_units(seen, weight, bias, odds, tilt, units, True)
            by_log = load(by_log_det, group // GROUPS_IN_A_SUM * blocks + block)
            for place in range(places):
                row = active[group, place] * blocks + block
                terms = _terms(units, output, offset, own, place)
                by_value, by_terms = _one_backward(
                    load(x, row), terms, inverse, load(by_x, row), by_log
                )
                store(by_x, row, by_value)
                for term in range(TERMS):
                    by_term, line, even = by_terms[term], term * places + place, int(term >= 2)
                    for unit in range(hidden):
                        add(by_units, 2 * unit + even, by_term * output[line, unit])
                    if learns:
                        add(by_offset, own * TERMS * places + line, by_term)
                        for unit in range(hidden):
                            found = by_term * load(units, 4 * unit + even)
                            add(by_output, line * hidden + unit, found)
            for unit in range(hidden):
                odd, both = load(by_units, 2 * unit), load(by_units, 2 * unit + 1)
                plus = (both + odd) * load(units, 4 * unit + 2)
                minus = (both - odd) * load(units, 4 * unit + 3)
                store(by_units, 2 * unit, 0.0)
                store(by_units, 2 * unit + 1, 0.0)
                store(by_sums, unit, plus - minus)
                if learns:
                    add(by_bias, unit, plus + minus)
                    add(by_tilt, unit, plus - minus)
                    for n in range(count):
                        add(by_weight, unit * count + n, (plus - minus) * load(seen, n))
            for n in range(count):
                total = load(by_sums, 0) * weight[0, n]
                for unit in range(1, hidden):
                    total += load(by_sums, unit) * weight[unit, n]
                add(by_x, inputs[group, n] * blocks + block, total * signs[group, n])
    return _sums(by_weight), _sums(by_bias), _sums(by_tilt), _sums(by_output), _sums(by_offset)


@inlined
def _hidden_units(
    seen: Rows, weight: Any, bias: Any, odds: Any, tilt: Any, units: Rows, with_slopes: bool
) -> None:
    """Four rows for each: the difference and sum of silu(b + s) and silu(b - s), and two slopes.

    `odds` is exp(-b), so that one exponential serves for both.
    """
    for unit in range(len(bias)):
        total = load(seen, 0) * weight[unit, 0] + tilt[unit]
        for n in range(1, len(seen)):
            total += load(seen, n) * weight[unit, n]
        store(units, 4 * unit, total)
    for unit in range(len(bias)):
        total = load(units, 4 * unit)
        decay = (-1.0 * total).clamp_min(-SATURATED).clamp_max(SATURATED).exp()
        first, second = 1.0 + odds[unit] * decay, decay + odds[unit]
        shared = (first * second).reciprocal()  # one division serves for both sigmoids
        above, below = second * shared, decay * first * shared
        plus, minus = (bias[unit] + total) * above, (bias[unit] - total) * below
        store(units, 4 * unit, plus - minus)
        store(units, 4 * unit + 1, plus + minus)
        if with_slopes:
            store(units, 4 * unit + 2, above + plus * (1.0 - above))
            store(units, 4 * unit + 3, below + minus * (1.0 - below))


@inlined
def _terms(units: Rows, output: Any, offset: Any, own: int, place: int) -> Any:
    """The first two are odd in the inputs, and the other three are even."""
    places, zero = len(output) // TERMS, 0.0 * load(units, 0)
    c, t, s, a, w = zero, zero, zero, zero, zero
    for unit in range(output.shape[1]):
        odd, even = load(units, 4 * unit), load(units, 4 * unit + 1)
        c += odd * output[place, unit]
        t += odd * output[places + place, unit]
        s += even * output[2 * places + place, unit]
        a += even * output[3 * places + place, unit]
        w += even * output[4 * places + place, unit]
    return (
        bounded(c + offset[own, place]),
        bounded(t + offset[own, places + place]),
        bounded(s + offset[own, 2 * places + place]),
        bounded(a + offset[own, 3 * places + place]),
        bounded(w + offset[own, 4 * places + place]),
    )


@inlined
def _one_backward(value: Any, terms: Any, inverse: bool, by_moved: Any, by_log: Any) -> Any:
    """The slopes in one active value, and in the five outputs of the network that moved it."""
    start, log_before, log_slope, _, log_after = frames(terms, inverse)
    shrink = (-1.0 * log_before).exp()
    u, by_y = (value - start) * shrink, by_moved * log_after.exp()
    by_u, by_slope = bend_backward(u, log_slope, by_y, by_log)
    by_value = by_u * shrink
    by_before, by_after = -1.0 * (by_u * u + by_log), by_y * bend(u, log_slope)[0] + by_log
    by_shift, by_scale = (-1.0 * by_value, by_before) if inverse else (by_moved, by_after)
    return by_value, (
        bounded_slope(terms[0]) * (by_moved - by_value),
        bounded_slope(terms[1]) * by_shift,
        bounded_slope(terms[2]) * by_scale,
        bounded_slope(terms[3]) * (-1.0 * by_slope if inverse else by_slope),
        bounded_slope(terms[4]) * (by_before + by_after),
    )


@jitted
def _sums(rows: Rows) -> np.ndarray:
    total = np.zeros(len(rows), rows.dtype)
    for row in range(len(rows)):
        for lane in range(BLOCK):
            total[row] += rows[row, lane]
    return total
