"""The axes of a scan: each scanned key's values, with every library opened into its members."""

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import StrictInt, TypeAdapter, ValidationError

from fieldflow import registry
from fieldflow.core.errors import InputError
from fieldflow.core.library import Member
from fieldflow.core.options import Count, Real

MOST_POINTS = 999
NAME = "name"  # the column of an axis that holds a library
NUMBERS_OR_SHAPES = TypeAdapter(tuple[StrictInt | Real | tuple[Count, ...], ...])


class Choice(NamedTuple):
    value: Any
    shown: Any
    """The value as the table gives it."""
    member: Member | None = None
    """If the value is a library, the one of its members that is meant."""


class Axis(NamedTuple):
    key: str
    column: str
    choices: list[Choice]
    is_numeric: bool
    """Only along numbers is a neighbour the same thing, so that its flow is a fit start."""


def as_numbers(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """The values if all are numbers or shapes, and otherwise None."""
    try:
        return NUMBERS_OR_SHAPES.validate_python(values)
    except ValidationError:
        return None


def members_of(kind: str, key: str, value: Any) -> Iterator[Member]:
    """Nothing, unless this value of the key is a library."""
    return iter(registry.function_of(kind, "library")(key, value))


def is_library(kind: str, key: str, value: Any) -> bool:
    return any(members_of(kind, key, value))


def axes_of(kind: str, scan: Mapping[str, Sequence[Any]]) -> list[Axis]:
    return [_axis(kind, key, values) for key, values in scan.items()]


def places_on(axes: Sequence[Axis], paired: Container[str]) -> list[tuple[int, ...]]:
    """Each point's step along each axis. The `paired` axes take their steps together."""
    lengths = {axis.key: len(axis.choices) for axis in axes if axis.key in paired}
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{key} has {length}" for key, length in lengths.items())
        raise InputError(f"paired: the keys need as many values each, but {counts}")
    leaders = [next(iter(lengths)) if axis.key in paired else axis.key for axis in axes]
    free = {leader: range(len(axis.choices)) for leader, axis in zip(leaders, axes, strict=True)}
    if (count := math.prod(map(len, free.values()))) > MOST_POINTS:
        raise InputError(f"scan: {count:,} points is beyond the limit of {MOST_POINTS}")
    steps = (dict(zip(free, place, strict=True)) for place in itertools.product(*free.values()))
    return [tuple(own[leader] for leader in leaders) for own in steps]


def label(value: Any) -> Any:
    """A number as it is, a shape as 8x8, and anything else as one line of text."""
    match value:
        case tuple():
            return "x".join(map(str, value))
        case list():
            return ", ".join(str(label(item)) for item in value)
        case str():
            return "".join(c if c.isprintable() else " " for c in value)
        case None | bool() | dict():
            return json.dumps(value, ensure_ascii=False)
    return value


def described(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {label(value)}" for key, value in values.items())


def _axis(kind: str, key: str, values: Sequence[Any]) -> Axis:
    if numbers := as_numbers(values):
        return Axis(key, key, [Choice(number, number) for number in numbers], is_numeric=True)
    choices = []
    for value, shown in zip(values, _with_short_paths(list(values)), strict=True):
        members = list(itertools.islice(members_of(kind, key, value), MOST_POINTS + 1))
        if len(members) > MOST_POINTS:
            raise InputError(
                f"{key}: {value} is beyond the limit of {MOST_POINTS} entries for a library. "
                "Split the file, and make a run for each part"
            )
        choices += [Choice(value, m.name, m) for m in members] or [Choice(value, shown)]
    if any(choice.member for choice in choices):
        return Axis(key, NAME, list(_with_distinct_names(choices)), is_numeric=False)
    return Axis(key, key, choices, is_numeric=False)


def _with_distinct_names(choices: list[Choice]) -> Iterator[Choice]:
    """A repeated name gets (2), (3) and so on, passing over any that another member has."""
    taken = {str(label(choice.shown)) for choice in choices}
    seen: Counter[str] = Counter()
    for choice in choices:
        name = first = str(label(choice.shown))
        seen[first] += 1
        if seen[first] > 1:
            names = (f"{first} ({number})" for number in itertools.count(seen[first]))
            taken.add(name := next(name for name in names if name not in taken))
        yield choice._replace(shown=name)


def _with_short_paths(values: list[Any]) -> list[Any]:
    """Files go without the folder that they share, so a table reads the same wherever a run is."""
    paths = list(_paths_in(values))
    root = os.path.commonpath([Path(path).parent for path in paths]) if paths else ""

    def shortened(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: shortened(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(shortened, node))
        return Path(node).relative_to(root).as_posix() if node in paths else node

    return shortened(values)


def _paths_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list):
        for part in node.values() if isinstance(node, dict) else node:
            yield from _paths_in(part)
    elif isinstance(node, str) and Path(node).is_absolute():
        yield node
