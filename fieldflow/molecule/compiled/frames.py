"""Positions from a tree's lengths, angles and torsions, one atom after another.

Torch builds them in a few large steps, which suits a GPU. On a CPU these loops are many times
faster. The batch is the last axis, and `order` lists every atom after its parent.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.loops import jitted


class Placed(torch.autograd.Function):
    """Values (3, atoms, batch) -> positions (atoms, 3, batch)."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, order: np.ndarray, parents: np.ndarray) -> Tensor:
        values = values.detach().contiguous()
        _, atoms, batch = values.shape
        positions, axes = values.new_empty(atoms, 3, batch), values.new_empty(atoms, 3, 3, batch)
        arrays = values[0], values[1:].cos(), values[1:].sin(), positions, axes
        _place(order, parents, *map(Tensor.numpy, arrays))
        ctx.save_for_backward(positions, axes)
        ctx.tree = order, parents
        return positions

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        positions, axes = ctx.saved_tensors
        force = gradient.clone(memory_format=torch.contiguous_format)
        slopes = force.new_zeros(3, len(force), force.shape[2])
        arrays = positions.detach(), axes, force, torch.zeros_like(force), slopes
        _pull_back(*ctx.tree, *map(Tensor.numpy, arrays))
        return slopes, None, None


@jitted
def _place(
    order: np.ndarray,
    parents: np.ndarray,
    length: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    x: np.ndarray,
    axes: np.ndarray,
) -> None:
    """An atom's first axis lies along its bond, and its third is normal to its angle."""
    for k in range(3):
        x[order[0], k] = axes[order[0], k] = 0
        axes[order[0], k, k] = 1
    for atom in order[1:]:
        old, new = axes[parents[atom]], axes[atom]
        cos_bend, sin_bend, cos_twist, sin_twist = (
            cos[0, atom],
            sin[0, atom],
            cos[1, atom],
            sin[1, atom],
        )
        for k in range(3):
            bond, second, third = old[k, 0], old[k, 1], old[k, 2]
            for n in range(len(bond)):
                sideways = cos_twist[n] * second[n] + sin_twist[n] * third[n]
                new[k, 0, n] = sin_bend[n] * sideways - cos_bend[n] * bond[n]
                new[k, 1, n] = -cos_bend[n] * sideways - sin_bend[n] * bond[n]
                new[k, 2, n] = cos_twist[n] * third[n] - sin_twist[n] * second[n]
            for n in range(len(bond)):
                x[atom, k, n] = x[parents[atom], k, n] + length[atom, n] * new[k, 0, n]


@jitted
def _pull_back(
    order: np.ndarray,
    parents: np.ndarray,
    x: np.ndarray,
    axes: np.ndarray,
    force: np.ndarray,
    torque: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """Each value moves all that lies beyond its atom, so it feels their summed force or torque."""
    for atom in order[:0:-1]:
        parent = parents[atom]
        for k in range(3):
            i, j = (k + 1) % 3, (k + 2) % 3
            for n in range(x.shape[2]):
                lever_i, lever_j = x[atom, i, n] - x[parent, i, n], x[atom, j, n] - x[parent, j, n]
                turn = (
                    torque[atom, k, n] + lever_i * force[atom, j, n] - lever_j * force[atom, i, n]
                )
                slopes[0, atom, n] += force[atom, k, n] * axes[atom, k, 0, n]
                slopes[1, atom, n] -= turn * axes[atom, k, 2, n]
                slopes[2, atom, n] += turn * axes[parent, k, 0, n]
                torque[parent, k, n] += turn
                force[parent, k, n] += force[atom, k, n]
