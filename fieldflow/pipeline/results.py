"""What a run found, and how the samplers' estimates become one answer."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fieldflow.core.estimate import Estimate
from fieldflow.core.flow import TrainingRecord

FORMAT = 1
MAX_DISAGREEMENT = 5.0  # combined standard errors


@dataclass(frozen=True)
class MethodResult:
    seconds: float
    draws: int
    acceptance: float | None
    estimates: Mapping[str, Estimate]
    state_ess: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Results:
    folder: Path
    flow: TrainingRecord | None
    methods: Mapping[str, MethodResult]
    reference: Mapping[str, tuple[float, float]]
    system: Mapping[str, str] = field(default_factory=dict)

    @property
    def estimates(self) -> dict[str, Estimate]:
        """The answer: for each quantity, the most precise estimate that passed its checks."""
        return {name: self.best(name)[1] for name in next(iter(self.methods.values())).estimates}

    @property
    def complete(self) -> bool:
        return all(estimate.reason is None for estimate in self.estimates.values())

    def best(self, name: str) -> tuple[str | None, Estimate]:
        """The answer for one quantity, and the method that gave it."""
        offered = {method: result.estimates[name] for method, result in self.methods.items()}
        passed = {
            method: (estimate.value, estimate.error)
            for method, estimate in offered.items()
            if estimate.value is not None and estimate.error is not None
        }
        if not passed:
            reasons = (f"{method}: {estimate.reason}" for method, estimate in offered.items())
            return None, Estimate.withheld("; ".join(reasons))
        for first, second in itertools.combinations(passed, 2):
            if (gap := abs(offered[first].deviation(*passed[second]))) > MAX_DISAGREEMENT:
                return None, Estimate.withheld(
                    f"{first} and {second} disagree by {gap:.1f} standard errors. "
                    "Train longer, and take more draws"
                )
        method = min(passed, key=lambda method: passed[method][1])
        return method, offered[method]

    def as_json(self) -> dict[str, Any]:
        """The content of results.json."""
        answers = {name: self.best(name) for name in self.estimates}
        return {
            "format": FORMAT,
            "system": self.system,
            "flow": asdict(self.flow) if self.flow else None,
            "estimates": {
                name: _estimate_json(estimate) | {"method": method}
                for name, (method, estimate) in answers.items()
            },
            "methods": {
                method: _without_none(vars(result))
                | {"estimates": {name: _estimate_json(e) for name, e in result.estimates.items()}}
                for method, result in self.methods.items()
            },
        }


def _estimate_json(estimate: Estimate) -> dict[str, Any]:
    return {"value": None, "error": None} | _without_none(asdict(estimate))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
