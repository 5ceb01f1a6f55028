"""What the chain and the periodic lattice share."""

import copy
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.flow import Bijection, Composite, Flow
from fieldflow.core.observables import Derived, Observables, States, means_of
from fieldflow.core.system import Definition, Explorer, FlowRecipe, Kernels, System
from fieldflow.core.target import Target
from fieldflow.flows.affine import Rescale
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.kernels.local import LocalKernel
from fieldflow.lattice.action import TERMS, Action
from fieldflow.lattice.edge import rare_edge
from fieldflow.lattice.kernels import Cluster, FieldHMC, FieldMALA
from fieldflow.lattice.layers.transfer import grid_of, inherit

MAX_SITES = 2**18
LARGEST_COEFFICIENT = 1e12
CLUSTER_UPDATES = 40


class ScalarField(Definition):
    """A real field on a lattice, with the states `plus` (m > 0) and `minus` (m < 0)."""

    @abstractmethod
    def build_action(self) -> Action:
        """The action. A ValueError says why these couplings have none."""

    @abstractmethod
    def build_flow(self, points: Tensor) -> Flow: ...

    @cached_property
    def action(self) -> Action:
        return self.build_action()

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if (sites := self.action.grid.volume) > MAX_SITES:
            raise ValueError(f"{sites:,} sites is beyond the limit of {MAX_SITES:,}")
        largest = max(map(abs, self.action.couplings))
        if not 1 / LARGEST_COEFFICIENT <= largest <= LARGEST_COEFFICIENT:
            raise ValueError(
                f"the action's largest coefficient is {largest:g}, outside the limits "
                f"{1 / LARGEST_COEFFICIENT:g} to {LARGEST_COEFFICIENT:g}. Rescale the field"
            )
        return self

    def build(self) -> System:
        action, sites = self.action, self.action.grid.volume
        rare, side = ("minus", -1) if action.field > 0 else ("plus", 1)
        edges = {rare: partial(rare_edge, self, side)} if action.field else {}
        explorer = Explorer(
            self._starting_points,
            images=lambda points: {} if action.field else {"Z2 symmetry": -points},
            walkers=min(512, max(64, 2**15 // sites)),
            # One domain wall can outweigh thousands of other fields, so take all that are cheap.
            probes=min(128, max(10, 2**13 / sites)),
            crossing_probes=min(128, max(32, 2**14 / sites)),
        )
        return System(
            self,
            Ensemble(Space(action.grid.shape), (action,)),
            explorer,
            FlowRecipe(self.build_flow, adapt=self._adapted, can_resize=self._can_resize),
            _observables(action),
            States(("plus", "minus"), _sides, edges=edges),
            Kernels(self._preconditioner, self._kernels, crossing="cluster"),
        )

    def describe(self) -> dict[str, str]:
        return {
            "Z2 symmetry": "broken by the field" if self.action.field else "exact",
            "states": "plus (m > 0), minus (m < 0)",
        }

    def modes_of(self, points: Tensor) -> tuple[Tensor, float]:
        """The points' modes in float64 with mode 0 centred between the wells, and that centre."""
        points = points.double().cpu()
        modes = self.action.grid.basis()(points)[0].clone()
        centre = 0.0
        if self.action.field:
            sides = [modes[side, 0] for side in _sides(points).T]
            wells = [side.mean().item() for side in sides if len(side) > 0.05 * len(points)]
            centre = sum(wells) / len(wells)
        modes[:, 0] -= centre
        return modes, centre

    def _preconditioner(self) -> Bijection:
        return Composite([Rescale.of(self.action.free_spectrum), self.action.grid.basis()])

    def _starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        action = self.action
        uniform = torch.full((1, self.dim), action.well()[0], dtype=torch.float64)
        # The free field's response to a uniform source, which tapers towards a chain's ends.
        well = action.grid.basis()(uniform)[0] * action.mass_squared * action.free_spectrum
        latent = well.to(generator.device).expand(count, -1)
        latent = latent + torch.empty_like(latent).normal_(generator=generator)
        ordered, _ = self._preconditioner().to(latent)(latent)
        kernel = replace(self._cluster(target), updates=CLUSTER_UPDATES)
        points, _ = kernel.moved(ordered, 1, generator)
        # Half go to each state, however rare one of them is.
        sides = 1 - 2 * (torch.arange(count, device=points.device) % 2)
        return points * (sides * points.sum(1).sign())[:, None]

    def _kernels(self, device: torch.device) -> dict[str, LocalKernel]:
        target = self.system.log_prob
        kernels: dict[str, LocalKernel] = {"cluster": self._cluster(target)}
        if device.type == "cpu":
            kernels["plain_hmc"] = FieldHMC(target, action=self.action)
            kernels["plain_mala"] = FieldMALA(target, action=self.action)
        return kernels

    def _cluster(self, target: Target) -> Cluster:
        """Its first step suits one site's spread, given its neighbours."""
        precision = self.action.kinetic.mean().item() + self.action.mass_squared
        return Cluster(target, 3 / precision**0.5, action=self.action)

    def _can_resize(self, flow: Flow) -> bool:
        """A flow for a lattice of the same kind can start one of any size."""
        old, new = grid_of(flow), self.action.grid
        return bool(old and (old.periodic, len(old.shape)) == (new.periodic, len(new.shape)))

    @torch.no_grad()
    def _adapted(self, start: Flow, points: Tensor) -> Flow:
        """A copy if that fits the points best, and otherwise its interactions in a new flow."""
        if (grid := grid_of(start)) is None or not isinstance(start.base, TwoSidedNormal):
            return copy.deepcopy(start)
        flows = [inherit(self.build_flow(points), start)]
        can_tilt = start.base.arguments["tilted"] or not self.action.field
        if grid.shape == self.action.grid.shape and can_tilt:
            flows.append(copy.deepcopy(start))
        return max(flows, key=lambda flow: float(flow.to(points).log_prob(points[:256]).mean()))


def _sides(points: Tensor) -> Tensor:
    total = points.sum(1)
    return torch.stack([total > 0, total < 0], 1)


def _observables(action: Action) -> Observables:
    sites = action.grid.volume

    def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        terms = action.terms(points)
        m = terms["magnetization"]
        return terms | {
            "abs_magnetization": m.abs(),
            "magnetization_squared": m**2,
            "magnetization_fourth": m**4,
            "action_density": -log_prob / sites,
        }

    reported = {
        **means_of("magnetization", "abs_magnetization", "magnetization_squared"),
        "susceptibility": Derived(
            lambda second, absolute: sites * (second - absolute**2),
            ("magnetization_squared", "abs_magnetization"),
        ),
        "binder": Derived(
            lambda fourth, second: 1 - fourth / (3 * second**2),
            ("magnetization_fourth", "magnetization_squared"),
        ),
        **means_of("action_density"),
    }
    return Observables(
        measure,
        reported,
        optional={"schwinger_dyson": Derived(action.virial, TERMS)},
        log_z_multiples={"log_z": 1.0, "free_energy_density": -1 / sites},
        have_light_tails=True,
    )
