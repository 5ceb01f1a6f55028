"""What is measured on a system's points: observables, and named states."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.errors import InputError

POPULATION = "population."
TIMES = " times "


def population(state: str) -> str:
    """The name of the observable that is true inside a state. Its mean is the state's share."""
    return POPULATION + state


def excess(observable: str, state: str) -> str:
    """The name of a series: the observable less a constant inside a state, and zero outside.

    Its mean over the state's share is the observable's mean in that state, less the constant. That
    is the overall mean, so that a large offset costs no precision. It must cancel in an estimate.
    """
    return observable + TIMES + population(state)


class Derived(NamedTuple):
    """A function of the means of the named observables."""

    function: Callable[..., float]
    observables: tuple[str, ...]


class Assumption(NamedTuple):
    """What an estimate's formula takes to be zero, and what to say if it is not."""

    zero: Derived
    reason: str


def means_of(*observables: str) -> dict[str, Derived]:
    return {name: Derived(float, (name,)) for name in observables}


@dataclass(frozen=True)
class Observables:
    measure: Callable[[Tensor, Tensor], dict[str, Tensor]]
    """From points and their log p, to the value of each observable, (batch,)."""
    reported: Mapping[str, Derived]
    """The estimates that a run gives by default."""
    optional: Mapping[str, Derived] = field(default_factory=dict)
    """Those that it gives on request."""
    angles: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The periodic observables, each with the two ends of its period."""
    log_z_multiples: Mapping[str, float] = field(default_factory=lambda: {"log_z": 1.0})
    have_light_tails: bool = False
    """Whether each observable that `measure` gives is known to have a finite variance."""
    between_states: Mapping[str, Callable[[str, str], Derived]] = field(default_factory=dict)
    """From a state and the first state to the estimate NAME.STATE, also for states added later."""
    when_frozen: Mapping[str, str] = field(default_factory=dict)
    """For an observable that local steps may never change, what to say if the chains do not."""
    assumptions: Mapping[str, tuple[Assumption, ...]] = field(default_factory=dict)
    """By the name of the estimate that rests on them."""
    own: Callable[[Tensor], dict[str, Tensor]] = lambda points: {}
    """Like `measure`, for the user's own. Only this part may run the user's code."""

    def recorded(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        usual, own = self.measure(points, log_prob), self.own(points)
        for name in usual.keys() & own.keys():
            raise InputError(f"system: the name {name} is taken. Choose another")
        return usual | own

    @property
    def named(self) -> dict[str, Derived]:
        """Every estimate that is a function of means, and the mean of each observable they use."""
        estimates = {**self.optional, **self.reported}
        return means_of(*(n for own in estimates.values() for n in own.observables)) | estimates


class Edge(NamedTuple):
    """A part of a rare state that no walker stays in, so that only a special run can weigh it.

    It is where the absolute value of `observable` is below `width`.
    """

    observable: str
    width: float
    share: float | None
    """Of the state, roughly. None if the run did not converge."""
    remedy: str


def nowhere(points: Tensor) -> Tensor:
    """Membership of no sets at all, (batch, 0)."""
    return points.new_zeros(len(points), 0, dtype=torch.bool)


@dataclass(frozen=True)
class States:
    """Named parts of the space. Free-energy differences are measured from the first."""

    names: tuple[str, ...] = ()
    contain: Callable[[Tensor], Tensor] = nowhere
    """From points to whether each lies in each state, (batch, states)."""
    from_observables: Callable[[Mapping[str, Tensor]], Tensor] | None = None
    """The same from what was measured at the points, where that is quicker."""
    edges: Mapping[str, Callable[[], Edge]] = field(default_factory=dict)
