"""What is measured on every scalar field."""

from collections.abc import Callable

import torch
from torch import Tensor

from fieldflow.core.observables import Derived, Observables, means_of

SUSCEPTIBILITY_INPUTS = ("magnetization_squared", "abs_magnetization")
BINDER = Derived(
    lambda fourth, second: 1 - fourth / (3 * second**2),
    ("magnetization_fourth", "magnetization_squared"),
)


def sides(points: Tensor) -> Tensor:
    """Whether each point is in the state `plus`, and in `minus`."""
    total = points.sum(1)
    return torch.stack([total > 0, total < 0], 1)


def field_observables(
    sites: int, components: int, terms: Callable[[Tensor], dict[str, Tensor]], virial: Derived
) -> Observables:
    """`terms` gives the magnetization, and whatever `virial` needs."""

    def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        found = terms(points)
        size = found["magnetization"].abs()
        if components > 1:
            size = points.T.unflatten(0, (sites, -1)).mean(0).double().square().sum(0).sqrt()
        return found | {
            "abs_magnetization": size,
            "magnetization_squared": size**2,
            "magnetization_fourth": size**4,
            "action_density": -log_prob / sites,
        }

    reported = {
        **means_of("magnetization", "abs_magnetization", "magnetization_squared"),
        "susceptibility": Derived(
            lambda second, absolute: sites * (second - absolute**2), SUSCEPTIBILITY_INPUTS
        ),
        "binder": BINDER,
        **means_of("action_density"),
    }
    multiples = {"log_z": 1.0, "free_energy_density": -1 / sites}
    return Observables(measure, reported, {"schwinger_dyson": virial}, log_z_multiples=multiples)
