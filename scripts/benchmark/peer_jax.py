"""flowMC and BlackJAX. JAX is imported only in the process that runs one of them."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import fieldflow as ff
from fieldflow.lattice.action import Action

from .peer_result import PeerResult
from .timing import calls_per_second

STEPS_PER_CALL = 50
FLOWMC_CHAINS = 200


def log_density(action: Action) -> Callable[[Any], Any]:
    import jax.numpy as jnp

    def log_prob(point: Any) -> Any:
        phi = point.reshape(action.grid.shape)
        if action.grid.is_periodic:
            links = sum(jnp.sum((jnp.roll(phi, 1, axis) - phi) ** 2) for axis in range(phi.ndim))
        else:
            links = jnp.sum(jnp.diff(jnp.pad(phi, 1)) ** 2)
        sites = action.quadratic * phi**2 + action.quartic * phi**4 - action.field * phi
        return -(0.5 * action.stiffness * links + jnp.sum(sites))

    return log_prob


def blackjax_rate(action: Action, chains: int, leapfrog_steps: int | None) -> float:
    """Steps a second of MALA, or of HMC: the better of its two ways to run many chains."""
    import jax

    jax.config.update("jax_num_cpu_devices", devices := math.gcd(chains, torch.get_num_threads()))
    import blackjax

    target = log_density(action)
    if leapfrog_steps:
        kernel = blackjax.hmc(target, 0.03, jax.numpy.ones(action.grid.volume), leapfrog_steps)
    else:
        kernel = blackjax.mala(target, 0.001)

    def run(key: Any, position: Any) -> Any:
        def step(states: Any, key: Any) -> tuple[Any, None]:
            return jax.vmap(kernel.step)(jax.random.split(key, len(position)), states)[0], None

        states = jax.vmap(kernel.init)(position)
        return jax.lax.scan(step, states, jax.random.split(key, STEPS_PER_CALL))[0].position

    key = jax.random.key(0)
    start = 0.3 * jax.random.normal(key, (chains, action.grid.volume))
    together, apart = jax.jit(run), jax.pmap(run)
    keys, shares = jax.random.split(key, devices), start.reshape(devices, -1, action.grid.volume)
    return STEPS_PER_CALL * max(
        calls_per_second(lambda: together(key, start).block_until_ready()),
        calls_per_second(lambda: apart(keys, shares).block_until_ready()),
    )


def flowmc_delta_f(system: ff.Phi4Chain) -> PeerResult:
    """It gets fieldflow's whitened coordinates and starting points, which lie in both wells.

    Its guide's 600 epochs of 10,000 examples would take half an hour. It takes more and smaller
    optimizer steps instead.
    """
    action, whitening = system.action, system.system.kernels.preconditioner()
    matrix = whitening(torch.eye(system.dim, dtype=torch.float64))[0].float().numpy()
    points = system.system.explorer.starting_points(
        system.log_prob, FLOWMC_CHAINS, torch.Generator()
    )
    start = whitening.inverse(points)[0].float().numpy()
    started = time.perf_counter()
    import jax
    from flowMC.resource_strategy_bundle.RQSpline_MALA import RQSpline_MALA_Bundle
    from flowMC.Sampler import Sampler

    target, keys = log_density(action), jax.random.split(jax.random.key(0))
    bundle = RQSpline_MALA_Bundle(
        keys[0],
        FLOWMC_CHAINS,
        action.grid.volume,
        lambda point, data: target(point @ matrix),
        n_local_steps=100,
        n_global_steps=10,
        local_thinning=10,
        n_training_loops=40,
        n_production_loops=60,
        n_epochs=2,
        batch_size=250,
        n_max_examples=5000,
        learning_rate=3e-3,
        mala_step_size=0.5,
        adapt_step_size_per_dim=False,  # the spread of the softest mode is that of both wells
    )
    sampler = Sampler(
        n_dim=action.grid.volume,
        n_chains=FLOWMC_CHAINS,
        rng_key=keys[1],
        resource_strategy_bundles=bundle,
        checkpoint_interval=0,
    )
    ticks, end_training = [], sampler.strategies["update_state"]

    def clocked(*arguments: Any) -> Any:
        jax.block_until_ready(arguments[2])
        ticks.append(time.perf_counter())
        return end_training(*arguments)

    sampler.strategies["update_state"] = clocked
    sampler.sample(jax.numpy.asarray(start), {})
    fields = np.asarray(sampler.resources["positions_production"].data) @ matrix
    minus = (fields.sum(2) < 0).mean(1)
    share, error = minus.mean(), minus.std(ddof=1) / math.sqrt(len(minus))
    return PeerResult(
        math.log((1 - share) / share),
        error / (share * (1 - share)),
        ticks[0] - started,
        time.perf_counter() - ticks[0],
    )
