"""The definition of a U(1) gauge theory, and its parts."""

import copy
import math
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
import scipy  # which loads each submodule on its first use
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fieldflow.core.circle import wrap
from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.errors import InputError
from fieldflow.core.flow import Composite, Flow
from fieldflow.core.function import BatchFunction
from fieldflow.core.observables import Derived, Observables, means_of
from fieldflow.core.options import Count, Real, Whole
from fieldflow.core.system import Explorer, FlowRecipe, Kernels, Plan, System
from fieldflow.core.target import Target
from fieldflow.estimation.chunks import SERIES, Chunk
from fieldflow.flows.normal import StandardNormal
from fieldflow.kernels.local import LocalKernel, normal_like, uniform_like
from fieldflow.lattice.gauge import links as geometry
from fieldflow.lattice.gauge.layers import Links, Plaquettes
from fieldflow.lattice.gauge.links import mean_cosine, plaquettes
from fieldflow.lattice.kernels import JumpingHMC
from fieldflow.lattice.theory import UsersTheory

CHARGE, SQUARED_CHARGE = "topological_charge", "topological_charge_squared"
USUAL_LOOPS = ((1, 2), (2, 2), (2, 3), (3, 3))
LARGEST_BETA, MOST_LOOPS = 1e4, 64
FROZEN = (
    "the topological charge is frozen: the chains seldom or never changed it. Use flow_mcmc, or "
    "the kernel winding"
)

Side = Annotated[Whole, Field(ge=2)]


class U1(UsersTheory):
    """Angles on the links of a periodic square lattice, with S = -beta sum_P cos(theta_P).

    In place of `beta`, an `action` may be any gauge-invariant function of links (batch, 2, *shape).

    >>> U1(shape=(4, 4), beta=2).log_prob(torch.zeros(1, 32)).item()
    32.0
    """

    kind: Literal["u1"] = "u1"
    shape: tuple[Side, Side]
    beta: Annotated[Real, Field(ge=0, le=LARGEST_BETA)] | None = None
    wilson_loops: (
        Annotated[tuple[tuple[Count, Count], ...], Field(max_length=MOST_LOOPS)] | None
    ) = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_size(self.volume)
        if (self.beta is None) == (self.function is None):
            raise ValueError("give either beta, for Wilson's action, or an action of your own")
        if self.parameters and self.function is None:
            raise ValueError("parameters: belong to an action of your own")
        for size in self.wilson_loops or ():
            if not self._fits(size):
                raise ValueError(
                    f"wilson_loops: {size[0]}x{size[1]} does not fit within the lattice"
                )
        return self

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def needs(self) -> str:
        return super().needs if self.beta is None else SERIES + "plaquette"

    def action_density(self, chunk: Chunk) -> np.ndarray:
        return (
            super().action_density(chunk) if self.beta is None else -self.beta * chunk[self.needs]
        )

    def action(self, links: Tensor) -> Tensor:
        if self.beta is None:
            return self.users_action(links)
        return -self.beta * self.volume * mean_cosine(plaquettes(links))

    def prepare(self) -> None:
        self.action(self.examples[0])
        super().prepare()

    def plan(self) -> Plan:
        """The flow is so near exact that NeuTra would only be a slower way to draw from it."""
        return Plan(methods=("neural_is", "flow_mcmc"))

    def build(self) -> System:
        return System(
            self,
            Ensemble(Space((2, *self.shape)), (self.action,), traceable=self.function is None),
            Explorer(self._starting_points, self._images, walkers=64),
            FlowRecipe(self._flow, adapt=self._adapted, can_resize=_is_ours, stored_numbers=60),
            self._observables(),
            kernels=Kernels(own=self._kernels, usual=lambda device: "winding", crossing="winding"),
        )

    def check_action(self, action: BatchFunction) -> None:
        """Periodic in each angle and gauge invariant, on smooth links and on rough ones."""
        links, generator = torch.cat(self.examples), torch.Generator().manual_seed(0)
        phases = math.tau * uniform_like(links[:, 0], generator)
        changes = {
            "a whole turn is added to an angle": links
            + math.tau * normal_like(links, generator).round(),
            "the gauge is changed": geometry.gauge_transformed(links, phases),
        }
        for change, changed in changes.items():
            if not _alike(action(links), action(changed)):
                raise InputError(
                    f"{action.key}: changes when {change}. links[:, mu, x0, x1] is the angle from "
                    "the site (x0, x1) to the next one along the axis mu"
                )

    def describe(self) -> dict[str, str]:
        sides = " x ".join(map(str, self.shape))
        rows = {"system": f"U(1) gauge theory, {sides} ({2 * self.volume} links)"}
        if self.beta is None:
            return rows | {"action": self.action_label}
        return rows | {"action": "-beta sum_P cos(theta_P)", "couplings": f"beta = {self.beta:g}"}

    def _fits(self, size: tuple[int, int]) -> bool:
        return size[0] < self.shape[0] and size[1] < self.shape[1]

    def _observables(self) -> Observables:
        sizes = (
            tuple(filter(self._fits, USUAL_LOOPS))
            if self.wilson_loops is None
            else self.wilson_loops
        )
        loops, volume = [f"wilson_loop.{r}x{t}" for r, t in sizes], self.volume

        def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
            fluxes = self._fluxes(points)
            charge = (fluxes.sum((1, 2)) / math.tau).round().double()
            return {
                "plaquette": mean_cosine(fluxes),
                CHARGE: charge,
                SQUARED_CHARGE: charge**2,
                "action_density": -log_prob / volume,
            } | dict(zip(loops, geometry.wilson_loops(fluxes, sizes), strict=True))

        reported = {
            **means_of("plaquette"),
            "topological_susceptibility": Derived(
                lambda square: square / volume, (SQUARED_CHARGE,)
            ),
            **means_of(*loops),
        }
        return Observables(
            measure,
            reported,
            optional=means_of(CHARGE, SQUARED_CHARGE, "action_density"),
            log_z_multiples={"log_z": 1.0, "free_energy_density": -1 / volume},
            have_light_tails=True,
            when_frozen=dict.fromkeys([CHARGE, SQUARED_CHARGE], FROZEN),
        )

    def _fluxes(self, points: Tensor) -> Tensor:
        return wrap(plaquettes(points.unflatten(1, (2, *self.shape))))

    def _images(self, points: Tensor) -> dict[str, Tensor]:
        links = torch.cat(self.examples)
        is_even = _alike(self.action(links), self.action(-links))
        return {"symmetry under charge conjugation": -points} if is_even else {}

    @cached_property
    def _spread(self) -> float:
        """Roughly that of one plaquette's angle, from the action of one smooth unit of charge."""
        unit = geometry.instanton(self.shape)
        above, level, below = self.action(torch.stack([unit, 0 * unit, -unit]))
        stiffness = float(above + below - 2 * level) / (math.tau**2 / self.volume)
        return max(stiffness, 3 / math.pi**2) ** -0.5

    @property
    def _charge_width(self) -> float:
        return self._spread * self.volume**0.5 / math.tau

    def _starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Gaussian plaquettes. Half get one unit of charge more or less, however rare it is."""
        empty = torch.empty(count, self.volume + 1, dtype=torch.float64, device=generator.device)
        noise, turn = normal_like(empty, generator), torch.arange(count, device=empty.device)
        charge = (self._charge_width * noise[:, 0]).round() + (turn % 2) * (2 - turn % 4)
        fluxes = self._spread * (noise[:, 1:] - noise[:, 1:].mean(1, keepdim=True))
        fluxes = (fluxes + math.tau / self.volume * charge[:, None]).unflatten(1, self.shape)
        return geometry.links_from(
            fluxes, math.tau * (uniform_like(empty, generator) - 0.5)
        ).flatten(1)

    def _kernels(self, device: torch.device) -> dict[str, LocalKernel]:
        unit, reach = geometry.instanton(self.shape).flatten(), 1 + 1.5 * self._charge_width

        def wound(points: Tensor, generator: torch.Generator) -> Tensor:
            units = (reach * normal_like(points[:, :1], generator)).round()
            return wrap(points + units * unit.to(points))

        step = 0.5 * self._spread / self.volume**0.25
        return {"winding": JumpingHMC(self.log_prob, step, coordinates=Composite([]), jump=wound)}

    def _flow(self, points: Tensor) -> Flow:
        """Wilson's action gives every weight, and leaves nothing to train."""
        layer = Plaquettes(self.shape, trained=self.beta is None)
        if self.beta is None:
            fluxes = self._fluxes(points.double().cpu()).flatten(1)
            layer.match(_beta_with(fluxes.cos().mean().item()), fluxes)
        else:
            layer.match(self.beta)
        return Flow(StandardNormal(self.dim), [layer, Links(self.shape)])

    def _adapted(self, start: Flow, points: Tensor) -> Flow:
        """A new flow, fitted to the walkers, is as good a start as one for other couplings."""
        fresh = self._flow(points)
        if not _is_ours(start):
            return copy.deepcopy(start)
        if (
            self.beta is not None
            or start.bijection.layers[0].arguments != fresh.bijection.layers[0].arguments
        ):
            return fresh
        flows = [fresh, copy.deepcopy(start)]
        return max(flows, key=lambda flow: flow.to(points).log_prob(points[:256]).mean().item())


def _is_ours(flow: Flow) -> bool:
    return any(isinstance(layer, Plaquettes) for layer in flow.bijection.layers)


def _alike(actions: Tensor, others: Tensor) -> bool:
    """Within the rounding of float32."""
    return bool((actions - others).abs().max() <= 1e-5 * (1 + actions.abs().max()))


def _beta_with(plaquette: float) -> float:
    """The beta at which one free plaquette has that mean."""

    def excess(beta: float) -> float:
        return scipy.special.i1e(beta) / scipy.special.i0e(beta) - plaquette

    return scipy.optimize.brentq(excess, 0, 1e9) if plaquette > 0 else 0.0
