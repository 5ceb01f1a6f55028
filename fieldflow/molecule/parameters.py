"""From OpenMM's quantities to numbers and tensors, in its own units: nm, radians and kJ/mol."""

from collections.abc import Callable
from typing import Any

import torch
from openmm.unit import is_quantity, md_unit_system
from torch import Tensor, nn


def parameter_table(count: int, read_row: Callable[[int], Any], columns: int) -> Tensor:
    """A force's parameters, (columns, count)."""
    rows = [[plain(value) for value in read_row(row)] for row in range(count)]
    return torch.tensor(rows, dtype=torch.float64).reshape(count, columns).T.contiguous()


def plain(value: Any) -> Any:
    return value.value_in_unit_system(md_unit_system) if is_quantity(value) else value


def constant(tensor: Tensor) -> Tensor:
    return nn.Buffer(tensor.contiguous(), persistent=False)
