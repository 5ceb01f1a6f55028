"""Validated option types, shared by the Python functions and the config file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def located(path: Path, info: ValidationInfo) -> Path:
    """Paths are relative to the file that names them."""
    return (Path((info.context or {}).get("folder", "")) / path.expanduser()).resolve()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


File = Annotated[Path, AfterValidator(located)]
ExistingFile = Annotated[File, AfterValidator(_existing)]
Name = Annotated[str, Field(pattern=r"^[^\W\d][\w'+-]*$")]
Whole = Annotated[int, BeforeValidator(_refuse_bool)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_bool)]
Positive = Annotated[Real, Field(gt=0)]
Count = Annotated[Whole, Field(ge=1)]
NonNegative = Annotated[Whole, Field(ge=0)]
MOST_DRAWS = 10**8
Draws = Annotated[Whole, Field(ge=1, le=MOST_DRAWS)]
ChainCount = Annotated[Whole, Field(ge=4, le=65_536)]
BatchSize = Annotated[Whole, Field(ge=8, le=65_536)]
Repeats = Annotated[Whole, Field(ge=1, le=1024)]
Candidates = Annotated[Whole, Field(ge=2, le=1024)]

Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Precision = Literal["auto", "float32", "float64"]
Compile = Literal["auto", True, False]
LatentKernelName = Literal[
    "auto", "mala", "crank_nicolson", "hmc", "random_walk", "elliptical_slice"
]
MoveName = Literal["imh", "isir"]
OneOrMore = BeforeValidator(lambda names: [names] if isinstance(names, str | PathLike) else names)


class Options(BaseModel):
    """Immutable settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Validate afresh: pydantic's copy would keep what was cached for the old values."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_validate(fields | dict(update or {}))


class Section(Options):
    """Options that a config may leave empty."""

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, content: Any) -> Any:
        return {} if content is None else content
