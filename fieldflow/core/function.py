"""Calling a user's function of points, in torch or in NumPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.code import blame
from fieldflow.core.errors import InputError
from fieldflow.core.portable import Portable
from fieldflow.core.runtime import ran_out_of_memory


class Convention(NamedTuple):
    dtype: torch.dtype
    numpy: bool = False
    gradient: bool = True


CONVENTIONS = (
    Convention(torch.float64),
    Convention(torch.float32),
    Convention(torch.float64, numpy=True, gradient=False),
    Convention(torch.float64, gradient=False),
)


class BatchFunction:
    """Takes the first convention under which the function works on the `probe` points.

    `others` are as many again, at which it may fail.
    """

    def __init__(
        self, function: Callable[..., Any], key: str, probe: Tensor, others: Tensor
    ) -> None:
        self.function, self.portable, self.key = function, Portable(function), key
        if not callable(function):
            raise InputError(f"{key}: should be a function, and is {type(function).__name__}")
        errors = []
        for self.convention in CONVENTIONS:
            try:
                with torch.enable_grad():
                    values = self.unguarded(probe.clone().requires_grad_(self.convention.gradient))
                break
            except Exception as error:
                _raise_if_fatal(error)
                errors.append(error)
        else:
            wants_arrays = "numpy" in str(errors[0]).lower()
            cause = errors[2 if wants_arrays else 0]
            raise InputError(f"{key}: raised {blame(cause)}") from cause
        self.differentiable = values.requires_grad
        again = self.where_possible(torch.cat([probe[:1], others[1:]]))[0].detach()
        if not torch.allclose(again, values[0].detach(), 1e-6, 1e-5, equal_nan=True):
            raise InputError(
                f"{key}: its value at one point depends on the others in the batch, or on chance. "
                "Sum over every axis but the first, and put any network in eval mode"
            )

    def __call__(self, points: Tensor) -> Tensor:
        try:
            return self.unguarded(points)
        except Exception as error:
            _raise_if_fatal(error)
            raise InputError(f"{self.key}: raised {blame(error)}") from error

    def unguarded(self, points: Tensor) -> Tensor:
        given = (points if self.convention.gradient else points.detach()).to(self.convention.dtype)
        with np.errstate(all="ignore"):
            if self.convention.numpy:
                found = self.function(given.to("cpu", copy=True).numpy())
                values = torch.as_tensor(found, device=points.device)
            else:
                values = self.portable(given)
        if values.shape != points.shape[:1] or values.is_complex():
            raise InputError(
                f"{self.key}: gave {str(values.dtype).removeprefix('torch.')} of shape "
                f"{tuple(values.shape)} for points of shape {tuple(points.shape)}. It must give "
                "one real number for each point"
            )
        return values.double()

    def where_possible(self, points: Tensor, instead: float = math.nan) -> Tensor:
        """`instead` at each point at which the function raises, found by halving the batch."""
        try:
            return self.unguarded(points)
        except Exception as error:
            _raise_if_fatal(error)
            if len(points) == 1:
                return points.new_full((1,), instead, dtype=torch.float64)
            return torch.cat([self.where_possible(half, instead) for half in points.chunk(2)])


def _raise_if_fatal(error: Exception) -> None:
    """These say nothing about the points, so they must never pass for zero density."""
    if isinstance(error, InputError) or ran_out_of_memory(error):
        raise error
