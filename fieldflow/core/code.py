"""Objects in users' Python files, which are run only when one is needed."""

import importlib.util
import modulefinder
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from fieldflow.core.errors import InputError
from fieldflow.core.options import located


class Reference(NamedTuple):
    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def _parse(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("should be FILE.py:NAME, such as my_model.py:log_prob")
    if not (path := located(Path(file), info)).is_file():
        raise ValueError(f"there is no file {path}")
    return f"{path}:{name}"


Code = Annotated[Any, PlainValidator(_parse), PlainSerializer(lambda value: value)]
"""A Python object, or FILE.py:NAME."""


def reference(code: Any) -> Reference | None:
    if not isinstance(code, str):
        return None
    file, _, name = code.rpartition(":")
    return Reference(Path(file), name)


def label(code: Any) -> str:
    if named := reference(code):
        return f"{named.path.name}:{named.name}"
    return getattr(code, "__name__", type(code).__name__)


def resolve(code: Any) -> Any:
    if not (named := reference(code)):
        return code
    module = _run(named.path, named.path.stat().st_mtime_ns)
    if not hasattr(module, named.name):
        raise InputError(f"{named.path}: defines no {named.name}")
    return getattr(module, named.name)


def scripts_of(codes: Iterable[Any]) -> list[Path]:
    """The files that hold these objects, with those that they import from beside them."""
    scripts = dict.fromkeys(named.path for named in map(reference, codes) if named)
    return list(dict.fromkeys(file for script in scripts for file in _local_imports(script)))


def _local_imports(path: Path) -> list[Path]:
    """The file and those beside it that it imports, found without running any."""
    finder = modulefinder.ModuleFinder([str(path.parent)])
    try:
        finder.run_script(str(path))
    except AttributeError:  # modulefinder cannot follow a namespace package
        raise InputError(
            f"{path}: add an __init__.py to each folder that it imports from"
        ) from None
    modules: Any = finder.modules.values()
    return [Path(module.__file__) for module in modules if module.__file__]


def blame(error: BaseException) -> str:
    """The exception, at the deepest line that is in neither a library nor this package."""
    ours = (str(Path(__file__).parents[1]), sys.base_prefix, sys.prefix, "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if not frame.filename.startswith(ours)]  # type: ignore[assignment]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"


def guarded(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(f"{key}: raised {blame(error)}") from error

    return call


@cache
def _run(path: Path, version: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"fieldflow_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script
    try:
        guarded(spec.loader.exec_module, str(path))(module)
    finally:
        sys.path.remove(str(path.parent))
    return module
