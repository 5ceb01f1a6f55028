"""What all the scalar fields share: the chain, phi^4 and users' own actions."""

import copy
from abc import abstractmethod
from collections.abc import Hashable
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.flow import Bijection, Composite, Flow
from fieldflow.core.observables import Edge, Observables, States
from fieldflow.core.system import Explorer, FlowRecipe, Kernels, System
from fieldflow.core.target import Target
from fieldflow.flows.affine import Rescale
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.lattice.action import FieldAction
from fieldflow.lattice.edge import RareWell
from fieldflow.lattice.flows import field_flow
from fieldflow.lattice.layers.transfer import grid_of, inherit
from fieldflow.lattice.observables import sides
from fieldflow.lattice.theory import Theory
from fieldflow.lattice.umbrella import Umbrella
from fieldflow.lattice.walls import Domains


class ScalarField(Theory):
    """A field on the sites. With one component it has the states `plus` (m > 0) and `minus`."""

    walls: bool | Literal["auto"] = "auto"

    @property
    @abstractmethod
    def action(self) -> FieldAction:
        """Its attributes may run the user's code, so `build` reads none of them."""

    @property
    @abstractmethod
    def space(self) -> Space: ...

    @abstractmethod
    def measured(self) -> Observables: ...

    @abstractmethod
    def local_moves(self) -> Kernels: ...

    @abstractmethod
    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def images(self, points: Tensor) -> dict[str, Tensor]: ...

    def build(self) -> System:
        sites, states = self.volume, States()
        explorer = Explorer(
            self.starting_points,
            self.images,
            walkers=min(512, max(64, 2**15 // sites)),
            # One domain wall can outweigh thousands of other fields, so take all that are cheap.
            probes=min(128, max(10, 2**13 / sites)),
            crossing_probes=min(128, max(32, 2**14 / sites)),
        )
        recipe = FlowRecipe(
            self.build_flow,
            adapt=self._adapted,
            can_resize=self._can_resize,
            smaller=self._halved,
            stand_in=lambda: self.domains.stand_in() if self.domains else None,
            umbrella=self._barrier_umbrella,
            stored_numbers=300,
        )
        if self.space.dim == sites:
            edges = {
                "plus" if side > 0 else "minus": partial(self.edge, side)
                for side in self.rare_sides
            }
            states = States(("plus", "minus"), sides, edges=edges)
        ensemble = Ensemble(self.space, (self.action,))
        return System(self, ensemble, explorer, recipe, self.measured(), states, self.local_moves())

    def build_flow(self, points: Tensor) -> Flow:
        return field_flow(self.action, points, self.domains.layer if self.domains else None)

    @property
    def family(self) -> Hashable:
        return self.space, self.action.grid

    @property
    def rare_sides(self) -> tuple[int, ...]:
        """The signs of m that a field may make rare."""
        return 1, -1

    @cached_property
    def domains(self) -> Domains | None:
        """None unless its flow needs domain walls."""
        return Domains.of(self.system, self.action, self._rare_well, self.walls)

    def edge(self, side: int) -> Edge:
        """Of the well in which m has that sign."""
        return self._rare_well.edge(side)

    @cached_property
    def _rare_well(self) -> RareWell:
        return RareWell(self)

    def preconditioner(self) -> Bijection:
        action = self.action
        spectrum = action.free_spectrum.repeat_interleave(action.components)
        return Composite([Rescale.of(spectrum), action.grid.basis(action.components)])

    def about_wells(self, wells: Tensor, generator: torch.Generator) -> Tensor:
        """Draws of the free field about these uniform values of the first component."""
        action = self.action
        uniform = wells.new_zeros(len(wells), self.volume, action.components)
        uniform[..., 0] = wells[:, None]
        modes = action.grid.basis(action.components).inverse(uniform.flatten(1))[0]
        # The free field's response to a uniform source, which tapers towards fixed ends.
        spectrum = action.free_spectrum.repeat_interleave(action.components)
        latent = (modes * action.mass_squared * spectrum).to(generator.device)
        latent = latent + torch.empty_like(latent).normal_(generator=generator)
        return self.preconditioner().to(latent)(latent)[0]

    def _barrier_umbrella(self, points: Tensor) -> Umbrella | None:
        """A flow with walls learns the barrier from its stand-in."""
        if self.domains or self.action.components > 1:
            return None
        return Umbrella.between_wells(points, self.action.is_even)

    def _halved(self) -> "ScalarField | None":
        return None

    def _can_resize(self, flow: Flow) -> bool:
        """A flow for a lattice of the same kind can start one of any size."""
        old, action = grid_of(flow), self.action
        kind = action.grid.boundaries, action.components
        return bool(old and (old.boundaries, old.components) == kind)

    @torch.no_grad()
    def _adapted(self, start: Flow, points: Tensor) -> Flow:
        """A copy if that fits the points best, and otherwise its interactions in a new flow."""
        if (grid := grid_of(start)) is None or not isinstance(start.base, TwoSidedNormal):
            return copy.deepcopy(start)
        flows = [inherit(self.build_flow(points), start)]
        old, new = (flow.bijection.layers[0] for flow in (start, flows[0]))
        can_tilt = old.arguments["tilted"] or self.action.is_even
        if grid.shape == self.action.grid.shape and type(old) is type(new) and can_tilt:
            flows.append(copy.deepcopy(start))
        return max(flows, key=lambda flow: float(flow.to(points).log_prob(points[:256]).mean()))


def in_both_states(points: Tensor) -> Tensor:
    """The points, mirrored so that half lie in each state, however rare one of them is."""
    wanted = 1 - 2 * (torch.arange(len(points), device=points.device) % 2)
    return points * (wanted * points.sum(1).sign())[:, None]
