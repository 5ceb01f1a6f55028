"""Row lookup that is safe to compile."""

from typing import Any

import torch
from torch import Tensor


def take(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], with a backward pass that the compiler leaves to torch's own kernel.

    Inductor turns that pass into atomic adds, which are slow and land in no fixed order. In torch
    2.13 its tiled CPU kernels for them also write out of bounds.
    """
    if torch.compiler.is_compiling() and rows.requires_grad:
        return _Take.apply(rows, index)
    return rows.index_select(0, index)


@torch.library.custom_op("fieldflow::add_rows", mutates_args=())
def _add_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, index, rows)


@_add_rows.register_fake
def _(rows: Tensor, index: Tensor, count: int) -> Tensor:
    return rows.new_empty(count, *rows.shape[1:])


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count = len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _add_rows(gradient, *ctx.saved_tensors, ctx.count), None
