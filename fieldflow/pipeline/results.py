"""What a run found, and how the samplers' estimates become one answer."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fieldflow.core.estimate import Cause, Estimate, Withheld
from fieldflow.core.flow import TrainingRecord
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.advice import advise
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.methods import MethodResult, Methods, checked_methods
from fieldflow.pipeline.verdicts import POOLED, was_caught_out

SHOWN = 8
ADDED = {
    "flow_mcmc": "the flow's draws failed their checks, so the run added flow_mcmc",
    "local_mcmc": "the samplers with the flow left an answer withheld, so the run added local_mcmc",
    "tempering": "the samplers missed a basin or stuck in one, so the run added tempering",
    "annealed": "the flow was too weak for the plain samplers, so the run annealed from it",
    POOLED: "the chains reach a part that the flow lacks, so the run pooled neural_is with them",
}


@dataclass(frozen=True)
class Results:
    """What a run found: each sampler's estimates, and the answers that they give together."""

    folder: Path
    flow: TrainingRecord | None
    methods: Methods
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
        """The answer for each quantity."""
        return {name: self.best(name)[1] for name in self.quantities}

    @property
    def quantities(self) -> list[str]:
        return next((list(method.estimates) for method in self.methods.values()), [])

    @property
    def shown(self) -> list[str]:
        """Those for the terminal. Of a long numbered list, the first few and any that fail."""
        answers = self.estimates
        return [n for n in answers if is_early(n, answers) or answers[n].reason or n in self.errors]

    @property
    def imprecise(self) -> list[str]:
        """The quantities whose answers miss the error bars that were asked for."""
        answers = {
            name: self.best(name)[1].error for name in self.quantities if name in self.errors
        }
        return [name for name, e in answers.items() if e is None or e > self.errors[name]]

    @property
    def complete(self) -> bool:
        withheld = any(estimate.reason for estimate in self.estimates.values())
        return not (withheld or self.imprecise or self.lacks_a_part)

    @property
    def withholdings(self) -> list[str]:
        """A sentence for each method and each of its reasons."""
        groups, shown = defaultdict(list), self.shown
        for name in shown:
            for method, result in self.methods.items():
                if reason := result.estimates[name].reason:
                    groups[method, reason].append(name)
        lists = {key: ", ".join(names) for key, names in groups.items()}
        every = ", ".join(shown)
        return [
            f"{who} withheld {'everything' if names == every else names}: {why}"
            for (who, why), names in lists.items()
        ]

    @property
    def overruled(self) -> dict[str, Withheld]:
        """The methods whose draws the other methods have put in doubt, with the reason."""
        return {
            method: Withheld(estimate.reason or "", estimate.cause)
            for method, result in self.methods.items()
            for estimate in result.estimates.values()
            if estimate.cause is Cause.DISAGREEMENT
            or (estimate.cause is Cause.LOST_MODE and method == "local_mcmc")
        }

    def judging(self, samples: Mapping[str, Samples]) -> dict[str, Samples]:
        """The samples, of which those that were overruled withhold their estimates."""
        return {**samples} | {
            method: replace(samples[method], inherited_failure=failure)
            for method, failure in self.overruled.items()
            if method in samples
        }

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
        """The answer for one quantity, and the method that gave it.

        It comes from the most effective draws, and if possible from a method that was never caught
        out. The smallest error would favour the method that missed the most.
        """
        offered = {method: result.estimates[name] for method, result in self.methods.items()}
        if not (passed := self.passed(name)):
            causes = {estimate.cause for estimate in offered.values()}
            by_reason = defaultdict(list)
            for method, estimate in offered.items():
                by_reason[estimate.reason].append(method)
            reasons = (f"{', '.join(methods)}: {why}" for why, methods in by_reason.items())
            gravest = next((cause for cause in reversed(Cause) if cause in causes), None)
            return None, Estimate.withheld("; ".join(reasons), gravest)

        def standing(method: str) -> tuple[bool, float]:
            return not was_caught_out(self.methods[method].estimates), offered[method].ess or 0.0

        method = max(passed, key=standing)
        return method, offered[method]

    def as_json(self) -> dict[str, Any]:
        """The content of results.json."""
        answers = {name: self.best(name) for name in self.estimates}
        return {
            "system": self.system,
            "flow": asdict(self.flow) if self.flow else None,
            "estimates": {
                name: estimate_json(estimate) | {"method": method}
                for name, (method, estimate) in answers.items()
            },
            "methods": {
                method: _without_none(vars(result))
                | {"estimates": {name: estimate_json(e) for name, e in result.estimates.items()}}
                for method, result in self.methods.items()
            },
            "notes": list(self.notes),
            "advice": list(self.advice),
            "complete": self.complete,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any], folder: Path, config: Config) -> "Results":
        methods = TypeAdapter(dict[str, MethodResult]).validate_python(content["methods"])
        flow, errors = content["flow"] and TrainingRecord(**content["flow"]), config.sample.errors
        results = cls(folder, flow, methods, config.reference, content["system"], errors)
        remarks = {key: content.get(key, ()) for key in ("notes", "advice")}
        return replace(results, **remarks, lacks_a_part=not content.get("complete", True))

    @classmethod
    def of(
        cls, folder: Path, config: Config, flow: TrainingRecord | None, methods: Methods
    ) -> "Results":
        system, errors = config.system, config.sample.errors
        checked = checked_methods(methods, system.system.observables.angles)
        results = cls(folder, flow, checked, config.reference, system.describe(), errors)
        added = [method for method in ADDED if method not in config.methods]
        notes = [ADDED[method] for method in added if method in methods] + [
            f"{name} did not reach the error of {errors[name]:g} that was asked for"
            for name in (results.imprecise if methods else ())
        ]
        chains = (
            methods.get("flow_mcmc")
            if system.system.explorer.folding or system.plan().last_resort == "tempering"
            else None
        )
        if chains and chains.draws > 2 * config.sample.draws:
            notes.append(f"flow_mcmc needed longer chains, so it took {chains.draws:,} draws")
        notes += [
            f"{name} used {len(ladder)} temperatures, up to {ladder[-1]:.3g} times the system's "
            f"own, and its replicas made {method.round_trips:,} round trips"
            for name, method in methods.items()
            if (ladder := method.temperatures)
        ]
        shown = results.shown
        judged = {
            name: replace(method, estimates={key: method.estimates[key] for key in shown})
            for name, method in checked.items()
        }
        return replace(results, notes=notes, advice=advise(judged, flow, system.dim))


def is_early(name: str, names: Container[str]) -> bool:
    """False for NAME_9 and beyond, if the list goes on to NAME_13."""
    stem, _, number = name.rpartition("_")
    return not (number.isdecimal() and int(number) > SHOWN and f"{stem}_{SHOWN + 5}" in names)


def estimate_json(estimate: Estimate) -> dict[str, Any]:
    return {"value": None, "error": None} | _without_none(asdict(estimate))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
