"""Neural importance sampling."""

from fieldflow.core.flow import Flow
from fieldflow.core.setup import Setup
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.kernels.proposals import Proposals
from fieldflow.samplers.method import Method, function_of
from fieldflow.samplers.recorder import Recorder, Request
from fieldflow.samplers.sampler import Sampler


class NeuralIS(Method):
    """Draw from the flow, with the weights w = p / q."""

    name = "neural_is"
    gives = WeightedDraws

    def job(self, setup: Setup, request: Request, flow: Flow) -> Sampler:
        return Drawing(setup, request, flow)


class Drawing(Sampler):
    def __init__(self, setup: Setup, request: Request, flow: Flow) -> None:
        super().__init__(NeuralIS.name, setup, request, flow)
        self.proposals = Proposals(setup.system.log_prob, flow, setup.speedups(flow, request.draws))
        self.recorder = Recorder(setup, request, setup.ranks.size, as_chains=False)
        self.batch = min(self.proposals.batch, self.recorder.rows_left)

    def advance(self) -> None:
        self.recorder.add(**self.proposals.draw(self.batch, self.generator)._asdict())


neural_is = function_of(NeuralIS)
