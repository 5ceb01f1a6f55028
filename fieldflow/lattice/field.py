"""What the chain and the periodic lattice share."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fieldflow.core.flow import Bijection, Composite, Flow
from fieldflow.core.options import Options
from fieldflow.core.system import Derived, System, mean_of
from fieldflow.core.target import Target
from fieldflow.flows.affine import Rescale
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.flows.transfer import basis_of, inherit
from fieldflow.kernels.kernel import Kernel
from fieldflow.lattice.action import TERMS, Action
from fieldflow.lattice.kernels import Cluster, FieldHMC, FieldMALA

MAX_SITES = 2**18
LARGEST_COEFFICIENT = 1e12
CLUSTER_UPDATES = 40


class ScalarField(Options, System):
    """A real field on a lattice, with the states `plus` (m > 0) and `minus` (m < 0)."""

    has_light_tails: ClassVar = True

    @abstractmethod
    def build_action(self) -> Action:
        """The action. A ValueError says why these couplings have none."""

    @cached_property
    def action(self) -> Action:
        return self.build_action()

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        action = self.action
        if action.volume > MAX_SITES:
            raise ValueError(f"{action.volume:,} sites is beyond the limit of {MAX_SITES:,}")
        largest = max(map(abs, action.couplings))
        if not 1 / LARGEST_COEFFICIENT <= largest <= LARGEST_COEFFICIENT:
            raise ValueError(
                f"the action's largest coefficient is {largest:g}, outside the limits "
                f"{1 / LARGEST_COEFFICIENT:g} to {LARGEST_COEFFICIENT:g}. Rescale the field"
            )
        return self

    @property
    def configuration_shape(self) -> tuple[int, ...]:
        return self.action.shape

    def log_prob(self, points: Tensor) -> Tensor:
        return -self.action(points)

    def preconditioner(self) -> Bijection:
        return Composite([Rescale.of(self.action.free_spectrum), self.action.basis()])

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        action = self.action
        uniform = torch.full((1, self.dim), action.well()[0], dtype=torch.float64)
        # The free field's response to a uniform source, which tapers towards a chain's ends.
        well = action.basis()(uniform)[0] * action.mass_squared * action.free_spectrum
        latent = well.to(generator.device).expand(count, -1)
        latent = latent + torch.empty_like(latent).normal_(generator=generator)
        ordered, _ = self.preconditioner().to(latent)(latent)
        kernel = replace(self._cluster(target), updates=CLUSTER_UPDATES)
        points = kernel.step(kernel.start(ordered), generator)[0].position
        # Half go to each state, however rare one of them is.
        sides = 1 - 2 * (torch.arange(count, device=points.device) % 2)
        return points * (sides * points.sum(1).sign())[:, None]

    def images(self, points: Tensor) -> dict[str, Tensor]:
        return {} if self.action.field else {"Z2 symmetry": -points}

    @property
    def coverage_walkers(self) -> int:
        return min(512, max(64, 2**15 // self.dim))

    def probes_per_root_draw(self, by_clusters: bool) -> float:
        """One domain wall can outweigh thousands of other fields, so as many as are cheap."""
        if by_clusters:
            return min(128, max(32, 2**14 / self.dim))
        return min(128, max(10, 2**13 / self.dim))

    def own_kernels(self, target: Target, device: torch.device) -> dict[str, Kernel]:
        kernels: dict[str, Kernel] = {"cluster": self._cluster(target)}
        if device.type == "cpu":
            kernels["plain_hmc"] = FieldHMC(target, action=self.action)
            kernels["plain_mala"] = FieldMALA(target, action=self.action)
        return kernels

    def _cluster(self, target: Target) -> Cluster:
        """Its first step suits one site's spread, given its neighbours."""
        precision = self.action.kinetic.mean().item() + self.action.mass_squared
        return Cluster(target, 3 / precision**0.5, action=self.action)

    def check_start(self, flow: Flow) -> None:
        """A flow for a lattice of the same kind can start one of any size."""
        basis, action = basis_of(flow), self.action
        if not basis or (basis.periodic, len(basis.shape)) != (action.periodic, len(action.shape)):
            super().check_start(flow)

    def flow_from(self, start: Flow, points: Tensor) -> Flow:
        """A copy if that fits the points best, and otherwise its interactions in a new flow."""
        if (basis := basis_of(start)) is None or not isinstance(start.base, TwoSidedNormal):
            return super().flow_from(start, points)
        candidates = [inherit(self.build_flow(points), start)]
        can_tilt = start.base.arguments["tilted"] or not self.action.field
        if basis.shape == self.action.shape and can_tilt:
            candidates.append(super().flow_from(start, points))
        with torch.no_grad():
            return max(
                candidates, key=lambda flow: float(flow.to(points).log_prob(points[:256]).mean())
            )

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("plus", "minus")

    def in_states(self, points: Tensor) -> Tensor:
        total = points.sum(1)
        return torch.stack([total > 0, total < 0], 1)

    def check_state(self, samples: Any, state: str) -> None:
        from fieldflow.lattice.edge import check_edge  # which samples this very class

        check_edge(self, samples, state)

    def observe(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        terms = self.action.terms(points)
        m = terms["magnetization"]
        return terms | {
            "abs_magnetization": m.abs(),
            "magnetization_squared": m**2,
            "magnetization_fourth": m**4,
            "action_density": -log_prob / self.dim,
        }

    @property
    def reported(self) -> dict[str, Derived]:
        return {
            "magnetization": mean_of("magnetization"),
            "abs_magnetization": mean_of("abs_magnetization"),
            "magnetization_squared": mean_of("magnetization_squared"),
            "susceptibility": Derived(
                lambda second, absolute: self.dim * (second - absolute**2),
                ("magnetization_squared", "abs_magnetization"),
            ),
            "binder": Derived(
                lambda fourth, second: 1 - fourth / (3 * second**2),
                ("magnetization_fourth", "magnetization_squared"),
            ),
            "action_density": mean_of("action_density"),
        }

    @property
    def optional(self) -> dict[str, Derived]:
        return {"schwinger_dyson": Derived(self.action.virial, TERMS)}

    @property
    def log_z_multiples(self) -> dict[str, float]:
        return {"log_z": 1.0, "free_energy_density": -1 / self.dim}

    def describe(self) -> dict[str, str]:
        return {
            "Z2 symmetry": "broken by the field" if self.action.field else "exact",
            "states": "plus (m > 0), minus (m < 0)",
        }

    def modes_of(self, points: Tensor) -> tuple[Tensor, float]:
        """The points' modes in float64 with mode 0 centred between the wells, and that centre."""
        points = points.double().cpu()
        modes = self.action.basis()(points)[0].clone()
        centre = 0.0
        if self.action.field:
            sides = [modes[side, 0] for side in self.in_states(points).T]
            wells = [side.mean().item() for side in sides if len(side) > 0.05 * len(points)]
            centre = sum(wells) / len(wells)
        modes[:, 0] -= centre
        return modes, centre
