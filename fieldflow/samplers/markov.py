"""The one driver of every sampler that runs chains: warm-up, and then recording."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.kernel import Kernel
from fieldflow.core.options import ChainCount, Repeats
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import names
from fieldflow.estimation.chains import Chains
from fieldflow.kernels.choice import choose_kernel
from fieldflow.samplers.method import Method
from fieldflow.samplers.recorder import Recorder, Request
from fieldflow.samplers.sampler import Sampler
from fieldflow.samplers.starts import ChainStart

MIN_WARMUP, LONGEST_WARMUP = 200, 3  # in steps, and in lengths of the recorded chains
WITH_LEAPFROG = ("auto", "hmc", "plain_hmc", "dynamics")


class ChainMethod(Method):
    """A sampler that is one kernel, usually made of others."""

    chains: ChainCount | None = None
    kernel: str = "auto"
    leapfrog_steps: Repeats | None = None

    gives = Chains
    stored: ClassVar[Mapping[str, str]] = names("kernel")
    """Where checkpoints keep what the kernel has been tuned to."""
    fixes_device: ClassVar[bool] = True
    most_steps_at_once: ClassVar[int] = 32

    @abstractmethod
    def compose(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        """The kernel, and the points at which this rank's chains begin."""

    def points_per_chain(self) -> tuple[int, int]:
        """For the check on memory: those with gradients through the flow, and all others."""
        return 0, 20

    @model_validator(mode="after")
    def _leapfrog_needs_hmc(self) -> Self:
        if self.leapfrog_steps is not None and self.kernel not in WITH_LEAPFROG:
            raise ValueError(f"leapfrog_steps belongs to the kernel hmc, not to {self.kernel}")
        return self

    def job(self, setup: Setup, request: Request, flow: Flow | None) -> "ChainSampler":
        return ChainSampler(self, setup, request, flow)

    def check(self, setup: Setup, draws: int) -> None:
        choose_kernel(self.kernel, "", setup.system)
        self.chain_count(setup, draws)

    def usual_chains(self, setup: Setup, draws: int) -> int:
        """As many as leave each over a thousand long, for the checks."""
        most = 256 if setup.device.type == "cpu" else 4096
        return min(most, max(16, 2 ** int(math.log2(max(1, draws // 1000)))))

    def chain_count(self, setup: Setup, draws: int, stored: int = 0) -> int:
        chains = setup.ranks.rounded(stored or self.chains or self.usual_chains(setup, draws))
        setup.require_room("chains", *(chains * count for count in self.points_per_chain()))
        return chains


class ChainSampler(Sampler):
    """The kernel is tuned in the warm-up, and frozen while draws are recorded."""

    sharded = ("state",)

    def __init__(
        self, method: ChainMethod, setup: Setup, request: Request, flow: Flow | None
    ) -> None:
        super().__init__(method.name, setup, request, flow)
        own = names("warmed", "warmup", "state", "chains", "usual", "centre", **method.stored)
        self.saved, self.fixes_device = Sampler.saved | own, method.fixes_device
        start = ChainStart(setup, self.prober, request, self.generator)
        self.chains = start.chains = method.chain_count(setup, request.draws, start.stored_chains)
        self.kernel, points = method.compose(start)
        self.state, self.entered, self.usual = self.kernel.start(points), start.entered, start.usual
        together = len(points) * setup.ranks.size // self.chains
        self.centre = points[0]  # by which a resume on another machine finds the same space
        self.recorder = Recorder(setup, request, self.chains, True, together=together)
        # A chain that passes the checks relaxes in a twentieth of its length.
        self.warmed, self.warmup = 0, max(MIN_WARMUP, self.recorder.rows_left // 5)
        steps = min(start.steps_in_a_batch(), method.most_steps_at_once)
        self.steps_at_once = max(1, steps // self.kernel.draws_per_step)

    @property
    def warming_up(self) -> bool:
        return self.warmed < self.warmup

    def advance(self) -> None:
        if redraw := self.setup.system.kernels.redraw:
            points, _ = self.kernel.located(self.state)
            self.state = self.kernel.placed(self.state, redraw(points, self.generator))
        self._warm_up() if self.warming_up else self._record()

    def _warm_up(self) -> None:
        steps, each = self._steps_towards(self.warmup - self.warmed), self.kernel.draws_per_step
        fractions = [(self.warmed + step * each) / self.warmup for step in range(steps)]
        self.kernel, self.state = self.kernel.tuned(self.state, fractions, self.generator)
        self.warmed += steps * each
        may_grow = not self.warming_up and self.warmup < LONGEST_WARMUP * self.recorder.rows_left
        if may_grow and self.ranks.maximum(not self.kernel.is_warm(self.state))[0]:
            self.warmup += self.warmup // 4

    def _record(self) -> None:
        steps = self._steps_towards(self.recorder.rows_left, self.kernel.batches_at_once)
        for state, visits in self.kernel.run(self.state, steps, self.generator):
            self.state = state
            columns = {key: rows for key, rows in visits._asdict().items() if rows is not None}
            self.recorder.add(**columns)

    def _steps_towards(self, draws: int, batches: int = 1) -> int:
        return min(batches * self.steps_at_once, math.ceil(draws / self.kernel.draws_per_step))
