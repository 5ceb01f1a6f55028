"""From a config file and overrides to a `Config`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fieldflow import registry
from fieldflow.core.errors import InputError
from fieldflow.core.system import Definition
from fieldflow.pipeline.axes import as_numbers
from fieldflow.pipeline.config import Config, FullConfig
from fieldflow.pipeline.scan_block import check_points, checked_values, with_libraries
from fieldflow.pipeline.unbuilt import unbuilt
from fieldflow.pipeline.yaml_files import parse, read_mapping, validate


def load_config(path: str | PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read a config file, with overrides of the form `key.path=value`."""
    return config_from(read_mapping(Path(path)), Path(path), overrides)


def config_from(
    content: dict[str, Any], path: Path, overrides: Sequence[str] = (), trusted: bool = True
) -> Config:
    """The same from a file's content. An input file that holds code must be `trusted`."""
    system_file, changes = path, [_split(override) for override in overrides]
    within_system = [change for change in changes if change[0][:-1][:1] == ["system"]]
    for change in changes:
        if change not in within_system:
            _assign(content, *change)
    if isinstance(content.get("system"), str):
        system_file = path.parent / content["system"]
        content["system"] = read_mapping(system_file)
    for change in within_system:
        _assign(content, *change)
    if isinstance(content.get("reference"), str):
        content["reference"] = _reference(path.parent / content["reference"], content.get("system"))
    if "system" in content:
        content["system"], content["scan"] = _system_and_scan(content, system_file, path, trusted)
    config = validate(FullConfig, content, path)
    if config.scan:
        check_points(config, path)
    return config


def _split(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {override}: write key.path=value, such as train.seconds=60")
    return key.strip().split("."), parse(text, f"--set {override}")


def _assign(content: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        if content.get(key) is None:
            content[key] = {}
        content = content[key]
        if not isinstance(content, dict):
            raise InputError(f"--set {'.'.join(keys)}: {key} holds a value, and has no keys")
    content[keys[-1]] = value


def _system_and_scan(
    content: dict[str, Any], system_file: Path, path: Path, trusted: bool
) -> tuple[Definition, dict[str, Any]]:
    """The system is built only if the scan, if there is one, is of numbers alone."""
    block, kind = content["system"], _kind(content["system"], system_file)
    scan = checked_values(kind, content.get("scan", {}), path, trusted)
    others = {key: values[0] for key, values in scan.items() if not as_numbers(values)}
    for key, values in scan.items():
        outer, _, inner = key.partition(".")
        if inner and not isinstance(block.setdefault(outer, {}), dict):
            raise InputError(f"{path}: scan.{key}: {outer} holds a value, and has no keys")
        (block[outer] if inner else block).setdefault(inner or outer, values[0])
    block.update(others)
    if others or registry.domain_of(block["kind"]).library:
        system = unbuilt(kind, content, system_file, trusted)
        scan = with_libraries(system, scan)
        if not all(map(as_numbers, scan.values())):
            return system, scan
    return validate(kind, content, system_file, ("system",), trusted), scan


def _kind(block: Any, path: Path) -> type[Definition]:
    kinds = registry.entries("kinds")
    kind = block.get("kind") if isinstance(block, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        found = "none was given" if kind is None else f"found {kind}"
        raise InputError(f"{path}: system.kind: should be one of {', '.join(kinds)} ({found})")
    return resolve_name(kinds[kind])


def _reference(path: Path, system: Any) -> Any:
    """A catalogue entry's known values, or none if they belong to another system."""
    content = read_mapping(path)
    if not isinstance(content.get("system"), str):
        raise InputError(f"{path}: system: should be the path of the system that has these values")
    theirs = read_mapping(path.parent / content["system"])
    ours = system.items() if isinstance(system, dict) else ()
    physics = {key: value for key, value in ours if key not in ("observables", "derived")}
    return content.get("values") if {**theirs} == physics else {}
