"""The phi^4 theory on a lattice of up to four dimensions."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field

from fieldflow.core.estimate import Withheld
from fieldflow.core.observables import Observables
from fieldflow.core.options import Real, Whole
from fieldflow.core.system import Comparison, Kernels
from fieldflow.lattice.action import Action
from fieldflow.lattice.correlations import with_correlations
from fieldflow.lattice.flows import LARGE_VOLUME, flow_shifts
from fieldflow.lattice.grid import Grid
from fieldflow.lattice.layers.basis import Boundary
from fieldflow.lattice.polynomial import PolynomialField
from fieldflow.lattice.theory import Shape

MOST_COMPONENTS = 16
ONE_WALL_ALONE = 20.0  # kT for a wall, beyond which three add nothing in float64


class Phi4(PolynomialField):
    """S = sum_x [-J sum_mu phi(x) phi(x + mu) + A phi^2 + B phi^4 - h phi] in D dimensions.

    ==========  ==========  =======  ==========  =======
    convention  keys        J        A           B
    ==========  ==========  =======  ==========  =======
    albergo     m2, lam     2        2 D + m2    lam
    hopping     kappa, lam  2 kappa  1 - 2 lam   lam
    standard    m2, lam     1        D + m2 / 2  lam / 4
    ==========  ==========  =======  ==========  =======

    With several `components`, phi^2 is the squared length, and h acts on the first of them.

    >>> Phi4(shape=(4, 4), convention="albergo", m2=-4, lam=5).log_prob(torch.ones(1, 16)).item()
    -16.0
    """

    kind: Literal["phi4"] = "phi4"
    shape: Shape
    convention: Literal["albergo", "hopping", "standard"]
    m2: Real | None = None
    kappa: Real | None = None
    lam: Real = Field(alias="lambda")
    h: Real = 0.0
    components: Annotated[Whole, Field(ge=1, le=MOST_COMPONENTS)] = 1
    boundary: Boundary | tuple[Boundary, ...] = "periodic"

    def build_action(self) -> Action:
        key, other = ("kappa", "m2") if self.convention == "hopping" else ("m2", "kappa")
        coupling, dims = getattr(self, key), len(self.shape)
        if coupling is None or getattr(self, other) is not None:
            raise ValueError(f"convention {self.convention} takes {key} and lambda, and no {other}")
        stiffness, quadratic, quartic = {
            "albergo": (2.0, coupling, self.lam),
            "hopping": (2 * coupling, 1 - 2 * self.lam - 2 * coupling * dims, self.lam),
            "standard": (1.0, coupling / 2, self.lam / 4),
        }[self.convention]
        if stiffness < 0:
            raise ValueError(
                "kappa is negative, and staggered order is not supported. Use kappa >= 0"
            )
        if quartic < 0:
            raise ValueError("lambda is negative, so exp(-S) cannot be normalised. Use lambda >= 0")
        each = (self.boundary,) * dims if isinstance(self.boundary, str) else self.boundary
        is_held = stiffness > 0 and bool({"fixed", "antiperiodic"} & set(each))
        if quartic == 0 and (quadratic < 0 if is_held else quadratic <= 0):
            bound = f"kappa < {1 / (2 * dims):g}" if key == "kappa" else "m2 > 0"
            raise ValueError(
                f"with lambda = 0 and {key} = {coupling:g} nothing holds the zero mode, so "
                f"exp(-S) cannot be normalised. Use {bound} or lambda > 0"
            )
        grid = Grid(self.shape, each)
        return Action(grid, stiffness, quadratic, quartic, self.h, components=self.components)

    @property
    def flow_shifts(self) -> tuple[int, ...]:
        """For each axis, the shift whose multiples leave the default flow's density unchanged."""
        if self.domains or not self.action.grid.is_periodic:
            return self.shape
        return flow_shifts(self.shape, self.components)

    def measured(self) -> Observables:
        """Time runs along the longest periodic side."""
        boundaries = self.action.grid.boundaries
        rings = {axis: self.shape[axis] for axis, b in enumerate(boundaries) if b == "periodic"}
        if not (length := max(rings.values(), default=0)):
            return super().measured()
        axes = [axis for axis, side in rings.items() if side == length]
        return with_correlations(super().measured(), self.shape, axes, self.components, not self.h)

    def local_moves(self) -> Kernels:
        return replace(super().local_moves(), usual=self._usual_kernel)

    def comparisons(self) -> dict[str, Comparison]:
        """The interface tension, across the antiperiodic axis or else the longest periodic one."""
        boundaries, signs = self.action.grid.boundaries, {"antiperiodic": 1, "periodic": -1}
        axis = max(
            range(len(self.shape)),
            key=lambda axis: (signs.get(boundaries[axis], -2), self.shape[axis]),
        )
        sign, length = signs.get(boundaries[axis]), self.shape[axis]
        if not sign or length < 2 or self.h or self.components > 1:
            return {}
        other, area = "periodic" if sign > 0 else "antiperiodic", self.volume / length
        changed = (*boundaries[:axis], other, *boundaries[axis + 1 :])
        twin = partial(
            self.model_copy, update={"boundary": changed, "observables": {}, "derived": {}}
        )
        return {
            "interface_tension": Comparison(other, twin, 1 / area, partial(_wall, sign, length))
        }

    def describe(self) -> dict[str, str]:
        action, grid = self.action, self.action.grid
        quadratic = action.quadratic + len(self.shape) * action.stiffness
        name = "periodic " * grid.is_periodic + f"O({self.components}) " * (self.components > 1)
        rows = {
            "system": f"{name}phi^4, {' x '.join(map(str, self.shape))} ({self.volume} sites)",
            "action": "sum [-J phi(x) phi(x + mu) + A phi^2 + B phi^4 - h phi]",
            "couplings": f"J = {action.stiffness:g}, A = {quadratic:g}, B = {action.quartic:g}, "
            f"h = {self.h:g} ({self.convention} convention)",
            **super().describe(),
        }
        if not grid.is_periodic:
            return rows | {"boundaries": ", ".join(grid.boundaries)}
        shifts = f"multiples of {self.flow_shifts} along the axes"
        return rows | {
            "flow's shifts": "none, since it draws domain walls" if self.domains else shifts
        }

    def _usual_kernel(self, device: torch.device) -> str:
        """On a free field, Fourier-accelerated HMC has no slow modes to cure."""
        return "cluster" if device.type == "cpu" and self.lam > 0 else "hmc"

    def _halved(self) -> "Phi4 | None":
        """The lattice on which training begins, if there is one that is large enough."""
        half = tuple(2 * round(side / 4) if side >= 16 else side for side in self.shape)
        if half == self.shape or math.prod(half) < LARGE_VOLUME or self.domains:
            return None
        return self.model_copy(update={"shape": half})


def _wall(sign: int, length: int, difference: float) -> float:
    """The free energy F of one wall, from Z_antiperiodic / Z_periodic = tanh(length exp(-F))."""
    if (cost := sign * difference) <= 0:
        raise Withheld(
            "the antiperiodic lattice does not clearly have the higher free energy, so it shows "
            "no interface. Use a shorter axis, a wider lattice or the broken phase"
        )
    log_walls = math.log(math.atanh(math.exp(-cost))) if cost < ONE_WALL_ALONE else -cost
    return math.log(length) - log_walls
