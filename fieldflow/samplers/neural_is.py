"""Neural importance sampling."""

from collections.abc import Mapping

from fieldflow.core.flow import Flow
from fieldflow.core.job import entry_point
from fieldflow.core.options import Compile, Draws, NonNegative
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.observables import Observable
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.flows.foreign import AnyFlow
from fieldflow.kernels.proposals import Proposals
from fieldflow.samplers.recorder import Recorder, Request
from fieldflow.samplers.sampler import Sampler, setup_for


@entry_point
def neural_is(
    system: System,
    flow: AnyFlow,
    *,
    draws: Draws = 100_000,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> WeightedDraws:
    """Draw from the flow, with the weights w = p / q."""
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    setup, flow = setup_for(system, flow, seed, compile)
    return NeuralIS(setup, request, flow).run(progress)


class NeuralIS(Sampler[WeightedDraws]):
    name = "neural_is"
    result_type = WeightedDraws

    def __init__(self, setup: Setup, request: Request, flow: Flow) -> None:
        super().__init__(setup, request, flow)
        speedups = setup.speedups(flow, request.draws)
        self.proposals = Proposals(setup.system.log_prob, flow, speedups)
        self.recorder = Recorder(setup, request, setup.ranks.size, as_chains=False)
        self.batch = min(self.proposals.batch, self.recorder.rows_left)

    def advance(self) -> None:
        batch = self.proposals.draw(self.batch, self.generator)
        self.recorder.add(batch.points, batch.log_prob, log_weight=batch.log_weight)
