"""Training a flow from nothing but the system, or from an earlier flow."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from fieldflow.core.flow import Flow, TrainingRecord
from fieldflow.core.job import Job, listing_options
from fieldflow.core.options import (
    BatchSize,
    Compile,
    Device,
    NonNegative,
    Positive,
    Precision,
    Section,
)
from fieldflow.core.setup import CarryOut, Setup, directly
from fieldflow.core.snapshots import names
from fieldflow.core.system import Definition
from fieldflow.core.target import CountedTarget
from fieldflow.estimation.weights import Weights
from fieldflow.flows.foreign import AnyFlow, as_flow
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.search import FoldSearch
from fieldflow.training.folds import Folds
from fieldflow.training.rare_states import RareStates
from fieldflow.training.schedule import GLANCE, WINDOW, Schedule
from fieldflow.training.start import first_flow
from fieldflow.training.trainer import Trainer

ESS_DRAWS, TAIL_DRAWS = 10_000, 16_384
SAFE_PARETO_K = 0.55  # below the limit of the check, by twice the noise in that many draws
PASSES_PER_STEP = 10  # the cost of a step, in draws without gradients for each walker
STEP_OVERHEAD = 500_000  # what a step costs besides, in coordinates of such draws
USUAL_DRAWS = 100_000
THOROUGH_CLOSING = 250  # steps
FEWEST_WALKERS_PER_RANK = 8
SMALLER_STEPS, SMALLER_SHARE = 600, 0.25  # the most that a smaller system gets of the budget


class TrainOptions(Section):
    steps: NonNegative | None = None
    seconds: Positive | None = None
    walkers: BatchSize | None = None
    learning_rate: Positive = 0.02
    rare_factor: Annotated[Positive, Field(le=2)] = 1.0

    def require_room(self, setup: Setup) -> None:
        """A step takes the draws through the flow and back, and the walkers back."""
        walkers = self.walkers or setup.system.recipe.walkers
        setup.require_room("train.walkers", 3 * walkers * (self.steps != 0), 20 * walkers)


@partial(listing_options, options=TrainOptions)
def train(
    system: Definition,
    *,
    flow: AnyFlow | None = None,
    seed: NonNegative = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    compile: Compile = "auto",
    progress: bool = False,
    **options: Any,
) -> Flow:
    """Train the system's own flow, or a copy of `flow`. The result's `record` says how it went.

    Training ends after `steps`, which is reproducible, or `seconds`, whichever is first. With
    neither it ends when the flow is good or stops improving. Each step uses `walkers` persistent
    chains and as many fresh draws. `rare_factor` scales the share of its draws that the flow gives
    to rare states and regions.
    """
    setup = Setup.of(system, seed, device, precision, compile)
    start = None if flow is None else as_flow(flow)
    return trained(setup, TrainOptions(**options), start, directly(progress)).result()


def trained(
    setup: Setup,
    options: TrainOptions,
    start: Flow | None,
    carry_out: CarryOut,
    draws: int | None = None,
    name: str = "train",
) -> "Training":
    """The finished training of a flow, for a run with that many `draws` or for any use.

    It follows that of any smaller system from which it is better to start.
    """
    options.require_room(setup)
    earlier = None
    if start is not None:
        setup = setup.matching(start.state_dict())
    elif options.steps != 0 and (smaller := setup.system.recipe.smaller()):
        budget = {
            "steps": min(SMALLER_STEPS, options.steps or SMALLER_STEPS),
            "seconds": options.seconds and SMALLER_SHARE * options.seconds,
        }
        first = replace(setup, system=smaller.system), options.model_copy(update=budget)
        earlier = trained(*first, None, carry_out, name=f"train_{smaller.dim}")
        start = earlier.trainer.flow
    build = partial(Training, options=options, start=start, name=name, earlier=earlier, draws=draws)
    return carry_out(name, setup, build)


class Training(Job):
    saved = names("seconds", "trainer", "schedule", "mismatches")

    def __init__(
        self,
        setup: Setup,
        options: TrainOptions,
        start: Flow | None,
        name: str,
        earlier: "Training | None" = None,
        draws: int | None = None,
    ) -> None:
        """The time and the evaluations of an `earlier` training count towards this one's."""
        super().__init__(setup.ranks)
        self.name, self.seconds = name, earlier.seconds if earlier else 0.0
        self.log_prob = setup.system.log_prob
        setup = replace(setup, system=setup.system.recipe.stand_in() or setup.system)
        system, ranks, recipe = setup.system, setup.ranks, setup.system.recipe
        self.learning_rate = options.learning_rate
        hottest = 1.0 if start else recipe.hottest
        self.target = CountedTarget(system.log_prob, recipe.setup_evaluations)
        count = max(options.walkers or recipe.walkers, FEWEST_WALKERS_PER_RANK * ranks.size)
        count, own = ranks.rounded(count), setup.own_stream(name)
        step_cost, patience = PASSES_PER_STEP * count + STEP_OVERHEAD / system.dim, recipe.patience
        if draws is None:  # a run can add samplers to make up for a rough flow, and a script cannot
            draws, patience = USUAL_DRAWS, replace(patience, closing_steps=THOROUGH_CLOSING)
        self.schedule = Schedule(
            options.steps, options.seconds, hottest, patience, draws / step_cost
        )
        flow, points, kernel = first_flow(setup, self.target, count, start, own, options.steps == 0)
        if not any(weight.requires_grad for weight in flow.parameters()):
            self.schedule = Schedule(steps=0, seconds=None)
        if umbrella := ranks.lead(partial(recipe.umbrella, points)):
            system = replace(system, ensemble=system.ensemble.under(umbrella))
        passes = (options.steps or 0) * PASSES_PER_STEP * count
        speedups = setup.speedups(flow, passes, options.seconds or 0.0)
        rare_states = RareStates(system, points, options.rare_factor)
        walkers = points[: count // ranks.size]
        self.trainer = Trainer(system, flow, walkers, kernel, rare_states, own, speedups, ranks)
        self.trainer.evaluations += earlier.evaluations if earlier else 0
        self.mismatches = points.new_full((WINDOW,), math.nan)  # of the latest steps, in rotation
        self.folds = None
        if system.explorer.folding and self.schedule.steps != 0:
            self.folds = Folds(FoldSearch(system, points, kernel, flow.replicas))
            self.saved = Training.saved | names("folds")

    @property
    def progress(self) -> float:
        return self.schedule.progress(self.trainer.steps, self.seconds)[0]

    @property
    def evaluations(self) -> int:
        searched = self.folds.search.evaluations if self.folds else 0
        return self.ranks.size * (self.target.evaluations + searched) + self.trainer.evaluations

    def step(self) -> None:
        now = self.trainer.steps, self.seconds
        rate = self.learning_rate * self.schedule.rate_factor(*now)
        temperature = self.schedule.temperature(*now)
        if self.folds:
            self.folds.teach(self.trainer, temperature)
        self.mismatches[now[0] % WINDOW] = self.trainer.step(rate, temperature)
        if (steps := self.trainer.steps) % GLANCE == 0:
            glances = self.mismatches.roll(-steps).view(-1, GLANCE).nanmean(1).tolist()
            if not (self.folds and self.ranks.maximum(self.folds.is_waiting)[0]):
                self.schedule.observe(steps, self.seconds, glances, self._has_light_tail)
            self.note = f"step {steps}, mismatch {glances[-1]:.4f}"

    def _has_light_tail(self) -> bool:
        weights = self._fresh_weights(TAIL_DRAWS)
        self.trainer.evaluations += self.ranks.size * TAIL_DRAWS
        is_heavy = not weights.are_all_small and weights.pareto_k() > SAFE_PARETO_K
        return not self.ranks.maximum(is_heavy)[0]

    def _fresh_weights(self, draws: int) -> Weights:
        fresh = Proposals(self.log_prob, self.trainer.flow).batches(draws, self.trainer.generator)
        return Weights.of((batch.log_weight.cpu().numpy() for batch in fresh), draws)

    def metrics(self) -> dict[str, float]:
        now = self.trainer.steps, self.seconds
        return {
            "step": now[0],
            "mismatch": self.mismatches.roll(-now[0])[-10:].nanmean().item(),
            "learning_rate": self.learning_rate * self.schedule.rate_factor(*now),
            "temperature": self.schedule.temperature(*now),
        } | ({"round_trips": self.folds.search.state.round_trips} if self.folds else {})

    def result(self) -> Flow:
        """The flow with its record. Call this once: it draws from the flow."""
        trainer, flow = self.trainer, self.trainer.flow
        weights = self._fresh_weights(ESS_DRAWS)
        if self.folds:
            flow.replicas = self.folds.search.replicas
        flow.record = TrainingRecord(
            ess=weights.effective / ESS_DRAWS,
            train_seconds=self.seconds,
            target_evaluations=self.evaluations + ESS_DRAWS,
            steps=trainer.steps,
            skipped_steps=int(trainer.optimizer.skipped),
            stopped_by=self.schedule.progress(trainer.steps, self.seconds)[1],
        )
        return flow
