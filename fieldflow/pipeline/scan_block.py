"""Checking a config's `scan` block against its system."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fieldflow.core.errors import InputError
from fieldflow.core.system import Definition
from fieldflow.pipeline.axes import Axis, as_numbers, axes_of, is_library, places_on
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.unbuilt import PLAIN, plain_value

ALONE: dict[str, Any] = {"scan": {}, "paired": (), "reference": {}}  # the config of one point


def checked_values(kind: type[Definition], scan: Any, path: Path, trusted: bool) -> dict[str, Any]:
    """The block with each list in the form that a config holds."""
    if not isinstance(scan, dict):
        raise InputError(f"{path}: scan: should give a list of values for each key of the system")
    scan = dict(_flattened(scan))
    for key, values in scan.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{path}: scan.{key}: should be a list of one or more values")
    if "kind" in scan:
        raise InputError(f"{path}: scan.kind: cannot be scanned. Make a run for each kind")
    numbers = {key: as_numbers(values) for key, values in scan.items()}
    if all(numbers.values()):
        return numbers  # they are checked by building every point
    plain = {
        key: tuple(plain_value(kind, key, value, path, trusted) for value in values)
        for key, values in scan.items()
    }
    return {key: numbers[key] or plain[key] for key in scan}


def _flattened(scan: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A key within a mapping of the system's is named OUTER.INNER."""
    for key, values in scan.items():
        if isinstance(values, dict) and values:
            yield from ((f"{key}.{inner}", own) for inner, own in values.items())
        else:
            yield key, values


def with_libraries(system: Definition, scan: dict[str, Any]) -> dict[str, Any]:
    """A library in the `system` block is the scan's first axis."""
    given = system.model_dump(**PLAIN).items()
    own = {key: (v,) for key, v in given if key not in scan and is_library(system.kind, key, v)}
    return own | scan


def check_points(config: Config, path: Path) -> None:
    """Refuse what would spoil the whole scan. Only a scan of numbers has its points built."""
    try:
        axes = axes_of(config.system.kind, config.scan)
        places = places_on(axes, config.paired)
        if config.scans_only_numbers:
            _build_points(config, places)
        for axis in axes:
            _check_axis(config, axis)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def cause_of(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])


def _build_points(config: Config, places: list[tuple[int, ...]]) -> None:
    for place in places:
        steps = zip(config.scan.items(), place, strict=True)
        point = {key: values[step] for (key, values), step in steps}
        try:
            config.model_copy(update={"system": config.system_at(point)} | ALONE)
        except ValidationError as error:
            raise InputError(f"scan: at {point}: {cause_of(error)}") from None


def _check_axis(config: Config, axis: Axis) -> None:
    members = [choice.member for choice in axis.choices if choice.member]
    if config.flow and not axis.is_numeric:
        raise InputError(f"flow: belongs to one system, so it cannot serve every {axis.key}")
    if config.fit and members:
        raise InputError("fit: belongs to one system, so it cannot go with a library")
    given = {*config.scan, *config.system.model_dump(**PLAIN)}
    if twice := given & {key for member in members for key in member.keys}:
        raise InputError(f"{twice.pop()}: is set by the library in {axis.key}. Give only one")
