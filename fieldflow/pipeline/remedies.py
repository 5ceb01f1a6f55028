"""What a run does about answers that are withheld: longer chains, or another sampler."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fieldflow.core.estimate import Cause
from fieldflow.core.flow import Flow
from fieldflow.core.setup import Setup
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.checkpoints import checkpoint_files
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.methods import Methods
from fieldflow.pipeline.rations import CHAINS, ration
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.verdicts import OF_THE_SYSTEM, was_caught_out
from fieldflow.samplers.flow_mcmc import FLOW_STEPS_WITH_FOLDS
from fieldflow.samplers.method import Method

ANNEALED_DRAWS, ANNEALED_SHARE = 8192, 1 / 32  # an annealed draw costs dozens of plain ones
MOST_ADDED_DRAWS, ADDED_CHAIN_LENGTH = 100_000, 500
LONGER = 3  # times the draws, for chains that need more time
LADDER_SHARE = 0.1  # of the draws, for a ladder that is added where nothing folds
WEAK_ESS, LEAST_ACCEPTANCE = 0.1, 0.02
WANT_OF_DRAWS = {Cause.FEW_DRAWS, Cause.FEW_VISITS}
RARE_PARTS = {Cause.MISSED_PART, Cause.RARE_EVENTS}
FLOW_FAULTS = {Cause.LOST_MODE, Cause.UNEVEN_WEIGHTS}
FOLD_FAULTS = {Cause.MISSED_PART, Cause.LOST_MODE, Cause.STUCK}
PAST_SAMPLING = {*OF_THE_SYSTEM, Cause.ARITHMETIC, Cause.UNREACHED_STATE, Cause.UNSETTLED_SEARCH}

Remedy = tuple[str, int]
"""A method, and the draws that it is to have in all."""


@dataclass(frozen=True)
class Remedies:
    """Each choice rests on the draws alone, so a resumed run makes the same ones."""

    config: Config
    setup: Setup
    folder: Path
    flow: Flow | None

    def after(
        self, results: Results, methods: Methods, samples: Mapping[str, Samples]
    ) -> Remedy | None:
        """`methods` are each sampler's own results, before they were checked against each other."""
        causes = {name: answer.cause for name, answer in results.estimates.items() if answer.cause}
        if rationed := self._rationed_but_needed(results, methods, causes):
            return rationed, self.config.sample.draws
        if self.config.sample.chains_if_missed:
            for method in ("tempering", "flow_mcmc"):
                if draws := self._longer(method, methods, list(causes)):
                    return method, draws
            if added := self._chains_to_add(methods, causes):
                return added
        if self._needs_annealing(samples, set(causes.values())):
            return "annealed", max(ANNEALED_DRAWS, int(ANNEALED_SHARE * self.config.sample.draws))
        return None

    def method(self, name: str, draws: int) -> Method:
        """With the options that suit the reason for which it runs."""
        method = self.config.sample.method(name)
        if ration(self.config, self.flow, name):
            return method.model_copy(update={"chains": CHAINS})
        if name != "flow_mcmc":
            return method
        if name not in self.config.sample.methods and self._steps_cross:
            # It was added for its local steps, and those that cross need no long chains.
            wide = max(16, draws // ADDED_CHAIN_LENGTH)
            return method.model_copy(update={"flow_steps": 1, "chains": wide})
        is_weak = self.flow and self.flow.record and self.flow.record.ess < WEAK_ESS
        if is_weak and self.config.last_resort == "tempering" and method == type(method)():
            # Only local steps free a chain from a point that the flow seldom draws.
            return method.model_copy(update={"flow_steps": FLOW_STEPS_WITH_FOLDS})
        return method

    @property
    def may_temper(self) -> bool:
        return self._folds or self.config.last_resort == "tempering"

    def _rationed_but_needed(
        self, results: Results, methods: Methods, causes: Mapping[str, Cause]
    ) -> str | None:
        """Chains that were only a check get their full length if the plain draws fall short."""
        plain = results.methods.get("neural_is")
        if not plain or not (
            set(causes.values()) - PAST_SAMPLING or was_caught_out(plain.estimates)
        ):
            return None
        short = (name for name, own in methods.items() if own.draws < self.config.sample.draws)
        return next((name for name in short if ration(self.config, self.flow, name)), None)

    def _longer(self, method: str, methods: Methods, withheld: list[str]) -> int | None:
        """The chains may only need more time, which costs far less than another sampler."""
        sample, chains = self.config.sample, methods.get(method)
        if not (chains and withheld and self.may_temper):
            return None
        if method == "tempering" and (self._folds or method in sample.methods):
            return None
        if method == "flow_mcmc" and (chains.acceptance or 0) < LEAST_ACCEPTANCE:
            return None
        most = min(
            sample.draws * (LONGER if method in self.config.methods else 1), sample.max_draws
        )
        if chains.draws < most and all(
            chains.estimates[n].cause in WANT_OF_DRAWS for n in withheld
        ):
            return min(most, LONGER * chains.draws)
        return None

    def _chains_to_add(self, methods: Methods, withheld: Mapping[str, Cause]) -> Remedy | None:
        """Those whose local steps may lead to what an answer was withheld for lacking."""
        causes = set(withheld.values())
        if not self.flow:
            return None
        draws = min(self.config.sample.draws, MOST_ADDED_DRAWS)
        if "flow_mcmc" not in methods and causes & (RARE_PARTS | FLOW_FAULTS):
            return "flow_mcmc", draws
        if "local_mcmc" not in methods and self._steps_cross and self._need_no_flow(withheld):
            return "local_mcmc", draws
        if "tempering" in methods or not self.may_temper:
            return None
        remedied = FOLD_FAULTS
        if self.config.last_resort == "tempering":
            remedied = set(Cause) - PAST_SAMPLING - {Cause.FEW_VISITS}
        if causes & remedied or self._has_begun("tempering"):
            return "tempering", draws if self._folds else math.ceil(LADDER_SHARE * draws)
        return None

    def _need_no_flow(self, withheld: Mapping[str, Cause]) -> bool:
        """Whether local chains could give one of these answers, far sooner than annealing would."""
        is_weak = not (self.flow and self.flow.is_good)
        means = self.setup.system.observables.named
        blames_the_flow = (
            cause not in PAST_SAMPLING for n, cause in withheld.items() if n in means
        )
        return bool(RARE_PARTS & {*withheld.values()}) or (is_weak and any(blames_the_flow))

    def _needs_annealing(self, samples: Mapping[str, Samples], causes: set[Cause]) -> bool:
        """If an answer is withheld and the flow is to blame, rather than too few draws."""
        is_allowed = self.config.last_resort == "annealed" and self.config.sample.anneal_if_weak
        if not is_allowed or "annealed" in samples:
            return False
        if self._has_begun("annealed"):
            return True
        if "tempering" in samples:  # annealing would lack the folds that the flow lacks
            return False
        plain = samples["neural_is"]
        return bool(causes - PAST_SAMPLING and plain.fault and plain.draws >= ANNEALED_DRAWS)

    def _has_begun(self, method: str) -> bool:
        return any(checkpoint_files(self.folder, method))

    @property
    def _folds(self) -> bool:
        return self.setup.system.explorer.folding is not None

    @property
    def _steps_cross(self) -> bool:
        """Whether the default local kernel passes between the modes by itself."""
        return self.setup.system.kernels.usually_cross(self.setup.device)
