"""The two-well field on a chain with fixed ends."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.options import Count, Positive, Real
from fieldflow.core.system import System
from fieldflow.flows.affine import Rescale
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.lattice.action import Action
from fieldflow.lattice.flows import centred_modes
from fieldflow.lattice.grid import Grid
from fieldflow.lattice.layers.coupling import DenseCoupling
from fieldflow.lattice.layers.spectrum import Profile
from fieldflow.lattice.layers.zero_mode import ZeroMode
from fieldflow.lattice.polynomial import PolynomialField

SOFT_MODES = 24


class Phi4Chain(PolynomialField):
    """The stochastic Allen-Cahn field on N = `sites` points, with phi_0 = phi_(N+1) = 0.

    S = beta [a N / 2 sum (phi_(i+1) - phi_i)^2 + 1 / (a N) sum ((1 - phi_i^2)^2 / 4 + b phi_i)]

    >>> Phi4Chain(sites=4).log_prob(torch.zeros(1, 4)).item()
    -50.0
    """

    kind: Literal["phi4_chain"] = "phi4_chain"
    sites: Count
    a: Positive = 0.1
    b: Real = 0.0
    beta: Positive = 20.0

    def build_action(self) -> Action:
        weight = self.beta / (self.a * self.sites)
        return Action(
            Grid((self.sites,), ("fixed",)),
            stiffness=self.beta * self.a * self.sites,
            quadratic=-weight / 2,
            quartic=weight / 4,
            field=-weight * self.b,
            constant=weight / 4,
        )

    def build(self) -> System:
        system = super().build()
        return replace(system, recipe=replace(system.recipe, stored_numbers=30))

    def build_flow(self, points: Tensor) -> Flow:
        """Wells in the softest sine mode, couplings among the next few, and Gaussians above."""
        if self.domains:
            return super().build_flow(points)
        tilted = self.b != 0
        modes, centre = centred_modes(self.action.grid.basis(), points, tilted)
        softest = modes[:, :1] / modes[:, 0].square().mean().sqrt()
        regressors = torch.cat([softest, torch.full_like(softest, tilted)], 1)
        fit = torch.linalg.pinv(regressors) @ modes
        scale = (modes - regressors @ fit).square().mean(0).sqrt()
        # The free field knows the hard modes better than a few thousand points do.
        fit[:, SOFT_MODES:] = 0
        scale[SOFT_MODES:] = self.action.free_spectrum[SOFT_MODES:]
        shear, shift = fit
        scale[0], shift[0] = shear[0], centre
        profile = Profile(self.sites, SOFT_MODES, tilted)
        profile.shear.data.copy_((shear / scale)[1:])
        layers = [
            ZeroMode(bins=16, tilted=tilted).match(softest[:, 0]),
            *_soft_couplings(min(self.sites, SOFT_MODES), tilted),
            profile,
            Rescale.of(scale, shift),
            self.action.grid.basis(),
        ]
        return Flow(TwoSidedNormal(self.sites, tilted), layers)

    def describe(self) -> dict[str, str]:
        return {
            "system": f"phi^4 chain of {self.sites} sites, held at zero beyond both ends",
            "couplings": f"a = {self.a:g}, b = {self.b:g}, beta = {self.beta:g}",
            **super().describe(),
        }


def _soft_couplings(modes: int, tilted: bool) -> list[DenseCoupling]:
    """Couplings that split the modes by one bit of their index. Mode 0 only ever conditions."""
    layers = []
    for bit in (2, 1, 0):
        for value in (1, 0):
            active = [mode for mode in range(1, modes) if (mode >> bit) % 2 == value]
            frozen = [mode for mode in range(modes) if mode not in active]
            if active:
                layers.append(DenseCoupling(active, frozen, hidden=24, tilted=tilted))
    return layers
