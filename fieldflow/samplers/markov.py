"""What the samplers that run chains share."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from fieldflow.core.flow import Composite, Flow
from fieldflow.core.options import ChainCount, KernelName, LatentKernelName, Repeats, Section
from fieldflow.core.runtime import batch_size
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.core.target import pullback
from fieldflow.estimation.chains import Chains
from fieldflow.kernels.kernel import Kernel, State, joined
from fieldflow.kernels.tuning import KERNELS, choose_kernel, make_kernel, with_length
from fieldflow.kernels.walkers import LocalMoves, settle_share
from fieldflow.samplers.recorder import Recorder, Request
from fieldflow.samplers.sampler import Sampler

MIN_WARMUP = 200
MOST_STEPS_AT_ONCE = 32


class ChainOptions(Section):
    chains: ChainCount | None = None
    kernel: KernelName = "auto"
    leapfrog_steps: Repeats | None = None

    @model_validator(mode="after")
    def _leapfrog_needs_hmc(self) -> Self:
        if self.leapfrog_steps is not None and self.kernel not in ("hmc", "plain_hmc", "auto"):
            raise ValueError(f"leapfrog_steps belongs to the kernel hmc, not to {self.kernel}")
        return self

    def chain_count(self, setup: Setup, draws: int) -> int:
        """By default, as many as leave each over a thousand long, for the checks."""
        most = 256 if setup.device.type == "cpu" else 4096
        usual = min(most, max(16, 2 ** int(math.log2(max(1, draws // 1000)))))
        chains = setup.ranks.rounded(self.chains or usual)
        setup.require_room("chains", *(chains * count for count in self.points_per_chain()))
        return chains

    def points_per_chain(self) -> tuple[int, int]:
        """Those with gradients through the flow, and those held as they are."""
        return 0, 20

    def kernel_for(self, system: System, usual: str) -> str:
        return choose_kernel(self.kernel, "hmc" if self.leapfrog_steps else usual, system)


class LatentOptions(ChainOptions):
    kernel: LatentKernelName = "auto"

    def points_per_chain(self) -> tuple[int, int]:
        return 1, 20


class ChainSampler(Sampler[Chains]):
    """Chains that start at rest in every mode."""

    saved: ClassVar[tuple[str, ...]] = (*Sampler.saved, "warmed", "warmup")
    result_type = Chains

    def __init__(
        self, setup: Setup, request: Request, flow: Flow | None, options: ChainOptions
    ) -> None:
        super().__init__(setup, request, flow)
        chains = options.chain_count(setup, request.draws)
        self.recorder = Recorder(setup, request, chains, as_chains=True)
        # A chain that passes the checks relaxes in a twentieth of its length.
        self.warmed, self.warmup = 0, max(MIN_WARMUP, self.recorder.rows_left // 5)

    @property
    def warming_up(self) -> bool:
        return self.warmed < self.warmup

    def steps_at_once(self, points_per_step: int) -> int:
        """As many as fill a batch."""
        batch = batch_size(self.setup.system.dim, self.setup.device)
        return min(max(1, batch // points_per_step), MOST_STEPS_AT_ONCE)

    def settled(self, own: Kernel | None = None) -> tuple[Tensor, LocalMoves]:
        """This rank's share of the starting points, and tuned local moves."""
        setup, chains = self.setup, self.recorder.width
        if self.prober and not own:  # so that the probes know every basin that a chain is in
            starts = self.prober.starts(chains, self.recorder.goal)
            return self.ranks.share(starts), self.prober.walkers.moves
        points, moves, entered = settle_share(
            setup, setup.system.log_prob, chains, self.generator, own
        )
        self.entered = entered.cpu()
        return points[: chains // self.ranks.size], moves

    def local_moves(self, options: ChainOptions) -> tuple[Tensor, LocalMoves]:
        """The same with the kernel that was asked for."""
        system, device = self.setup.system, self.setup.device
        name = options.kernel_for(system, system.local_kernel(device))
        own = system.own_kernels(system.log_prob, device)
        if name not in own:
            return self._generic_moves(name, options.leapfrog_steps)
        points, moves = self.settled(own["cluster"])  # which is quicker than HMC, and crosses wells
        if name == "cluster":
            return points, moves
        kernel = with_length(own[name], options.leapfrog_steps)
        return replace(moves, kernel=kernel).warmed_up(points, self.generator)

    def _generic_moves(self, name: str, leapfrog_steps: int | None) -> tuple[Tensor, LocalMoves]:
        points, tuned = self.settled()
        system, speedups = self.setup.system, self.setup.uncompiled(None)
        if KERNELS.get(name) is type(tuned.kernel) and not leapfrog_steps:  # tuned already
            target = speedups.target(tuned.kernel.target)
            return points, replace(tuned, kernel=replace(tuned.kernel, target=target))
        coordinates = Composite([]) if name.startswith("plain_") else tuned.preconditioner
        target = speedups.target(pullback(system.log_prob, coordinates))
        kernel = make_kernel(name.removeprefix("plain_"), target, leapfrog_steps)
        return LocalMoves(kernel, coordinates, tuned.stride).warmed_up(points, self.generator)


class KernelSampler(ChainSampler):
    """Runs one local kernel, which is tuned in the warm-up and then frozen."""

    saved: ClassVar[tuple[str, ...]] = (*ChainSampler.saved, "kernel", "state")
    sharded = ("state",)
    kernel: Kernel
    state: State

    @abstractmethod
    def record(self, visited: State, acceptance: Tensor) -> None:
        """Take several steps' states at once, flat in the order (draw, chain)."""

    def advance(self) -> None:
        rows = self.steps_at_once(len(self.state.position))
        if self.warming_up:
            for _ in range(min(rows, self.warmup - self.warmed)):
                self.state, acceptance = self.kernel.step(self.state, self.generator)
                self.kernel = self.kernel.adapted(acceptance, self.warmed / self.warmup)
                self.warmed += 1
            return
        count = min(rows * self.kernel.batches_at_once, self.recorder.rows_left)
        results = self.kernel.run(self.state, count, self.generator)
        self.state = results[-1][0]
        for first in range(0, count, rows):
            batch = [(s.position, s.log_prob, a.float()) for s, a in results[first : first + rows]]
            position, log_prob, acceptance = map(joined, zip(*batch, strict=True))
            self.record(State(position, log_prob), acceptance)
