"""The bound on the mixing of independence Metropolis-Hastings, beside its measured mixing."""

import math
from typing import NamedTuple

import torch

from fieldflow.core.errors import InputError
from fieldflow.core.job import entry_point
from fieldflow.core.options import Draws, NonNegative, Positive
from fieldflow.core.system import Definition
from fieldflow.core.target import value_and_gradient
from fieldflow.estimation.statistics import bulk_ess
from fieldflow.flows.foreign import AnyFlow
from fieldflow.samplers.flow_mcmc import flow_mcmc
from fieldflow.samplers.sampler import setup_for

PROBES, CLIMBS = 256, 20
MASS_IN_BALL = 0.99
CHAINS = 32


class MixingBound(NamedTuple):
    radius: float
    lipschitz: float
    """C_R: the steepest slope of log w that was found in the ball, so the true one is no less."""
    scaling: float
    """C_R^2. For a log-concave target, a constant times this bounds the mixing time."""
    acceptance: float
    autocorrelation_time: float
    """Of the rank of log w, in steps. Above a twentieth of a chain it is only a lower bound."""


@entry_point
def mixing_bound(
    system: Definition,
    flow: AnyFlow,
    *,
    radius: Positive | None = None,
    draws: Draws = 64_000,
    seed: NonNegative = 0,
) -> MixingBound:
    """In a ball about the target's mean, which by default holds 99% of its mass."""
    setup, flow = setup_for(system, flow, seed, False)
    ensemble = setup.system.ensemble
    if not ensemble.has_gradient():
        raise InputError("the mixing bound needs a log density with a gradient")
    options = {"draws": 4 * PROBES, "chains": PROBES, "flow_steps": 4, "seed": seed}
    typical = flow_mcmc(system, flow, keep_configurations=True, **options).configurations
    assert typical is not None
    points = ensemble.space.points(typical.transpose(0, 1).flatten(0, 1)).to(setup.device)
    centre = points.mean(0)
    radius = radius or (points - centre).norm(dim=1).quantile(MASS_IN_BALL).item()

    def log_weight(points: torch.Tensor) -> torch.Tensor:
        return ensemble.log_prob(points) - flow.log_prob(points)

    def slope(offsets: torch.Tensor) -> torch.Tensor:
        return value_and_gradient(log_weight, centre + offsets)[1].nan_to_num(0, 0, 0)

    def within(offsets: torch.Tensor) -> torch.Tensor:
        return offsets * (radius / offsets.norm(dim=1, keepdim=True)).clamp(max=1)

    # Climb |grad log w|. Its own gradient is the change of the slope along the slope.
    offsets, lipschitz = within(points[:PROBES] - centre), 0.0
    for _ in range(CLIMBS):
        here = slope(offsets)
        lipschitz = max(lipschitz, here.norm(dim=1).max().item())
        nudge = 0.01 * radius * torch.nn.functional.normalize(here)
        uphill = torch.nn.functional.normalize(slope(offsets + nudge) - here)
        offsets = within(offsets + 0.3 * radius * uphill)

    chains = flow_mcmc(system, flow, draws=draws, chains=CHAINS, local_steps=0, seed=seed)
    assert chains.log_weight is not None
    ess = bulk_ess(chains.log_weight)
    time = chains.draws / ess if ess > 0 else math.inf
    return MixingBound(radius, lipschitz, lipschitz**2, chains.acceptance, time)
