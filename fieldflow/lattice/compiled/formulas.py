"""The map with which a coupling layer moves one number.

Torch applies these formulas to whole tensors, and numba to the values of core/lanes.py. So they use
only arithmetic and the methods that both kinds of value have.
"""

from typing import Any

Value = Any


def bounded(output: Value) -> Value:
    """Keeps the map well conditioned, however far out the frozen coordinates lie.

    This is 2 tanh, for which torch's own kernel takes up to ten times as long on a CPU.
    """
    return 4.0 * (2.0 * output).sigmoid() - 2.0


def bounded_slope(value: Value) -> Value:
    """From the value of `bounded`."""
    return 2.0 - 0.5 * value * value


def hyperbolic(u: Value, log_slope: Value) -> tuple[Value, Value, Value, Value, Value]:
    """For y of `bend`: the sign of u, exp(-2 |u|), sinh |y|, cosh y, and dy/du.

    The sinh and cosh are divided by exp(|u|), without which they would overflow.
    """
    sign = 1.0 - 2.0 * (u < 0.0)
    decay, half_slope = (-2.0 * sign * u).exp(), 0.5 * log_slope.exp()
    sinh = half_slope * (1.0 - decay)
    cosh = (decay + sinh * sinh).sqrt()
    return sign, decay, sinh, cosh, half_slope * (1.0 + decay) / cosh


def bend(u: Value, log_slope: Value) -> tuple[Value, Value]:
    """y = asinh(a sinh u) and log dy/du, for a = exp(log_slope).

    The map is odd, with slope a at zero and 1 in the tails. Negating `log_slope` inverts it.

    >>> import torch
    >>> y, _ = bend(torch.tensor([0.5, -200.0]), torch.tensor(1.0))
    >>> bend(y, torch.tensor(-1.0))[0]
    tensor([   0.5000, -200.0000])
    """
    sign, _, sinh, cosh, slope = hyperbolic(u, log_slope)
    return u + sign * (sinh + cosh).log(), slope.log()


def bend_backward(u: Value, log_slope: Value, by_y: Value, by_log: Value) -> tuple[Value, Value]:
    """A loss's slopes in the arguments of `bend`, from its slopes in the two results."""
    sign, decay, sinh, cosh, slope = hyperbolic(u, log_slope)
    tanh_u, tanh_y = sign * (1.0 - decay) / (1.0 + decay), sign * sinh / cosh
    through_y = by_y - by_log * tanh_y
    return through_y * slope + by_log * tanh_u, through_y * tanh_y + by_log


def frames(terms: Value, inverse: bool) -> tuple[Value, Value, Value, Value, Value]:
    """The centre and log width before the bend, its log slope, and those two after it."""
    centre, shift, log_scale, log_slope, log_width = terms
    if inverse:
        return centre + shift, log_width + log_scale, -1.0 * log_slope, centre, log_width
    return centre, log_width, log_slope, centre + shift, log_width + log_scale
