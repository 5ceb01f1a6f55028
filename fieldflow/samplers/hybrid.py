"""The hybrid sampler: i-SIR and local steps together, both in the flow's latent space."""

from torch import Tensor

from fieldflow.core.kernel import Kernel
from fieldflow.core.options import LatentKernelName, MoveName, Repeats
from fieldflow.samplers.flow_mcmc import FlowMcmc
from fieldflow.samplers.method import function_of
from fieldflow.samplers.starts import ChainStart


class Hybrid(FlowMcmc):
    """Flow-MCMC whose local steps are those of NeuTra."""

    name = "hybrid"

    kernel: LatentKernelName = "auto"
    move: MoveName = "isir"
    flow_steps: Repeats = 1

    def local_kernel(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        kernel = start.latent(self.kernel, self.leapfrog_steps, start.setup.uncompiled(start.flow))
        return kernel.settled(start.at_rest()[1], start.generator)

    def points_per_chain(self) -> tuple[int, int]:
        return 1, super().points_per_chain()[1]


hybrid = function_of(Hybrid)
