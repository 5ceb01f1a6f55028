"""Any OpenMM force as a differentiable torch term, at the cost of one call a geometry."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import openmm
import torch
from torch import Tensor, nn

from fieldflow.core.target import with_gradient
from fieldflow.molecule.parameters import context_of, plain


class OpenMMTerm(nn.Module):
    """These forces on OpenMM's Reference platform: (atoms, 3, batch) -> kJ/mol (batch,)."""

    def __init__(self, forces: Sequence[openmm.Force], atoms: int) -> None:
        super().__init__()
        self.context = context_of(map(copy.deepcopy, forces), atoms)

    def __reduce__(self) -> tuple[Any, ...]:
        """A context cannot be pickled or copied, so each copy makes its own."""
        system = self.context.getSystem()
        return OpenMMTerm, (system.getForces(), system.getNumParticles())

    def forward(self, positions: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._evaluate)(positions)
        return self._evaluate(positions)

    def _evaluate(self, positions: Tensor) -> Tensor:
        geometries = positions.detach().permute(2, 0, 1).double().contiguous().cpu().numpy()
        with_forces = positions.requires_grad and torch.is_grad_enabled()
        energies, forces = evaluate(self.context, geometries, with_forces)
        gradient = torch.from_numpy(-forces).to(positions).permute(1, 2, 0)
        return with_gradient(torch.from_numpy(energies).to(positions.device), positions, gradient)


def evaluate(
    context: openmm.Context, geometries: np.ndarray, with_forces: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Energies in kJ/mol of geometries (batch, atoms, 3), and their forces or else zeros."""
    energies, forces = np.full(len(geometries), np.inf), np.zeros_like(geometries)
    for index in np.flatnonzero(np.isfinite(geometries).all((1, 2))):
        context.setPositions(geometries[index])
        state = context.getState(energy=True, forces=with_forces)
        energies[index] = plain(state.getPotentialEnergy())
        if with_forces:
            forces[index] = plain(state.getForces(asNumpy=True))
    return energies, forces
