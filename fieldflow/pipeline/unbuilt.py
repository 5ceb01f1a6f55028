"""Definitions whose keys are checked one by one, and whose systems are not built.

Building can be slow, and can fail for one point of a scan while the others are sound.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, create_model

from fieldflow.core.errors import InputError
from fieldflow.core.options import Options
from fieldflow.core.system import Definition
from fieldflow.pipeline.yaml_files import validate

PLAIN: Any = {"mode": "json", "by_alias": True, "exclude_none": True, "warnings": False}


def unbuilt(kind: type[Definition], content: Any, path: Path, trusted: bool) -> Definition:
    """From the `system` block of a file's content."""
    keys = validate(_keys_of(kind, optional=False), content, path, ("system",), trusted)
    return kind.model_construct(**dict(keys))


def plain_value(kind: type[Definition], key: str, value: Any, path: Path, trusted: bool) -> Any:
    """One value of a scanned key as the run folder stores it, with its paths made absolute."""
    alone = {"scan": {key: value}}
    keys = validate(_keys_of(kind, optional=True), alone, path, ("scan",), trusted)
    return next(iter(keys.model_dump(**PLAIN, exclude_unset=True).values()), None)


def by_field_names(system: Definition, values: Mapping[str, Any]) -> dict[str, Any]:
    names = {field.alias: name for name, field in type(system).model_fields.items()}
    fields: dict[str, Any] = {}
    for key, value in values.items():
        outer, _, inner = key.partition(".")
        name = names.get(outer, outer)
        fields[name] = {**fields.get(name, getattr(system, name)), inner: value} if inner else value
    return fields


def scanned_files(system: Definition, scan: Mapping[str, Sequence[Any]]) -> list[Path]:
    """The input files of the system under each plain value of each key."""
    kind, files = type(system), []
    fields = {name: getattr(system, name) for name in kind.model_fields}
    for key, values in scan.items():
        for value in values:
            changed = fields | by_field_names(system, {key: value})
            keys = _keys_of(kind, optional=False).model_validate(changed)
            try:
                files += (own := kind.model_construct(**dict(keys)).input_files())
                for file in own:
                    file.open("rb").close()
            except OSError as error:
                raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None
    return list(dict.fromkeys(files))


@cache
def _keys_of(kind: type[Definition], optional: bool) -> type[Options]:
    """A model with the definition's fields, and without the validators that build it."""
    fields: Any = {
        name: (
            (Annotated[field.annotation, Field(), *field.metadata], Field(None, alias=field.alias))
            if optional
            else (field.annotation, field)
        )
        for name, field in kind.model_fields.items()
    }
    return create_model(kind.__name__, __base__=Options, **fields)
