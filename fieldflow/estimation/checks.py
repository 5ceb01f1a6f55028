"""The checks that every kind of samples must pass, as a whole and state by state."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from fieldflow.core.estimate import Cause, Withheld, failure_of
from fieldflow.estimation.chunks import NOTES
from fieldflow.estimation.coverage import Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.edges import RARE, require_edge
from fieldflow.estimation.probes import Reach, reach_of, stored_probes, weigh_probes
from fieldflow.estimation.record import Record

MIN_VISITS = 25


@dataclass(frozen=True, repr=False, eq=False)
class Checked(Record):
    """Draws that know whether they can be trusted."""

    inherited_failure: Withheld | None = field(default=None, kw_only=True)
    """That of the samples from which these were thinned, which thinning could hide."""

    remedy: ClassVar[str]
    """For a missed part to which local steps lead."""

    @property
    def fault(self) -> str | None:
        """Why every estimate is withheld, if it is."""
        return str(self.failure) if self.failure else None

    @cached_property
    def failure(self) -> Withheld | None:
        if self.inherited_failure:
            return self.inherited_failure
        if (flaw := self.chunks[-1].get(f"{NOTES}flaw")) is not None:
            return Withheld(str(flaw[0]), Cause(flaw[1]))
        return failure_of(self.check) or failure_of(self._check_every_state_was_reached)

    @abstractmethod
    def check(self) -> None:
        """Raise Withheld for a fault that spoils every estimate."""

    @cached_property
    def coverage(self) -> Coverage | None:
        """None for a sampler that has no flow."""
        system, states = self.system, self.system.states.names
        if (probes := stored_probes(self.chunks, states)) is None:
            return None
        known = set(system.definition.quantities) - system.observables.angles.keys()
        landmarks = [name for name in self.series if name in known]
        populations = {state: self.share(state) for state in states}
        weighed = weigh_probes(probes, self.reach, self.rough_log_z, self.draws, populations)
        return Coverage(probes, *weighed, self.draws, self.remedy, landmarks)

    @property
    def rough_log_z(self) -> float:
        """With no check, as a scale for the weights."""
        raise NotImplementedError

    @cached_property
    def reach(self) -> Reach:
        return reach_of(self.chunks, self.system.states.names, self.bins.chains)

    @property
    def doubtful_states(self) -> list[str]:
        """Those that were visited, but with weights that cannot be trusted."""
        return list(filter(self.is_doubtful, self.states))

    def is_doubtful(self, state: str) -> bool:
        return bool(self.share(state) and failure_of(partial(self.check_state_weights, state)))

    @abstractmethod
    def state_ess(self, state: str) -> float:
        """The effective number of draws in a state."""

    def check_state(self, state: str) -> None:
        """Raise Withheld for a fault that spoils one state's population."""
        if (visits := self.state_ess(state)) < MIN_VISITS:
            raise Withheld(
                f"the state {state} had {told_apart(visits, MIN_VISITS)} independent visits, and "
                f"{MIN_VISITS} are needed. Take more draws. If it is a rare well, neural_is "
                "reaches it best",
                Cause.FEW_VISITS,
            )
        self.check_state_weights(state)
        if (edge := self.system.states.edges.get(state)) and self.share(state) <= RARE:
            require_edge(edge(), state, self.chunks, self.weights_of, visits)

    def check_state_weights(self, state: str) -> None:
        """A rare state's weights are all small, so they need a look of their own."""
        if self.coverage:
            self.coverage.require_state(state, self.share(state), self.state_ess(state))

    def error_with_missed(self, error: float, influence: np.ndarray | float) -> float:
        """For an estimate to which each probe would add that `influence`, times its share."""
        return self.coverage.widened(error, influence) if self.coverage else error

    def _check_every_state_was_reached(self) -> None:
        """A state that walkers entered and all left is rare, and not out of reach."""
        entered = self.chunks[-1].get(f"{NOTES}entered", itertools.repeat(True))
        for state, by_walkers in zip(self.system.states.names, entered, strict=False):
            if not by_walkers and not self.share(state):
                raise Withheld(
                    f"no walker or draw reached the state {state}, so it may hold any share of the "
                    "weight. Start from a point or a structure inside it, or remove that state",
                    Cause.UNREACHED_STATE,
                )
