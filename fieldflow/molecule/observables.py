"""What is measured on a molecule, and the estimates that follow from it."""

import math
from functools import partial

from torch import Tensor

from fieldflow.core.observables import Derived, Observables, States, means_of, population
from fieldflow.molecule.mechanics import Mechanics

KJ_PER_KCAL = 4.184


def observables(mechanics: Mechanics, states: States) -> Observables:
    def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        own = mechanics.like(points)
        values = own.variables(own.coordinates(points))
        energy = own.kt * (own.coordinates.log_jacobian(points) - log_prob)
        return {"energy": energy} | dict(zip(own.variables.names, values, strict=True))

    units = {"kj_mol": mechanics.kt, "kcal_mol": mechanics.kt / KJ_PER_KCAL}
    differences = {
        f"delta_f_{name}.{state}": Derived(
            partial(_difference, unit), (population(state), population(states.names[0]))
        )
        for state in states.names[1:]
        for name, unit in units.items()
    }
    return Observables(
        measure,
        differences | means_of(*map(population, states.names), "energy"),
        angles=dict.fromkeys(mechanics.variables.periodic, (-180.0, 180.0)),
        have_light_tails=True,
    )


def _difference(unit: float, share: float, first: float) -> float:
    return unit * math.log(first / share)
