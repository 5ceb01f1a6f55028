"""Flow-MCMC: global moves proposed by the flow, between local ones."""

from torch import Tensor

from fieldflow.core.kernel import Kernel
from fieldflow.core.options import Candidates, MoveName, NonNegative, Repeats
from fieldflow.core.setup import Setup
from fieldflow.kernels.compositions import Cycle
from fieldflow.kernels.independence import Independence
from fieldflow.kernels.proposals import Proposals
from fieldflow.samplers.markov import ChainMethod
from fieldflow.samplers.method import function_of
from fieldflow.samplers.starts import ChainStart

FLOW_STEPS = 10
FLOW_STEPS_WITH_FOLDS = 2  # a chain leaves a fold only once local steps have lowered its weight


class FlowMcmc(ChainMethod):
    """Run chains whose every draw is one global move, with local steps after each `flow_steps`.

    The move `imh` accepts a draw of the flow with probability min(1, w' / w). The move `isir`
    chooses by weight among `candidates` points: the current one, and the rest from the flow.
    """

    name = "flow_mcmc"

    move: MoveName = "imh"
    candidates: Candidates = 8
    flow_steps: Repeats | None = None
    local_steps: NonNegative = 1

    def compose(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        speedups = start.setup.speedups(start.flow, start.draws * self.fresh_draws)
        proposals = Proposals(start.system.log_prob, start.flow, speedups)
        jumps = Independence(proposals, self.move, self.fresh_draws)
        local, points = self.local_kernel(start)
        usual = FLOW_STEPS_WITH_FOLDS if start.system.explorer.folding else FLOW_STEPS
        in_a_row = self.flow_steps or usual
        if not self.local_steps:  # with nothing between them, the jumps may as well fill a batch
            in_a_row = start.steps_in_a_batch(self.fresh_draws)
        return Cycle(jumps, in_a_row, local, self.local_steps), points

    def usual_chains(self, setup: Setup, draws: int) -> int:
        """Chains leave folds slowly, so with those there are half as many, each twice as long."""
        return super().usual_chains(setup, draws // 2 if setup.system.explorer.folding else draws)

    def local_kernel(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        return start.local(self.kernel, self.leapfrog_steps)

    @property
    def fresh_draws(self) -> int:
        """For each move."""
        return 1 if self.move == "imh" else self.candidates - 1

    def points_per_chain(self) -> tuple[int, int]:
        return 0, 20 + 3 * (self.flow_steps or FLOW_STEPS) * self.fresh_draws


flow_mcmc = function_of(FlowMcmc)
