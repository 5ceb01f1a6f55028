"""Lattice fields, beside flowMC, normflows and BlackJAX."""

from collections.abc import Iterator

import torch

import fieldflow as ff
from fieldflow.core.setup import Setup
from fieldflow.estimation.samples import MIN_ESS
from fieldflow.estimation.statistics import ess_of_mean
from fieldflow.samplers.local_mcmc import LocalMcmc
from fieldflow.samplers.recorder import Request

from . import peer_jax, peer_normflows
from .features import GOAL, PLANS, global_moves, quality, samplers, to_answer, trained
from .timing import (
    Row,
    calls_per_second,
    command_run,
    config,
    in_fresh_process,
    median_seconds,
    python,
    timed,
)

TRAINING_SECONDS = 120
CHAINS = 256
SAMPLER_DRAWS = {
    ff.neural_is: 64_000,
    ff.flow_mcmc: 64_000,
    ff.neutra_mcmc: 8000,
    ff.hybrid: 4000,
    ff.annealed: 4000,
}
API_SCRIPT = """
import fieldflow as ff
system = ff.Phi4Chain(sites=64, b=0.01)
flow = ff.train(system, device="cpu")
assert ff.neural_is(system, flow, draws=400_000).delta_f("minus").error < {goal}
"""


def critical(side: int) -> ff.Phi4:
    return ff.load_config(config(f"lattice_{side}x{side}")).system


def chain_to_answer() -> Iterator[Row]:
    settings = ff.load_config(config("quickstart"))
    theirs = in_fresh_process(peer_jax.flowmc_delta_f, settings.system)
    seconds = theirs.seconds_to(GOAL)
    peer = f"flowMC: {seconds:,.0f} s, scaled from {theirs}"
    for plan, changes in PLANS.items():
        ours, text = to_answer("quickstart", "delta_f.minus", changes)
        yield Row(f"Chain, 64 sites: command to delta F by {plan}", text, peer, seconds / ours)
        peer = "The same"
    ours = median_seconds(python, "-c", API_SCRIPT.format(goal=GOAL))
    case = "Chain, 64 sites: script to delta F by `neural_is`, with 400,000 draws"
    yield Row(case, f"{ours:.1f} s", peer, seconds / ours)
    flow = ff.train(settings.system, device="cpu")
    yield global_moves("Chain, 64 sites", settings.system, flow, 400_000)


def long_chain() -> Iterator[Row]:
    found = trained(ff.Phi4Chain(sites=4096), 20_000, seconds=TRAINING_SECONDS)
    yield Row(f"Chain, 4096 sites: {TRAINING_SECONDS} s of training", quality(*found))


def critical_lattice() -> Iterator[Row]:
    system, draws = critical(14), 200_000
    flow, samples = trained(system, draws, seconds=TRAINING_SECONDS)
    ess, rate = peer_normflows.ess_and_rate(system, TRAINING_SECONDS, draws // 2)
    case = f"14x14: {TRAINING_SECONDS} s of training"
    yield Row(case, quality(flow, samples), f"normflows: ESS {ess:.1g}")
    # So few effective draws among so many only bound the ESS from above.
    bound = max(ess, MIN_ESS / (draws // 2)) * rate
    peer = f"normflows: at most {bound:,.0f}"
    for case, compile in {"": False, ", once compiled": True}.items():
        seconds = median_seconds(ff.neural_is, system, flow, draws=draws, compile=compile)
        ours = samples.ess * draws / seconds
        yield Row(f"14x14: effective draws a second{case}", f"{ours:,.0f}", peer, ours / bound)
    yield global_moves("14x14", system, flow, draws)
    yield samplers("14x14", system, flow, SAMPLER_DRAWS)


def untuned_lattice() -> Iterator[Row]:
    system = "{kind: phi4, shape: [10, 6, 6], convention: hopping, kappa: 0.18, lambda: 1.1}"
    changes = (f"system={system}", "reference={}", "train={}", "sample={draws: 32000}")
    with command_run("lattice_14x14", *changes) as (run, cost):
        yield Row("10x6x6, untuned: the command", _summary(run.results, cost.seconds))


def large_lattices() -> Iterator[Row]:
    for side in (32, 64):
        with command_run(f"lattice_{side}x{side}") as (run, cost):
            yield Row(f"{side}x{side}: the command", _summary(run.results, cost.seconds))


def _summary(results: ff.Results, seconds: float) -> str:
    flow, log_z = results.flow, results.estimates["log_z"]
    return f"log Z = {log_z} in {seconds:.0f} s; ESS {flow.ess:.2f} in {flow.train_seconds:.0f} s"


def local_steps() -> Iterator[Row]:
    """Steps alone, with nothing recorded on either side, and then a whole call."""
    system = critical(32)
    for name, leaps in {"mala": None, "hmc": 8}.items():
        theirs = in_fresh_process(peer_jax.blackjax_rate, system.action, CHAINS, leaps)
        peer = f"BlackJAX: {theirs:,.0f}"
        options = {"kernel": (plain := f"plain_{name}"), "chains": CHAINS, "device": "cpu"}
        whole = median_seconds(ff.local_mcmc, system, draws=1000 * CHAINS, **options)
        rates = {
            f"`{plain}`": _steps_per_second(system, plain),
            f"`{plain}`, a whole call that records observables": 1200 / whole,  # with its warm-up
            f"`{name}`, which adds Fourier acceleration": _steps_per_second(system, name),
        }
        for kernel, ours in rates.items():
            case = f"32x32: steps of {CHAINS} chains a second, {kernel}"
            yield Row(case, f"{ours:,.0f}", peer, ours / theirs)


@torch.no_grad()
def _steps_per_second(system: ff.Phi4, kernel: str) -> float:
    method = LocalMcmc(chains=CHAINS, kernel=kernel)
    job = method.job(Setup.of(system, 0, "cpu", "auto"), Request(CHAINS), None)

    steps = job.kernel.batches_at_once  # here a batch is one step

    def run() -> None:
        *_, (job.state, _) = job.kernel.run(job.state, steps, job.generator)

    return steps * calls_per_second(run)


def clusters() -> Iterator[Row]:
    """Effective draws of abs(m) over a whole call, whatever its checks say."""

    def rate(draws: int, **options: object) -> float:
        samples, seconds = timed(ff.local_mcmc, critical(32), draws=draws, device="cpu", **options)
        return ess_of_mean(samples.series["abs_magnetization"]) / seconds

    for kernel in ("cluster", "plain_hmc"):
        rate(1000, kernel=kernel)  # numba compiles, once for each installation
    plain = max(
        rate(128_000, chains=128, kernel="plain_hmc", leapfrog_steps=leaps)
        for leaps in (16, 48, 128)
    )
    ours = rate(128_000, chains=128)
    case = "32x32: effective draws of abs(m) a second, by clusters"
    yield Row(
        case,
        f"{ours:,.0f}",
        f"`plain_hmc` at the best of three lengths: {plain:,.0f}",
        ours / plain,
    )
