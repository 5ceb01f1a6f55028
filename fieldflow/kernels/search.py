"""The search for folds: ladders of replicas that never see a flow.

A fold needs many coordinates to move together, so walkers that start in every simple mode may all
miss it. Training learns from what the search finds, and the samplers are judged on what it finds
afterwards.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fieldflow.core.flow import Composite
from fieldflow.core.runtime import CPU
from fieldflow.core.snapshots import names
from fieldflow.core.system import System
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.exchange import Replicas
from fieldflow.kernels.ladder import exchange

LADDERS, TUNING_SWEEPS = 16, 64
SAME_ENERGY = 0.1  # in kT, which allows for rounding on another device


class FoldSearch:
    saved = names("kernel", "state", "sweeps")

    def __init__(
        self, system: System, walkers: Tensor, local: PulledBack, earlier: Mapping[str, Tensor]
    ) -> None:
        """Goes on from the `earlier` replicas if they belong to this system, or else from walkers.

        `local` is the walkers' kernel, which is used if the system has no better one.
        """
        folding, kernels = system.explorer.folding, system.kernels
        assert folding
        if own := kernels.own(walkers.device).get(kernels.usual(CPU)):
            local = PulledBack(own, Composite([]))
        temperatures = walkers.new_tensor(folding.temperatures, dtype=torch.float64)
        self.kernel, self.sweeps = exchange(system, local, temperatures), 0
        turns = torch.arange(LADDERS * len(temperatures), device=walkers.device)
        points = walkers[turns % len(walkers)]
        points[:: len(temperatures)] = folding.given.to(points)
        self.state = self.kernel.start(points)
        self.given_energy = self.state.energy[0, 0].clone()
        if earlier and earlier["points"].shape == self.state.points.shape:
            self._go_on({name: field.to(points.device) for name, field in earlier.items()})

    def _go_on(self, earlier: dict[str, Tensor]) -> None:
        """Another starting structure may hold a fold that the earlier search never saw."""
        given_energy, stored = earlier.pop("given_energy"), Replicas(**earlier)
        afresh = self.kernel.placed(stored, stored.points.flatten(0, 1).to(self.state.points))
        pairs = (afresh.energy, stored.energy), (self.given_energy, given_energy)
        if all(now.allclose(then, 0, SAME_ENERGY) for now, then in pairs):
            self.state = afresh

    @property
    def is_warm(self) -> bool:
        return self.kernel.is_warm(self.state)

    @property
    def evaluations(self) -> int:
        local = self.kernel.local
        each = local.stride * getattr(local.inner, "leapfrog_steps", 1) + 1
        return self.sweeps * self.state.energy.numel() * each

    @property
    def replicas(self) -> dict[str, Tensor]:
        """What a flow keeps of its training's search."""
        fields = self.state._asdict() | {"given_energy": self.given_energy}
        return {name: field.to(CPU, copy=True) for name, field in fields.items()}

    @torch.no_grad()
    def sweep(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Move every replica. Returns each ladder's coldest point, and its log p."""
        self.state, acceptance = self.kernel.step(self.state, generator)
        if self.sweeps < TUNING_SWEEPS:
            self.kernel = self.kernel.adapted(acceptance, self.sweeps / TUNING_SWEEPS)
        self.sweeps += 1
        return self.state.points[:, 0].clone(), self.state.log_prob[:, 0].clone()
