"""config -> flow -> samples -> estimates, each stage going on from wherever it had got to."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, cast

from fieldflow import registry
from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Cause
from fieldflow.core.flow import Flow
from fieldflow.core.job import Job
from fieldflow.core.setup import Setup
from fieldflow.estimation.samples import Samples
from fieldflow.flows.storage import load_flow, load_record, save_flow
from fieldflow.pipeline.archives import replacing
from fieldflow.pipeline.checkpoints import checkpoint_files
from fieldflow.pipeline.config import USUAL_METHODS
from fieldflow.pipeline.folder import FLOW, RESULTS
from fieldflow.pipeline.goals import next_draws
from fieldflow.pipeline.methods import MethodResult, pooled_result
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.supervisor import Supervisor, phase
from fieldflow.pipeline.verdicts import POOLED
from fieldflow.samplers.prober import Prober
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import Sampler
from fieldflow.training.fitting import fitted
from fieldflow.training.loop import trained

FALLBACK_DRAWS, FALLBACK_SHARE = 8192, 1 / 32  # an annealed draw costs dozens of plain ones
MOST_ADDED_DRAWS, ADDED_CHAIN_LENGTH = 100_000, 500
LONGER = 3  # times the draws, for chains among folds
WANT_OF_DRAWS = {Cause.FEW_DRAWS, Cause.FEW_VISITS}
RARE_PARTS = {Cause.MISSED_PART, Cause.RARE_EVENTS}
FLOW_FAULTS = {Cause.LOST_MODE, Cause.UNEVEN_WEIGHTS}
FOLD_FAULTS = {Cause.MISSED_PART, Cause.LOST_MODE, Cause.STUCK}
PAST_SAMPLING = {Cause.DIVERGENCE, Cause.ARITHMETIC, Cause.UNREACHED_STATE, Cause.UNSETTLED_SEARCH}


class Stages:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.setup = supervisor, supervisor.setup
        self.folder, self.config = supervisor.folder, supervisor.config
        self.lead = supervisor.setup.ranks.lead
        self.flow: Flow | None = None
        self.prober: Prober | None = None
        self.samples: dict[str, Samples] = {}  # on the leader
        self.methods: dict[str, MethodResult] = {}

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
                self.prober = Prober(self.setup, self.flow)
        for method in self.config.sample.methods:
            self._sample(method, self.config.sample.draws)
        while more := self.lead(self._more_draws):
            self._sample(*more)
        results = self._results()
        results = replace(results, notes=[*results.notes, *self.config.system.caveats()])
        jobs = {}
        for key, product in self.config.products.items():
            if product.has_stage:
                with self._phase(f"set-up of {key}"):
                    jobs[key] = self.supervisor.carry_out(key, self.setup, product.job)
        with self._phase("writing of results"):
            return self.lead(lambda: self._written(results, jobs))

    def _more_draws(self) -> tuple[str, int] | None:
        if longer := self._longer_chains():
            return "flow_mcmc", longer
        if chains := self._chains_to_add():
            return chains, min(self.config.sample.draws, MOST_ADDED_DRAWS)
        if "annealed" not in self.methods and self._needs_annealing():
            return "annealed", max(FALLBACK_DRAWS, int(FALLBACK_SHARE * self.config.sample.draws))
        return next_draws(self._results(), self.config.sample)

    def _longer_chains(self) -> int | None:
        """Among folds, flow-MCMC may only need more time, which costs far less than tempering."""
        sample, chains = self.config.sample, self.methods.get("flow_mcmc")
        if not (chains and self._folds and sample.chains_if_missed and self._causes()):
            return None
        own = {estimate.cause for estimate in chains.estimates.values() if estimate.cause}
        draws = min(LONGER * sample.draws, sample.max_draws)
        return draws if own <= WANT_OF_DRAWS and chains.draws < draws else None

    def _chains_to_add(self) -> str | None:
        """Those whose local steps may lead to what an answer was withheld for lacking."""
        if not (self.flow and self.config.sample.chains_if_missed):
            return None
        causes = self._causes()
        if "flow_mcmc" not in self.methods and causes & (RARE_PARTS | FLOW_FAULTS):
            return "flow_mcmc"
        if "local_mcmc" not in self.methods and causes & RARE_PARTS and self._steps_cross:
            return "local_mcmc"
        if "tempering" not in self.methods and causes & FOLD_FAULTS and self._folds:
            return "tempering"
        return None

    def _causes(self) -> set[Cause]:
        """Of the answers that are withheld."""
        return {answer.cause for answer in self._results().estimates.values() if answer.cause}

    @property
    def _folds(self) -> bool:
        return self.setup.system.explorer.folding is not None

    @property
    def _steps_cross(self) -> bool:
        """Whether the default local kernel passes between the modes by itself."""
        return self.setup.system.kernels.usually_cross(self.setup.device)

    def _needs_annealing(self) -> bool:
        """If an answer is withheld and the flow is to blame, rather than too few draws."""
        sample = self.config.sample
        if sample.methods != USUAL_METHODS or not sample.anneal_if_weak:
            return False
        if any(checkpoint_files(self.folder.path, "annealed")):
            return True
        if "tempering" in self.methods:  # annealing would lack the folds that the flow lacks
            return False
        plain = self.samples["neural_is"]
        withheld = self._causes() - PAST_SAMPLING
        return bool(withheld) and plain.fault is not None and plain.draws >= FALLBACK_DRAWS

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
            training = trained(self.setup, options, start, carry_out)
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
        self.methods.pop(POOLED, None)
        self.methods |= self.lead(lambda: self._estimate(method))

    def _draw(self, method: str, draws: int) -> None:
        checkpoint = self.supervisor.last_good(method)
        stored = checkpoint.recorder if checkpoint else {}
        if self.config.sample.errors or self._folds:  # an extension that was under way comes first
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
        method, chunks = self.config.sample.method(name), self.folder.chunks(name)
        if name == "flow_mcmc" and name not in self.config.sample.methods and self._steps_cross:
            # It was added for its local steps, and those that cross need no long chains.
            wide = max(16, draws // ADDED_CHAIN_LENGTH)
            method = method.model_copy(update={"flow_steps": 1, "chains": wide})
        request = Request(draws, {}, self.config.configurations, chunks, self.prober, stored)
        return method.job(setup, request, cast(Flow, self.flow if method.takes_flow else None))

    def _estimate(self, method: str) -> dict[str, MethodResult]:
        samples = self.folder.samples(method, self.setup.system)
        assert samples is not None
        self.samples[method] = samples
        quantities = self.config.quantities
        own = {method: MethodResult.of(samples, quantities)}
        return {**own, **pooled_result(self.samples, quantities)}

    def _written(self, results: Results, jobs: dict[str, Job]) -> Results:
        overruled = {
            method: replace(self.samples[method], inherited_failure=failure)
            for method, failure in results.overruled.items()
            if method in self.samples
        }
        samples = self.samples | overruled
        registry.function_of(self.config.system.kind, "files")(self.folder.path, samples)
        for key, product in self.config.products.items():
            if withheld := product.write(self.folder.path, samples, jobs.get(key)):
                results = results.lacking(withheld)
        self.folder.write(RESULTS, results.as_json())
        return results
