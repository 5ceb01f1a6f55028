"""The phi^4 theory on a periodic lattice."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fieldflow.core.flow import Bijection, Flow
from fieldflow.core.options import Count, Real
from fieldflow.core.system import System
from fieldflow.flows.affine import Rescale
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.lattice.action import Action
from fieldflow.lattice.correlations import correlation_estimates, powers
from fieldflow.lattice.field import ScalarField
from fieldflow.lattice.grid import Grid
from fieldflow.lattice.layers.band import Band, BandLayer, CoupledBand
from fieldflow.lattice.layers.coupling import CheckerboardCoupling
from fieldflow.lattice.layers.spectrum import Spread
from fieldflow.lattice.layers.zero_mode import ZeroMode
from fieldflow.lattice.levels import halvings, ladder

LARGE_VOLUME = 256  # from here on, the weights matter more than exact shifts
COUPLINGS = 4
BANDS_PER_LEVEL = 4
SQUARED_REACH = {1: 9, 2: 5, 3: 3, 4: 1}  # by dimension: 4, 12, 14 and 8 neighbours


class Phi4(ScalarField):
    """S = sum_x [-J sum_mu phi(x) phi(x + mu) + A phi^2 + B phi^4 - h phi] in D dimensions.

    ==========  ==========  =======  ==========  =======
    convention  keys        J        A           B
    ==========  ==========  =======  ==========  =======
    albergo     m2, lam     2        2 D + m2    lam
    hopping     kappa, lam  2 kappa  1 - 2 lam   lam
    standard    m2, lam     1        D + m2 / 2  lam / 4
    ==========  ==========  =======  ==========  =======

    >>> import torch
    >>> Phi4(shape=(4, 4), convention="albergo", m2=-4, lam=5).log_prob(torch.ones(1, 16)).item()
    -16.0
    """

    kind: Literal["phi4"] = "phi4"
    shape: Annotated[tuple[Count, ...], Field(min_length=1, max_length=4)]
    convention: Literal["albergo", "hopping", "standard"]
    m2: Real | None = None
    kappa: Real | None = None
    lam: Real = Field(alias="lambda")
    h: Real = 0.0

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
        if quartic == 0 and quadratic <= 0:
            bound = f"kappa < {1 / (2 * dims):g}" if key == "kappa" else "m2 > 0"
            raise ValueError(
                f"with lambda = 0 and {key} = {coupling:g} nothing holds the zero mode, so "
                f"exp(-S) cannot be normalised. Use {bound} or lambda > 0"
            )
        return Action(Grid(self.shape, True), stiffness, quadratic, quartic, self.h)

    @property
    def flow_shifts(self) -> tuple[int, ...]:
        """For each axis, the shift whose multiples leave the default flow's density unchanged.

        A shift must move every level by whole cells, or by pairs of them where it has two colours.
        """
        large = self.dim >= LARGE_VOLUME
        cells = [(level, 1 + large) for level in (ladder if large else halvings)(self.shape)]

        def fits(shift: int, axis: int) -> bool:
            side = self.shape[axis]
            return all(
                shift * level[axis] % (n * side) == 0 for level, n in [*cells, (self.shape, 2)]
            )

        return tuple(
            next((shift for shift in range(1, side) if side % 2 == 0 and fits(shift, axis)), side)
            for axis, side in enumerate(self.shape)
        )

    def build_flow(self, points: Tensor) -> Flow:
        """Wells in the zero mode, bands from coarse to fine, the spectrum, then local couplings."""
        tilted = self.h != 0
        basis = self.action.grid.basis()
        modes, centre = self.modes_of(points)
        orbit = basis.orbits()
        spectrum = (orbit.bincount(modes.square().mean(0)) / orbit.bincount())[orbit].sqrt()
        unit = spectrum.square().mean().sqrt()
        shape, reach = self.shape, SQUARED_REACH[len(self.shape)]
        bands: list[BandLayer] = (
            [CoupledBand(shape, level, reach, 12, tilted) for level in ladder(shape)]
            if self.dim >= LARGE_VOLUME
            else [Band(shape, c, tilted) for c in halvings(shape) for _ in range(BANDS_PER_LEVEL)]
        )
        layers: list[Bijection] = [
            ZeroMode(bins=16, tilted=tilted).match(modes[:, 0] / spectrum[0]),
            Spread(self.shape, tilted),
            *(band.match(spectrum) for band in [*bands, Band(shape, shape, tilted)]),
            Rescale.of(spectrum / unit),
            basis,
            *(
                CheckerboardCoupling(self.shape, layer % 2, reach, hidden=8, tilted=tilted)
                for layer in range(COUPLINGS if self.dim > 1 else 0)
            ),
            Rescale.of(unit.expand(self.dim), centre / math.sqrt(self.dim)),
        ]
        return Flow(TwoSidedNormal(self.dim, tilted), layers)

    def build(self) -> System:
        system = super().build()
        usual = system.observables

        def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
            return usual.measure(points, log_prob) | powers(system.space.configurations(points))

        optional = {**usual.optional, **correlation_estimates(self.shape)}
        return replace(
            system,
            recipe=replace(system.recipe, smaller=self._halved, stored_numbers=300),
            observables=replace(usual, measure=measure, optional=optional),
            kernels=replace(system.kernels, usual=self._usual_kernel),
        )

    def _usual_kernel(self, device: torch.device) -> str:
        """On a free field, Fourier-accelerated HMC has no slow modes to cure."""
        return "cluster" if device.type == "cpu" and self.lam > 0 else "hmc"

    def _halved(self) -> "Phi4 | None":
        half = tuple(2 * round(side / 4) if side >= 16 else side for side in self.shape)
        large_enough = half != self.shape and math.prod(half) >= LARGE_VOLUME
        return self.model_copy(update={"shape": half}) if large_enough else None

    def describe(self) -> dict[str, str]:
        action = self.action
        quadratic = action.quadratic + len(self.shape) * action.stiffness
        return {
            "system": f"periodic phi^4, {' x '.join(map(str, self.shape))} ({self.dim} sites)",
            "action": "sum [-J phi(x) phi(x + mu) + A phi^2 + B phi^4 - h phi]",
            "couplings": f"J = {action.stiffness:g}, A = {quadratic:g}, B = {action.quartic:g}, "
            f"h = {self.h:g} ({self.convention} convention)",
            **super().describe(),
            "flow's shifts": f"multiples of {self.flow_shifts} along the axes",
        }
