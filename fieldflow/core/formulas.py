"""Quantities that users write as formulas of other estimates. A formula is never run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from fieldflow.core.errors import InputError
from fieldflow.core.observables import Derived, Observables, States, means_of, population

NAME = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.\w+)*")
CONSTANTS = {"pi": math.pi}
FUNCTIONS: dict[str, Callable[[float], float]] = {"abs": abs} | {
    name: getattr(math, name)
    for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "acosh")
}
OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}

OfMeans = Callable[[Mapping[str, float]], float]


def with_users(
    usual: Observables, states: States, measured: Collection[str], formulas: Mapping[str, str]
) -> Observables:
    """With the means of the user's observables, and these formulas, reported first."""
    own, known = means_of(*measured), usual.named | means_of(*map(population, states.names))
    for name in {*measured, *formulas} & {*known, *usual.log_z_multiples}:
        raise InputError(f"system: the name {name} is taken. Choose another")
    assumed = dict(usual.assumptions)
    for name, formula in formulas.items():
        try:
            own[name] = derived_from(formula, known | own)
        except ValueError as error:
            raise InputError(f"system.derived.{name}: {error}") from None
        assumed[name] = tuple(a for used in NAME.findall(formula) for a in assumed.get(used, ()))
    return replace(usual, reported={**own, **usual.reported}, assumptions=assumed)


def derived_from(formula: str, known: Mapping[str, Derived]) -> Derived:
    """The formula as a function of the means behind the `known` estimates that it names.

    >>> from fieldflow.core.observables import means_of
    >>> variance = derived_from("x.2 - x^2", means_of("x", "x.2"))
    >>> variance.observables, variance.function(5.0, 2.0)
    (('x.2', 'x'), 1.0)
    """
    names = dict.fromkeys(NAME.findall(formula))
    for name in names.keys() - {*known, *FUNCTIONS, *CONSTANTS}:
        families = dict.fromkeys(re.sub(r"\.\d\w*$", ".N", other) for other in known)
        raise ValueError(f"{name} is not one of {', '.join(families)}")
    # Names may hold dots, which Python would not parse.
    aliases = {name: f"_{place}" for place, name in enumerate(names) if name in known}
    text = NAME.sub(lambda name: aliases.get(name[0], name[0]), formula).replace("^", "**")
    parts = {alias: known[name] for name, alias in aliases.items()}
    try:
        value = _compiled(ast.parse(" ".join(text.split()), mode="eval").body, parts)
    except SyntaxError:
        raise ValueError(
            f"{formula} is not a formula. Use numbers, names, + - * / **, brackets and the "
            f"functions {', '.join(FUNCTIONS)}"
        ) from None
    if not (inputs := tuple(dict.fromkeys(n for part in parts.values() for n in part.observables))):
        raise ValueError(f"{formula} names no observable")
    return Derived(lambda *means: value(dict(zip(inputs, means, strict=True))), inputs)


def _compiled(node: Any, parts: Mapping[str, Derived]) -> OfMeans:
    def applied(function: Callable[..., float], *arguments: ast.expr) -> OfMeans:
        inner = [_compiled(argument, parts) for argument in arguments]
        return lambda means: function(*(argument(means) for argument in inner))

    match node:
        case ast.Constant(int() | float() as number):
            return lambda means: float(number)
        case ast.Name(name) if name in parts:
            function, observables = parts[name]
            return lambda means: function(*(means[one] for one in observables))
        case ast.Name(name) if name in CONSTANTS:
            return lambda means: CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return applied(OPERATORS[type(sign)], operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return applied(OPERATORS[type(sign)], left, right)
        case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
            return applied(FUNCTIONS[name], argument)
    raise SyntaxError
