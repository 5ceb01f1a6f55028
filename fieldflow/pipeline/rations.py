"""How many draws each sampler first gets, in a run that does not say."""

from fieldflow.core.flow import Flow
from fieldflow.pipeline.config import Config
from fieldflow.samplers.neutra_mcmc import is_nearly_normal

CHAINS = 64
CHAIN_LENGTHS = {"flow_mcmc": 500, "neutra_mcmc": 300}
"""Beside a good flow, `neural_is` gives the answers far more cheaply, and chains only check it."""


def ration(config: Config, flow: Flow | None, method: str) -> int | None:
    """The method's draws, if they are to be fewer than the usual number."""
    sample = config.sample
    is_left_open = sample.given_draws is None and sample.methods == config.system.plan().methods
    if not (is_left_open and method in CHAIN_LENGTHS and flow and flow.is_good):
        return None
    if config.system.system.explorer.folding or sample.method(method).model_dump(
        exclude_defaults=True
    ):
        return None
    if method == "neutra_mcmc" and not is_nearly_normal(config.system.system, flow):
        return None  # its steps are then small, so short chains would fail their checks
    return CHAINS * CHAIN_LENGTHS[method]
