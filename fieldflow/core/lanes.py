"""A number for each of several points, as one value in numba.

Arithmetic on such values becomes the processor's vector instructions. They have a few of a tensor's
methods, so that one formula can serve both. A comparison gives ones and zeros.
"""

import math
import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload_method,
    register_jitable,
    register_model,
    type_callable,
)

WIDTH = 16
FLAGS = ("contract", "arcp", "afn", "nsz")  # allow fused and approximate steps, but keep NaNs
INDEX = ir.IntType(32)
ARITHMETIC = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}
ARITHMETIC |= {operator.iadd: "fadd", operator.isub: "fsub"}
COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">"}
INLINED = {"_nrt": False, "forceinline": True, "error_model": "numpy"}  # with no reference counts

inlined = register_jitable(**INLINED)


def inline_all(module: ModuleType) -> None:
    """Let compiled loops call each function of a module, which need not import numba itself."""
    for function in vars(module).values():
        if isinstance(function, FunctionType) and function.__module__ == module.__name__:
            inlined(function)


class Lanes(types.Type):
    def __init__(self, dtype: types.Float, width: int) -> None:
        self.dtype, self.width, self.is_double = dtype, width, dtype.bitwidth == 64
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _AsVector(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        number = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(number, kind.width))


def _widened(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    """A plain number takes the lanes' precision, so a constant never forces float64."""
    if isinstance(kind, Lanes):
        return value
    blank = context.get_value_type(lanes)(None)
    first = builder.insert_element(blank, context.cast(builder, value, kind, lanes.dtype), INDEX(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(INDEX, lanes.width)(None))


def _define_binary(function: Callable, emit: Callable[[Any, Any, Any], Any]) -> None:
    def result(a: Any, b: Any) -> Lanes | None:
        return next((kind for kind in (a, b) if isinstance(kind, Lanes)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(
            builder, *(_widened(context, builder, *p, signature.return_type) for p in pairs)
        )

    type_callable(function)(lambda context: result)
    for kinds in [(Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)]:
        lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str) -> Callable:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=FLAGS)


def _comparison(sign: str) -> Callable:
    return lambda builder, a, b: builder.select(
        builder.fcmp_ordered(sign, a, b, flags=FLAGS), a.type([1.0] * a.type.count), a.type(None)
    )


def _clamp(sign: str) -> Callable:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, a, b, flags=FLAGS), b, a)


def at_least(value: Any, floor: Any) -> Any:
    """The larger one. It stays NaN if `value` is. Only numba can call this."""


def at_most(value: Any, ceiling: Any) -> Any:
    """The smaller one, in the same way."""


for _function, _name in ARITHMETIC.items():
    _define_binary(_function, _arithmetic(_name))
for _function, _sign in COMPARISONS.items():
    _define_binary(_function, _comparison(_sign))
for _function, _sign in {at_least: "<", at_most: ">"}.items():
    _define_binary(_function, _clamp(_sign))


def _unary(emit: Callable[[Any, Any, Lanes], Any]) -> Any:
    @intrinsic
    def operation(typing: Any, x: Lanes) -> Any:
        return x(x), lambda context, builder, signature, values: emit(builder, values[0], x)

    return operation


def _built_in(name: str) -> Any:
    def emit(builder: Any, x: Any, kind: Lanes) -> Any:
        full_name = f"llvm.{name}.v{kind.width}f{kind.dtype.bitwidth}"
        function = get_or_insert_function(
            builder.module, ir.FunctionType(x.type, [x.type]), full_name
        )
        return builder.call(function, [x], fastmath=FLAGS)

    return _unary(emit)


def _layout(kind: Lanes) -> tuple[Any, Any, Any]:
    """The type of a float's bits, the length of its mantissa, and the bias of its exponent."""
    bits = ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.width)
    mantissa, bias = (52, 1023) if kind.is_double else (23, 127)
    return bits, bits([mantissa] * kind.width), bits([bias] * kind.width)


@_unary
def _power_of_two(builder: Any, whole: Any, kind: Lanes) -> Any:
    bits, mantissa, bias = _layout(kind)
    exponent = builder.add(builder.fptosi(whole, bits), bias)
    return builder.bitcast(builder.shl(exponent, mantissa), whole.type)


@_unary
def _exponent(builder: Any, positive: Any, kind: Lanes) -> Any:
    bits, mantissa, bias = _layout(kind)
    biased = builder.lshr(builder.bitcast(positive, bits), mantissa)
    return builder.sitofp(builder.sub(biased, bias), positive.type)


def row_access(width: int) -> tuple[Any, Any, Any]:
    """`load`, `store` and `add` for a row of a contiguous array (rows, width)."""

    def row(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = context.make_array(signature.args[0])(context, builder, values[0])
        index = context.cast(builder, values[1], signature.args[1], types.intp)
        vector = context.get_value_type(Lanes(signature.args[0].dtype, width))
        start = builder.gep(rows.data, [builder.mul(index, index.type(width))])
        return builder.bitcast(start, vector.as_pointer())

    @intrinsic
    def load(typing: Any, rows: Any, index: Any) -> Any:
        signature = Lanes(rows.dtype, width)(rows, index)
        return signature, lambda *given: given[1].load(row(*given), align=4)

    @intrinsic
    def store(typing: Any, rows: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            vector = _widened(context, builder, values[2], value, Lanes(rows.dtype, width))
            builder.store(vector, row(context, builder, signature, values), align=4)

        return types.void(rows, index, value), emit

    @intrinsic
    def add(typing: Any, rows: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            vector = _widened(context, builder, values[2], value, Lanes(rows.dtype, width))
            place = row(context, builder, signature, values)
            total = builder.fadd(builder.load(place, align=4), vector, flags=FLAGS)
            builder.store(total, place, align=4)

        return types.void(rows, index, value), emit

    return load, store, add


load, store, add = row_access(WIDTH)


@intrinsic
def gather(typing: Any, table: Any, places: Lanes) -> Any:
    """table[place] in each lane. A place that is NaN or outside the table reads its first entry."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, found = context.make_array(table)(context, builder, values[0]), values[1]
        for lane in map(INDEX, range(places.width)):
            place = builder.extract_element(values[1], lane)
            size = builder.sitofp(array.nitems, place.type)
            bounds = (
                builder.fcmp_ordered(">", place, size.type(0)),
                builder.fcmp_ordered("<", place, size),
            )
            index = builder.select(builder.and_(*bounds), builder.fptosi(place, INDEX), INDEX(0))
            entry = builder.load(builder.gep(array.data, [index]))
            entry = context.cast(builder, entry, table.dtype, places.dtype)
            found = builder.insert_element(found, entry, lane)
        return found

    return places(table, places), emit


@intrinsic
def bits(typing: Any, comparison: Lanes) -> Any:
    """An integer with a bit for each lane, set where the comparison held."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        held = builder.fcmp_ordered(">", values[0], values[0].type(None))
        return builder.zext(builder.bitcast(held, ir.IntType(comparison.width)), INDEX)

    return types.uint32(comparison), emit


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    """With the highest power first."""
    total = coefficients[0] * x + coefficients[1]
    for index in range(2, len(coefficients)):
        total = total * x + coefficients[index]
    return total


def _method(name: str) -> Any:
    return overload_method(Lanes, name, jit_options=INLINED)


_sqrt, _abs, _floor = map(_built_in, ("sqrt", "fabs", "floor"))
_method("sqrt")(lambda x: lambda x: _sqrt(x))
_method("abs")(lambda x: lambda x: _abs(x))
_method("floor")(lambda x: lambda x: _floor(x))
_method("square")(lambda x: lambda x: x * x)
_method("reciprocal")(lambda x: lambda x: 1.0 / x)
_method("rsqrt")(lambda x: lambda x: 1.0 / _sqrt(x))
_method("clamp_min")(lambda x, floor: lambda x, floor: at_least(x, floor))
_method("clamp_max")(lambda x, ceiling: lambda x, ceiling: at_most(x, ceiling))
_method("sigmoid")(lambda x: lambda x: 1.0 / (1.0 + (-1.0 * x).exp()))
_method("tanh")(lambda x: lambda x: 1.0 - 2.0 / ((2.0 * x).exp() + 1.0))


# The library's exp, log and atan2 take one number at a time. These are Taylor series about a nearby
# simple point, with enough terms for the lanes' precision.


@_method("exp")
def _exp(x: Any) -> Callable:
    series = tuple(1 / math.factorial(n) for n in range(13 if x.is_double else 7, -1, -1))

    def exp(x: Any) -> Any:
        x = at_most(at_least(x, -80.0), 80.0)
        whole = _floor(x * (1 / math.log(2)) + 0.5)
        return _power_of_two(whole) * _polynomial(series, x - whole * math.log(2))

    return exp


@_method("log")
def _log(x: Any) -> Callable:
    series = tuple(2 / (2 * n + 1) for n in range(10 if x.is_double else 4, -1, -1))

    def log(x: Any) -> Any:
        whole = _exponent(x * math.sqrt(2))
        power = _power_of_two(whole)
        ratio = (x - power) / (x + power)
        return whole * math.log(2) + ratio * _polynomial(series, ratio * ratio)

    return log


@_method("atan2")
def _atan2(y: Any, x: Any) -> Callable:
    series = tuple(4 * (-1) ** n / (2 * n + 1) for n in range(19 if x.is_double else 8, -1, -1))

    def atan2(y: Any, x: Any) -> Any:
        half = _abs(y) / (_sqrt(x * x + y * y) + _abs(x))  # the tangent of half the acute angle
        quarter = half / (1.0 + _sqrt(1.0 + half * half))
        acute = quarter * _polynomial(series, quarter * quarter)
        return (acute + (x < 0.0) * (math.pi - 2.0 * acute)) * (1.0 - 2.0 * (y < 0.0))

    return atan2
