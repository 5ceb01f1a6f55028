"""Reading YAML, and turning validation errors into messages that name the line and the key."""

import difflib
import re
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError

from fieldflow.core.errors import InputError

MAX_BYTES = 1_000_000


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is beyond the limit of {MAX_BYTES:,} bytes for a config")
        content = parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not isinstance(content, dict):
        found = "is empty" if content is None else "is not a mapping"
        raise InputError(f"{path}: {found}. Write one 'key: value' a line")
    return content


def parse(text: bytes | str, source: str) -> Any:
    try:
        return YAML(typ="rt").load(text)
    except MarkedYAMLError as error:
        problem = str(error.problem)
        hint = ". Indent with spaces, not tabs" if r"'\t'" in problem else ""
        raise InputError(f"{source}, line {error.problem_mark.line + 1}: {problem}{hint}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{source}: is not YAML text in UTF-8 or UTF-16: {cause}") from None


def validate[Model: BaseModel](
    model: type[Model], content: Any, path: Path, prefix: tuple[str, ...] = (), trusted: bool = True
) -> Model:
    """Validate the part of a file's content that lies under the keys `prefix`."""
    part = content
    for key in prefix:
        part = part[key]
    try:
        return model.model_validate(part, context={"folder": path.parent, "trusted": trusted})
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            keys = (*prefix, *problem["loc"])
            place = f"{path}{_line(content, keys)}: {'.'.join(map(str, keys))}".removesuffix(": ")
            lines.append(f"{place}: {_cause(model, problem)}")
        raise InputError("\n".join(lines)) from None


def _line(content: Any, keys: tuple[str | int, ...]) -> str:
    """The line of the deepest of these keys that the file itself holds."""
    line = ""
    for key in keys:
        if not isinstance(content, CommentedMap) or key not in (content.lc.data or {}):
            break
        line, content = f", line {content.lc.key(key)[0] + 1}", content[key]
    return line


def _section(holder: Any, key: str | int) -> Any:
    """The model under a key of a model or of a dict. It may be optional."""
    if not hasattr(holder, "model_fields"):
        return get_args(holder)[1]
    annotation = holder.model_fields[key].annotation
    return get_args(annotation)[0] if type(None) in get_args(annotation) else annotation


def _cause(model: Any, problem: ErrorDetails) -> str:
    *sections, key = problem["loc"] or ("",)
    if problem["type"] == "missing":
        return "is required"
    if problem["type"] == "invalid_key":
        return "a key must be a name. If this is a decimal comma, write a point"
    if problem["type"] == "extra_forbidden":
        for section in sections:
            model = _section(model, section)
        known = [field.alias or name for name, field in model.model_fields.items()]
        close = difflib.get_close_matches(str(key).lower(), known, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}"
        return f"unknown key. {advice}"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(problem["input"], dict):
        return message
    found = str(problem["input"])[:60]
    has_commas = re.fullmatch(r"-?\d+,[\d,]+", found)
    hint = ". Write decimals with a point, and no commas" if has_commas else ""
    return f"{message} (found {found}){hint}"
