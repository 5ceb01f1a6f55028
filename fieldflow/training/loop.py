"""Training a flow from nothing but the system."""

import torch
from torch import Tensor

from fieldflow.core.flow import Flow, TrainingRecord
from fieldflow.core.options import (
    BatchSize,
    Compile,
    Count,
    Device,
    NonNegative,
    Positive,
    Precision,
    validated,
)
from fieldflow.core.progress import progress_bar
from fieldflow.core.runtime import (
    compiled,
    random_stream,
    resolve_device,
    stream_seed,
    worth_compiling,
)
from fieldflow.core.system import System
from fieldflow.core.target import CountedTarget
from fieldflow.estimation.weights import effective_fraction
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.walkers import LocalMoves, settle_walkers
from fieldflow.training.schedule import WINDOW, Schedule
from fieldflow.training.trainer import Trainer

SCALING_POINTS = 2048
ESS_DRAWS = 10_000
PASSES_PER_STEP = 10  # the cost of a step, in draws without gradients for each walker


@validated
def train(
    system: System,
    *,
    steps: Count | None = None,
    seconds: Positive | None = None,
    walkers: BatchSize | None = None,
    learning_rate: Positive = 0.02,
    seed: NonNegative = 0,
    device: Device = "auto",
    precision: Precision = "float32",
    compile: Compile = "auto",
    progress: bool = False,
) -> Flow:
    """Train the system's flow by adaptive flow-MCMC. `flow.record` says how it went.

    Training ends after `steps`, which is reproducible, or `seconds`, whichever is first. With
    neither it ends when the flow stops improving. Each step uses `walkers` persistent chains and
    as many fresh draws.
    """
    style = system.training_style
    schedule = Schedule(steps, seconds, style.hottest)
    generator = random_stream(seed, "train", resolve_device(device))
    target = CountedTarget(system.log_prob, style.setup_evaluations)
    with progress_bar("train", progress) as update:
        points, moves = settle_walkers(
            system, target, walkers or style.walkers, getattr(torch, precision), generator
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stream_seed(seed, "weights"))
            flow = system.build_flow(_trace(points, moves, generator)).to(points)
        work = (steps or 0) * PASSES_PER_STEP * points.numel()
        compiling = worth_compiling(compile, work, seconds or 0.0)
        # Only the trainer's one batch size is worth compiling the target for.
        step_target = CountedTarget(compiled(system.log_prob, compiling))
        trainer = Trainer(system, step_target, flow, points, moves, generator, compiling)

        mismatches, note = [], ""
        while (status := schedule.progress(trainer.steps))[0] < 1:
            update(status[0], note)
            rate = learning_rate * schedule.rate_factor(trainer.steps)
            mismatches.append(trainer.step(rate, schedule.temperature(trainer.steps)))
            if len(mismatches) == WINDOW:
                mismatch = torch.stack(mismatches).nanmean().item()
                schedule.observe(trainer.steps, mismatch)
                mismatches, note = [], f"step {trainer.steps}, mismatch {mismatch:.4f}"

    trainer.optimizer.zero_grad()
    train_seconds = schedule.elapsed
    fresh = Proposals(target, flow).batches(ESS_DRAWS, generator)
    flow.record = TrainingRecord(
        ess=effective_fraction(torch.cat([batch.log_weight for batch in fresh]).cpu().numpy()),
        train_seconds=train_seconds,
        target_evaluations=target.evaluations + step_target.evaluations,
        steps=trainer.steps,
        skipped_steps=int(trainer.optimizer.skipped),
        stopped_by=status[1],
    )
    return flow


def _trace(points: Tensor, moves: LocalMoves, generator: torch.Generator) -> Tensor:
    """The walkers over a few more moves: enough points to set the flow's scales."""
    trace = [points]
    while len(trace) * len(points) < SCALING_POINTS:
        trace.append(moves.move(trace[-1], 1, generator)[0])
    return torch.cat(trace)
