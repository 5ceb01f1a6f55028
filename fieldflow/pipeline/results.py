"""What a run found, and how the samplers' estimates become one answer."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fieldflow.core.estimate import Estimate
from fieldflow.core.flow import TrainingRecord
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.advice import advise
from fieldflow.pipeline.config import Config

MAX_DISAGREEMENT = 5.0  # combined standard errors


@dataclass(frozen=True)
class MethodResult:
    seconds: float
    draws: int
    estimates: Mapping[str, Estimate]
    acceptance: float | None = None
    state_ess: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, samples: Samples, quantities: Sequence[str]) -> "MethodResult":
        return cls(
            seconds=samples.seconds,
            draws=samples.draws,
            estimates={name: samples.estimate(name) for name in quantities},
            acceptance=samples.acceptance if isinstance(samples, Chains) else None,
            state_ess={state: samples.state_ess(state) for state in samples.system.state_names},
        )


@dataclass(frozen=True)
class Results:
    folder: Path
    flow: TrainingRecord | None
    methods: Mapping[str, MethodResult]
    reference: Mapping[str, tuple[float, float]]
    system: Mapping[str, str] = field(default_factory=dict)
    errors: Mapping[str, float] = field(default_factory=dict)
    """The error bars that were asked for."""
    notes: Sequence[str] = ()
    advice: Sequence[str] = ()
    lacks_a_part: bool = False
    """Something was withheld that is not one of the estimates. A note says what."""

    @property
    def estimates(self) -> dict[str, Estimate]:
        """The answer: for each quantity, the most precise estimate that passed its checks."""
        return {name: self.best(name)[1] for name in self.quantities}

    @property
    def quantities(self) -> list[str]:
        return next((list(method.estimates) for method in self.methods.values()), [])

    @property
    def imprecise(self) -> list[str]:
        """The quantities whose answers miss the error bars that were asked for."""
        answers = {name: self.best(name)[1].error for name in self.errors}
        return [name for name, e in answers.items() if e is None or e > self.errors[name]]

    @property
    def complete(self) -> bool:
        withheld = any(estimate.reason for estimate in self.estimates.values())
        return not (withheld or self.imprecise or self.lacks_a_part)

    @property
    def withholdings(self) -> list[str]:
        """A sentence for each method and each of its reasons."""
        groups = defaultdict(list)
        for name, answer in self.estimates.items():
            reasons = {
                method: result.estimates[name].reason for method, result in self.methods.items()
            }
            if answer.reason and not all(reasons.values()):
                reasons["The run"] = answer.reason
            for method, reason in reasons.items():
                if reason:
                    groups[method, reason].append(name)
        lists = {key: ", ".join(names) for key, names in groups.items()}
        every = ", ".join(self.quantities)
        return [
            f"{who} withheld {'everything' if names == every else names}: {why}"
            for (who, why), names in lists.items()
        ]

    def lacking(self, note: str) -> "Results":
        return replace(self, notes=[*self.notes, note], lacks_a_part=True)

    def passed(self, name: str) -> dict[str, tuple[float, float]]:
        """The value and error from each method that did not withhold the quantity."""
        offered = {method: result.estimates[name] for method, result in self.methods.items()}
        return {
            method: (estimate.value, estimate.error)
            for method, estimate in offered.items()
            if estimate.value is not None and estimate.error is not None
        }

    def best(self, name: str) -> tuple[str | None, Estimate]:
        """The answer for one quantity, and the method that gave it."""
        offered = {method: result.estimates[name] for method, result in self.methods.items()}
        if not (passed := self.passed(name)):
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
            "notes": list(self.notes),
            "advice": list(self.advice),
            "complete": self.complete,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any], folder: Path, config: Config) -> "Results":
        methods = TypeAdapter(dict[str, MethodResult]).validate_python(content["methods"])
        flow = TrainingRecord(**content["flow"]) if content["flow"] else None
        return cls(
            folder,
            flow,
            methods,
            config.reference,
            content["system"],
            config.sample.errors,
            notes=content.get("notes", ()),
            advice=content.get("advice", ()),
            lacks_a_part=not content.get("complete", True),
        )

    @classmethod
    def of(
        cls,
        folder: Path,
        config: Config,
        flow: TrainingRecord | None,
        methods: Mapping[str, MethodResult],
    ) -> "Results":
        description, errors = config.system.describe(), config.sample.errors
        results = cls(folder, flow, methods, config.reference, description, errors)
        notes = [
            f"{name} did not reach the error of {errors[name]:g} that was asked for"
            for name in (results.imprecise if methods else ())
        ]
        if "annealed" in methods and "annealed" not in config.sample.methods:
            notes.insert(
                0, "the flow was too weak for the plain samplers, so the run annealed from it"
            )
        return replace(results, notes=notes, advice=advise(results, config.system.dim))


def _estimate_json(estimate: Estimate) -> dict[str, Any]:
    return {"value": None, "error": None} | _without_none(asdict(estimate))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
