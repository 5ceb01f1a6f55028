"""Neural importance sampling."""

from collections.abc import Mapping

from fieldflow.core.flow import Flow
from fieldflow.core.options import Compile, Draws, NonNegative, validated
from fieldflow.core.progress import progress_bar
from fieldflow.core.runtime import random_stream, worth_compiling
from fieldflow.core.system import System
from fieldflow.estimation.samples import Observable
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.walkers import settle_walkers
from fieldflow.samplers.plan import require_match
from fieldflow.samplers.recorder import Recorder

COVERAGE_WALKERS = 64


@validated
def neural_is(
    system: System,
    flow: Flow,
    *,
    draws: Draws = 100_000,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> WeightedDraws:
    """Draw from the flow, with the weights w = p / q."""
    require_match(system, flow)
    generator = random_stream(seed, "neural_is", flow.device)
    recorder = Recorder(system, 1, draws, observables, keep_configurations)
    proposals = Proposals(system.log_prob, flow, worth_compiling(compile, draws * system.dim))
    with progress_bar("neural_is", progress) as update:
        walkers, _ = settle_walkers(
            system, system.log_prob, COVERAGE_WALKERS, flow.dtype, generator
        )
        coverage = proposals.weigh(walkers, system.log_prob(walkers)).log_weight
        for batch in proposals.batches(draws, generator):
            recorder.add(batch.points, batch.log_prob, log_weight=batch.log_weight)
            update(recorder.progress, "")
    return WeightedDraws(
        walker_log_weight=coverage.cpu().numpy(),
        walker_states=system.in_states(walkers).cpu().numpy(),
        **recorder.fields(),
    )
