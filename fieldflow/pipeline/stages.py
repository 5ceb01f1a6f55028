"""config -> flow -> samples -> estimates, each stage going on from wherever it had got to."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, cast

from fieldflow import registry
from fieldflow.core.basins import Finder
from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate
from fieldflow.core.flow import Flow
from fieldflow.core.job import Job
from fieldflow.core.setup import Setup
from fieldflow.estimation.samples import Samples
from fieldflow.flows.storage import load_flow, load_record, save_flow
from fieldflow.pipeline.archives import replacing
from fieldflow.pipeline.checkpoints import checkpoint_files
from fieldflow.pipeline.folder import FLOW, RESULTS
from fieldflow.pipeline.found_states import FoundStates
from fieldflow.pipeline.goals import next_draws
from fieldflow.pipeline.methods import Methods
from fieldflow.pipeline.products import write_autocorrelation_times
from fieldflow.pipeline.questions import Questions, best_of
from fieldflow.pipeline.rations import ration
from fieldflow.pipeline.remedies import Remedies
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.supervisor import Supervisor, phase
from fieldflow.pipeline.verdicts import was_caught_out
from fieldflow.samplers.prober import Prober
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import Sampler
from fieldflow.training.fitting import fitted
from fieldflow.training.loop import trained


class Stages:
    def __init__(self, supervisor: Supervisor, compared: Mapping[str, Estimate]) -> None:
        self.supervisor, self.setup = supervisor, supervisor.setup
        self.folder, self.config = supervisor.folder, supervisor.config
        self.lead = supervisor.setup.ranks.lead
        self.flow: Flow | None = None
        self.prober: Prober | None = None
        self.samples: dict[str, Samples] = {}  # on the leader, as are the found states
        self.with_states: dict[str, Samples] = {}
        self.questions = Questions(self.config, compared)
        self.methods: Methods = {}

    def run(self) -> Results:
        with self._phase("estimation"):  # all that no inner phase or job names
            return self._run()

    def _phase(self, name: str) -> AbstractContextManager[None]:
        return phase(name, self.supervisor.shows_progress)

    def _run(self) -> Results:
        if self.config.needs_flow:
            with self._phase("set-up of training"):
                self.flow = self._trained_flow()
                self.setup = self.setup.matching(self.flow.state_dict())
                self.prober = Prober(self.setup, self.flow, self.config.sample.draws)
        for method in self.config.methods:
            self._sample(method, ration(self.config, self.flow, method) or self.config.sample.draws)
        self._draw_what_is_missing()
        if finder := self.config.finder:
            with self._phase(f"search for {finder.noun}s"):
                self.methods = self.lead(lambda: self._with_found_states(finder))
            self._draw_what_is_missing()
        results = self._results()
        results = replace(results, notes=[*results.notes, *self.config.system.caveats()])
        jobs = {}
        for key, product in self.config.products.items():
            if product.has_stage:
                with self._phase(f"set-up of {key}"):
                    jobs[key] = self.supervisor.carry_out(key, self.setup, product.job)
        with self._phase("writing of results"):
            return self.lead(lambda: self._written(results, jobs))

    def _draw_what_is_missing(self) -> None:
        while more := self.lead(self._more_draws):
            self._sample(*more)

    def _more_draws(self) -> tuple[str, int] | None:
        results = self._results()
        remedy = self._remedies.after(results, self.methods, self.samples)
        return remedy or next_draws(results, self.config.sample)

    @property
    def _remedies(self) -> Remedies:
        return Remedies(self.config, self.setup, self.folder.path, self.flow)

    def _results(self) -> Results:
        record = self.flow.record if self.flow else None
        return Results.of(self.folder.path, self.config, record, dict(self.methods))

    def _trained_flow(self) -> Flow:
        path = self.folder.path / FLOW
        if not self.lead(self._has_flow):
            start, options = self.config.start, self.config.training
            carry_out = self.supervisor.carry_out
            if fit := self.config.fit:
                data = fit.read(self.config.system)
                start = fitted(self.setup, data, start, fit.steps, options.learning_rate, carry_out)
            training = trained(self.setup, options, start, carry_out, self.config.sample.draws)
            self.lead(lambda: self._store(training.result()))
        # From the file even now, so that a resumed run computes with the very same tensors.
        return load_flow(path, model=self.setup.system.recipe.own()).to(self.setup.device)

    def _has_flow(self) -> bool:
        """A torn flow file is made again from the last checkpoint of its training."""
        path = self.folder.path / FLOW
        try:
            return path.exists() and bool(load_record(path))
        except InputError:
            if any(checkpoint_files(self.folder.path, "train")):
                return False
            raise

    def _store(self, flow: Flow) -> None:
        with replacing(self.folder.path / FLOW) as partial:
            save_flow(flow, partial)

    def _sample(self, method: str, draws: int) -> None:
        with self._phase(f"set-up of {method}"):
            self._draw(method, draws)
        self.methods = self.lead(lambda: self._estimate(method))

    def _draw(self, method: str, draws: int) -> None:
        checkpoint = self.supervisor.last_good(method)
        stored = checkpoint.recorder if checkpoint else {}
        # An extension that was under way comes first.
        is_rationed = ration(self.config, self.flow, method)
        if self.config.sample.errors or self._remedies.may_temper or is_rationed:
            draws = max(draws, min(stored.get("goal", 0), self.config.sample.max_draws))
        if checkpoint and checkpoint.progress < 1:  # its latest draws are not yet in a chunk
            draws = max(draws, stored["count"] + 1)
        if stored.get("count", 0) < draws:
            self.supervisor.stop_if_asked()
            build = partial(
                self._sampler, method, draws, checkpoint.snapshots[0] if checkpoint else {}
            )
            self.supervisor.go_on(checkpoint, self.setup, build)

    def _sampler(self, name: str, draws: int, stored: dict[str, Any], setup: Setup) -> Sampler:
        method, chunks = self._remedies.method(name, draws), self.folder.chunks(name)
        request = Request(draws, {}, self.config.configurations, chunks, self.prober, stored)
        return method.job(setup, request, cast(Flow, self.flow if method.takes_flow else None))

    def _estimate(self, method: str) -> Methods:
        samples = self.folder.samples(method, self.setup.system)
        assert samples is not None
        self.samples[method] = self.with_states[method] = samples
        if self.questions.found:
            return self._listed_afresh(self.questions.found)
        known = {name: result for name, result in self.methods.items() if name != method}
        return self.questions.answered_by(self.samples, known)

    def _with_found_states(self, finder: Finder) -> Methods:
        """The basins are found once, so that more draws never move their borders."""
        if any(set(finder.observables) - set(own.series) for own in self.samples.values()):
            return self.methods  # release 0.4.0 recorded fewer observables
        stored = FoundStates.stored(finder, self.folder.path)
        return self._listed_afresh(stored or FoundStates.among(finder, best_of(self.samples)))

    def _listed_afresh(self, found: FoundStates) -> Methods:
        found = found.listed_by(best_of(self.samples))
        for _ in range(2):
            self.questions = replace(self.questions, found=found)
            found.store(self.folder.path)
            self.with_states = self.questions.with_states(self.samples)
            self.methods = self.questions.answered_by(self.with_states)
            listed, found = found.listed, found.sorted_by(self._results().estimates)
            if found.listed == listed:
                break
        return self.methods

    def _written(self, results: Results, jobs: dict[str, Job]) -> Results:
        samples = results.judging(self.with_states)
        if found := self.questions.found:
            answers = results.estimates
            sound = [m for m in samples if not was_caught_out(results.methods[m].estimates)]
            trusted = [samples[method] for method in sound or samples]
            remarks = found.write(self.folder.path, lambda n: answers.get(n) or _best(trusted, n))
            results = replace(results, notes=[*results.notes, *remarks])
        write_autocorrelation_times(self.folder.path, samples, results.quantities)
        registry.function_of(self.config.system.kind, "files")(self.folder.path, samples)
        for key, product in self.config.products.items():
            if withheld := product.write(self.folder.path, samples, jobs.get(key)):
                results = results.lacking(withheld)
        self.folder.write(RESULTS, results.as_json())
        return results


def _best(samples: list[Samples], name: str) -> Estimate:
    return max((own.estimate(name) for own in samples), key=lambda one: one.ess or 0.0)
