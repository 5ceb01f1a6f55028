"""What every lattice theory has, whatever its field."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, StrictBool, StrictInt
from torch import Tensor

from fieldflow.core import code
from fieldflow.core.code import Code
from fieldflow.core.errors import InputError
from fieldflow.core.function import BatchFunction
from fieldflow.core.options import Count, Name, Real
from fieldflow.core.runtime import CPU, batch_size
from fieldflow.core.system import Definition
from fieldflow.estimation.chunks import CONFIGURATIONS, SERIES, Chunk

MAX_SITES = 2**18
ACTION_DENSITY = SERIES + "action_density"

Shape = Annotated[tuple[Count, ...], Field(min_length=1, max_length=4)]
Formulas = Mapping[str, Callable[[Chunk], np.ndarray]]


class Theory(Definition):
    """Its action can be found again from what its draws record, which allows reweighting."""

    @property
    @abstractmethod
    def volume(self) -> int: ...

    @property
    @abstractmethod
    def needs(self) -> str:
        """A key of a chunk, without which `action_density` cannot read it."""

    @abstractmethod
    def action_density(self, chunk: Chunk) -> np.ndarray:
        """S / V of this theory, at draws that were made under one with the same `family`."""

    @property
    @abstractmethod
    def family(self) -> Hashable:
        """Equal for the theories that record the same terms of the same field."""

    def renewed(self) -> Formulas:
        """The series of such draws that depend on the couplings, as this theory has them."""
        return {ACTION_DENSITY: self.action_density}

    def with_couplings(self, couplings: Mapping[str, Any]) -> Self:
        return self.model_copy(update=couplings)

    def __getstate__(self) -> dict[Any, Any]:
        """What it has cached holds its system or the user's code, and is quick to make again."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return super().__getstate__() | {"__dict__": fields}

    def require_size(self, sites: int) -> None:
        if sites > MAX_SITES:
            raise ValueError(f"{sites:,} sites is beyond the limit of {MAX_SITES:,}")


class UsersTheory(Theory):
    """One whose action may be the user's function of configurations and `parameters`."""

    function: Code = Field(default=None, alias="action")
    parameters: dict[Name, StrictBool | StrictInt | Real | str] = Field(default_factory=dict)

    @property
    def needs(self) -> str:
        return CONFIGURATIONS

    @property
    def family(self) -> Hashable:
        return self.kind, self.system.space, self.needs

    def action_density(self, chunk: Chunk) -> np.ndarray:
        return self.on_configurations(self.users_action, chunk) / self.volume

    @torch.no_grad()
    def on_configurations(self, function: Callable[[Tensor], Tensor], chunk: Chunk) -> np.ndarray:
        shape, stored = self.system.space.shape, torch.from_numpy(chunk[CONFIGURATIONS])
        batches = stored.reshape(-1, *shape).split(batch_size(self.dim, CPU))
        return torch.cat([*map(function, batches)]).view(stored.shape[: -len(shape)]).numpy()

    def with_couplings(self, couplings: Mapping[str, Any]) -> Self:
        """A parameter may be named directly."""
        own = {key: value for key, value in couplings.items() if key in self.parameters}
        others = {key: value for key, value in couplings.items() if key not in own}
        parameters = self.parameters | others.get("parameters", {}) | own
        return self.model_copy(update=others | {"parameters": parameters})

    def input_files(self) -> list[Path]:
        return list(dict.fromkeys([*code.scripts_of([self.function]), *super().input_files()]))

    @property
    def has_run(self) -> bool:
        """Whether the user's code has been run. Reading a stored run must not do that."""
        return "users_action" in vars(self)

    @property
    def action_label(self) -> str:
        given = ", ".join(f"{name} = {value}" for name, value in self.parameters.items())
        return code.label(self.function) + f" with {given}" * bool(given)

    @cached_property
    def examples(self) -> tuple[Tensor, Tensor]:
        """Their number is no side of the lattice, so that a mix-up of the axes shows."""
        shape = self.system.space.shape
        count = next(count for count in range(3, 9) if count not in shape)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(2, count, *shape, generator=generator, dtype=torch.float64)
        return 0.3 * noise[0], noise[1]

    @cached_property
    def users_action(self) -> BatchFunction:
        key, function = f"action ({code.label(self.function)})", code.resolve(self.function)
        if self.parameters and callable(function):
            function = partial(function, **self.parameters)
        action = BatchFunction(function, key, *self.examples)
        if not action.differentiable:
            raise InputError(f"{key}: has no gradient. Write it in torch, and not in NumPy")
        if not action(self.examples[0]).isfinite().all():
            raise InputError(f"{key}: is not finite at small fields. It must be finite everywhere")
        self.check_action(action)
        return action

    @abstractmethod
    def check_action(self, action: BatchFunction) -> None:
        """Raise InputError if it cannot be an action for this field."""
