"""Row lookups and materialised intermediates, for code that is safe and fast to compile."""

from typing import Any

import torch
from torch import Tensor


def take(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], which the compiler leaves to torch's own kernels in both directions.

    Inductor vectorises a lookup along the index, and recomputes its source at every use. The
    backward pass becomes atomic adds, whose tiled CPU kernels write out of bounds in torch 2.13.
    """
    return _take(rows, index) if torch.compiler.is_compiling() else rows.index_select(0, index)


def materialised(values: Tensor) -> Tensor:
    """Values with no gradient, which the compiler must not recompute wherever they broadcast."""
    return _materialised(values) if torch.compiler.is_compiling() else values


@torch.library.custom_op("fieldflow::materialised", mutates_args=())
def _materialised(values: Tensor) -> Tensor:
    return values.clone()


@torch.library.custom_op("fieldflow::take", mutates_args=())
def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.contiguous().index_select(0, index)


@torch.library.custom_op("fieldflow::add_rows", mutates_args=())
def _add_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, index, rows)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.count = len(inputs[0])
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return _add_rows(gradient, ctx.saved_tensors[0], ctx.count), None


_materialised.register_fake(torch.empty_like)
_take.register_autograd(_backward, setup_context=_remember)
_take.register_fake(lambda rows, index: rows.new_empty(len(index), *rows.shape[1:]))
_add_rows.register_fake(lambda rows, index, count: rows.new_empty(count, *rows.shape[1:]))
