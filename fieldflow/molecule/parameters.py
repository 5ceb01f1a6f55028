"""From OpenMM's quantities to numbers and tensors, in its own units: nm, radians and kJ/mol."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import openmm
import torch
from openmm.unit import is_quantity, md_unit_system
from torch import Tensor, nn

# Set-up needs forces, and what it keeps is differentiated later. This undoes a caller's
# `inference_mode`, and `no_grad` too.
with_autograd = torch.inference_mode(False)


class OnDevices(nn.Module):
    """A module of constants, with a copy for each device and dtype that it meets."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[tuple[torch.device, torch.dtype], Self] = {}

    def like(self, tensor: Tensor) -> Self:
        if (key := (tensor.device, tensor.dtype)) not in self._copies:
            self._copies[key] = with_autograd(lambda: copy.deepcopy(self).to(*key))()
        return self._copies[key]

    def __getstate__(self) -> dict[str, Any]:
        """Without the copies, for another process may not have their devices."""
        return super().__getstate__() | {"_copies": {}}


reference_platform = partial(openmm.Platform.getPlatformByName, "Reference")


def context_of(forces: Iterable[openmm.Force], atoms: int) -> openmm.Context:
    """For energies and minimising. Its System takes over these forces."""
    system = openmm.System()
    for _ in range(atoms):
        system.addParticle(1.0)
    for force in forces:
        system.addForce(force)
    return openmm.Context(system, openmm.VerletIntegrator(0.001), reference_platform())


def parameter_table(force: openmm.Force, entry: str, columns: int) -> Tensor:
    """A force's parameters for each "Bond", "Particle" or other entry, (columns, entries)."""
    count, read = getattr(force, f"getNum{entry}s")(), getattr(force, f"get{entry}Parameters")
    rows = [[plain(value) for value in read(row)] for row in range(count)]
    return torch.tensor(rows, dtype=torch.float64).reshape(count, columns).T.contiguous()


def plain(value: Any) -> Any:
    return value.value_in_unit_system(md_unit_system) if is_quantity(value) else value


def constant(tensor: Tensor) -> Tensor:
    return nn.Buffer(tensor.contiguous(), persistent=False)


def total_charge(system: openmm.System) -> float | None:
    for force in system.getForces():
        if isinstance(force, openmm.NonbondedForce):
            atoms = range(force.getNumParticles())
            return sum(plain(force.getParticleParameters(atom)[0]) for atom in atoms)
    return None
