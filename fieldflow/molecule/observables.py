"""What is measured on a molecule, and the estimates that follow from it."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from fieldflow.core.observables import Derived, Observables, States, excess, means_of, population
from fieldflow.molecule.mechanics import Mechanics

KJ_PER_KCAL = 4.184

Families = dict[str, Callable[[str, str], Derived]]


def observables(mechanics: Mechanics, states: States) -> Observables:
    def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        own = mechanics.like(points)
        values = own.variables(own.coordinates(points))
        energy = own.kt * (own.coordinates.log_jacobian(points) - log_prob)
        return {"energy": energy} | dict(zip(own.variables.names, values, strict=True))

    free_energies, thermal = Families(), Families()
    for name, kj in {"kj_mol": 1.0, "kcal_mol": KJ_PER_KCAL}.items():
        kt = mechanics.kt / kj
        free_energies[f"delta_f_{name}"] = partial(_free_energy, kt)
        thermal[f"delta_h_{name}"] = partial(_enthalpy_less_free_energy, 1 / kj, 0.0)
        thermal[f"t_delta_s_{name}"] = partial(_enthalpy_less_free_energy, 1 / kj, kt)
    return Observables(
        measure,
        _of_each(free_energies, states) | means_of(*map(population, states.names), "energy"),
        optional=_of_each(thermal, states),
        angles=dict.fromkeys(mechanics.variables.periodic, (-180.0, 180.0)),
        have_light_tails=True,
        between_states=free_energies | thermal,
    )


def _of_each(families: Families, states: States) -> dict[str, Derived]:
    return {
        f"{name}.{state}": between(state, states.names[0])
        for state in states.names[1:]
        for name, between in families.items()
    }


def _free_energy(kt: float, state: str, first: str) -> Derived:
    return Derived(partial(_difference, kt), (population(state), population(first)))


def _enthalpy_less_free_energy(per_kj: float, kt: float, state: str, first: str) -> Derived:
    """T delta S = delta H - delta F. With a `kt` of zero, it is delta H alone."""

    def between(share: float, first_share: float, energy: float, first_energy: float) -> float:
        rise = energy / share - first_energy / first_share
        return per_kj * rise - _difference(kt, share, first_share)

    shares = population(state), population(first)
    return Derived(between, (*shares, excess("energy", state), excess("energy", first)))


def _difference(unit: float, share: float, first: float) -> float:
    return unit * math.log(first / share)
