"""config -> flow -> samples -> estimates, each stage going on from wherever it had got to."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Cause
from fieldflow.core.flow import Flow
from fieldflow.core.job import Job
from fieldflow.estimation.samples import Samples
from fieldflow.flows.storage import load_flow, load_record, save_flow
from fieldflow.lattice.potential import MeanForce
from fieldflow.pipeline.archives import replacing
from fieldflow.pipeline.checkpoints import checkpoint_files
from fieldflow.pipeline.config import USUAL_METHODS
from fieldflow.pipeline.folder import FLOW, RESULTS
from fieldflow.pipeline.goals import next_draws
from fieldflow.pipeline.products import write_potential, write_products
from fieldflow.pipeline.results import MethodResult, Results, pooled_result
from fieldflow.pipeline.supervisor import Supervisor, phase
from fieldflow.pipeline.verdicts import POOLED
from fieldflow.samplers.annealed import Annealed
from fieldflow.samplers.flow_mcmc import FlowMcmc
from fieldflow.samplers.hybrid import Hybrid
from fieldflow.samplers.local_mcmc import LocalMcmc
from fieldflow.samplers.markov import ChainOptions
from fieldflow.samplers.neural_is import NeuralIS
from fieldflow.samplers.neutra_mcmc import Neutra
from fieldflow.samplers.prober import Prober
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import Sampler
from fieldflow.training.fitting import Fitting
from fieldflow.training.loop import trained

SAMPLERS: dict[str, Any] = {
    kind.name: kind for kind in (NeuralIS, FlowMcmc, Neutra, Annealed, Hybrid, LocalMcmc)
}
FALLBACK_DRAWS, FALLBACK_SHARE = 8192, 1 / 32  # an annealed draw costs dozens of plain ones
MOST_ADDED_DRAWS, ADDED_CHAIN_LENGTH = 100_000, 500
RARE_PARTS = {Cause.MISSED_PART, Cause.RARE_EVENTS}
FLOW_FAULTS = {Cause.LOST_MODE, Cause.UNEVEN_WEIGHTS}
PAST_SAMPLING = {Cause.DIVERGENCE, Cause.ARITHMETIC, Cause.UNREACHED_STATE}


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
                self.config.system.align_with(self.flow)
                self.prober = Prober(self.setup, self.flow)
        for method in self.config.sample.methods:
            self._sample(method, self.config.sample.draws)
        while more := self.lead(self._more_draws):
            self._sample(*more)
        results = self._results()
        results = replace(results, notes=[*results.notes, *self.config.system.caveats()])
        if options := self.config.effective_potential:
            with self._phase(f"set-up of {MeanForce.name}"):
                self._finish(job := MeanForce(self.setup, options))
            potential = job.result()
            self.lead(lambda: write_potential(self.folder.path, potential))
            if potential.reason:
                results = results.lacking(
                    f"part of the effective potential is withheld: {potential.reason}"
                )
        with self._phase("writing of results"):
            self.lead(lambda: self._write(results))
        return results

    def _more_draws(self) -> tuple[str, int] | None:
        if chains := self._chains_to_add():
            return chains, min(self.config.sample.draws, MOST_ADDED_DRAWS)
        if "annealed" not in self.methods and self._needs_annealing():
            return "annealed", max(FALLBACK_DRAWS, int(FALLBACK_SHARE * self.config.sample.draws))
        return next_draws(self._results(), self.config.sample)

    def _chains_to_add(self) -> str | None:
        """Those whose local steps may lead to what an answer was withheld for lacking."""
        if not (self.flow and self.config.sample.chains_if_missed):
            return None
        causes = self._causes()
        if "flow_mcmc" not in self.methods and causes & (RARE_PARTS | FLOW_FAULTS):
            return "flow_mcmc"
        if "local_mcmc" not in self.methods and causes & RARE_PARTS and self._has_clusters:
            return "local_mcmc"
        return None

    def _causes(self) -> set[Cause]:
        """Of the answers that are withheld."""
        return {answer.cause for answer in self._results().estimates.values() if answer.cause}

    @property
    def _has_clusters(self) -> bool:
        return self.config.system.local_kernel(self.setup.device) == "cluster"

    def _needs_annealing(self) -> bool:
        """If an answer is withheld and the flow is to blame, rather than too few draws."""
        sample = self.config.sample
        if sample.methods != USUAL_METHODS or not sample.anneal_if_weak:
            return False
        if any(checkpoint_files(self.folder.path, "annealed")):
            return True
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
            if fit := self.config.fit:
                data = fit.read(self.config.system)
                self._finish(
                    job := Fitting(self.setup, data, start, fit.steps, options.learning_rate)
                )
                start = job.result()
            training = trained(self.setup, options, start, self._finish)
            self.lead(lambda: self._store(training.result()))
        # From the file even now, so that a resumed run computes with the very same tensors.
        return load_flow(path, model=self.config.system.own_flow).to(self.setup.device)

    def _finish(self, job: Job) -> None:
        self.supervisor.restore(job, self.supervisor.last_good(job.name))
        self.supervisor.finish(job)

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
        if self.config.sample.errors:  # an extension that was under way comes first
            draws = max(draws, min(stored.get("goal", 0), self.config.sample.max_draws))
        if checkpoint and checkpoint.progress < 1:  # its latest draws are not yet in a chunk
            draws = max(draws, stored["count"] + 1)
        if stored.get("count", 0) < draws:
            self.supervisor.stop_if_asked()
            sampler = self._sampler(method, draws, stored.get("chains"))
            self.supervisor.restore(sampler, checkpoint)
            sampler.recorder.goal = draws
            self.supervisor.finish(sampler)

    def _sampler(self, method: str, draws: int, chains: int | None) -> Sampler:
        chunks = self.folder.chunks(method)
        request = Request(draws, {}, self.config.configurations, chunks, self.prober)
        arguments: list[Any] = [] if method == LocalMcmc.name else [self.flow]
        if options := getattr(self.config.sample, method, None):
            is_added = method not in self.config.sample.methods
            if method == "flow_mcmc" and is_added and self._has_clusters:
                # Its local steps are what is wanted of it, and clusters need no long chains.
                wide = max(16, draws // ADDED_CHAIN_LENGTH)
                options = options.model_copy(update={"flow_steps": 1, "chains": wide})
            if chains and isinstance(options, ChainOptions):
                options = options.model_copy(update={"chains": chains})
            arguments.append(options)
        return SAMPLERS[method](self.setup, request, *arguments)

    def _estimate(self, method: str) -> dict[str, MethodResult]:
        samples = self.folder.samples(method, self.config.system)
        assert samples is not None
        self.samples[method] = samples
        quantities = self.config.quantities
        return {method: MethodResult.of(samples, quantities)} | pooled_result(
            self.samples, quantities
        )

    def _write(self, results: Results) -> None:
        overruled = {
            method: replace(self.samples[method], inherited_failure=failure)
            for method, failure in results.overruled.items()
            if method in self.samples
        }
        write_products(self.folder.path, self.config, self.samples | overruled)
        self.folder.write(RESULTS, results.as_json())
