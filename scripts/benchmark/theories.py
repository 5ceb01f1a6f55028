"""Lattice theories beyond the built-in action, each with its distance from a known answer."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

import fieldflow as ff
from scripts import exact_lattices

from .features import quality, trained
from .timing import ROOT, Row, command_run, config, timed

DRAWS, STEPS = 100_000, 600


def catalogue(name: str) -> tuple[ff.Definition, Mapping[str, tuple[float, float]]]:
    files = (f"{key}={Path(ROOT, 'systems', name, key)}.yaml" for key in ("system", "reference"))
    settings = ff.load_config(config("quickstart"), list(files))
    return settings.system, settings.reference


def agreement(
    estimates: Mapping[str, ff.Estimate], known: Mapping[str, tuple[float, float]]
) -> str:
    given = [name for name in known if not estimates[name].reason]
    worst = max((abs(estimates[name].deviation(*known[name])) for name in given), default=np.nan)
    return f"{len(given)} of {len(known)} known values given, within {worst:.1f} SE"


def with_budget(label: str, name: str, seconds: float) -> Row:
    system, known = catalogue(name)
    flow, draws = trained(system, DRAWS, seconds=seconds)
    found = agreement({quantity: draws.estimate(quantity) for quantity in known}, known)
    return Row(f"{label}: {seconds:g} s of training", f"{quality(flow, draws)}. {found}")


def phi4(phi: Tensor) -> Tensor:
    links = sum((phi.roll(1, axis) - phi) ** 2 for axis in (1, 2))
    return (links - 4 * phi**2 + 5.113 * phi**4).sum((1, 2))


def own_actions() -> Iterator[Row]:
    systems = ff.Lattice(shape=(14, 14), action=phi4), catalogue("lattice_14x14")[0]
    ff.train(systems[1], steps=1)  # numba compiles, once for each installation
    (own, ours), (built_in, theirs) = (
        timed(ff.train, s, steps=STEPS, device="cpu") for s in systems
    )
    yield Row(
        f"14x14 phi^4 as a user's action: {STEPS} steps",
        f"ESS {own.record.ess:.3f} in {ours:.0f} s",
        f"Built in: ESS {built_in.record.ess:.3f} in {theirs:.0f} s",
        theirs / ours,
    )
    yield with_budget("16x16 with phi^6 and diagonal links", "phi6_16x16", 90)


def walls() -> Iterator[Row]:
    yield with_budget("Chain with kinks, 128 sites", "chain_128_warm", 90)
    yield with_budget("Chain at b = 0.1, 64 sites", "chain_64_steep", 45)


def vector_fields() -> Iterator[Row]:
    for components in (2, 4):
        yield with_budget(f"O({components}), 16x16", f"o{components}_16x16", 90)


def gauge_theory() -> Iterator[Row]:
    """Effective draws of Q over whole calls, with the flow's set-up."""
    system, _ = catalogue("u1_16x16")
    (flow, draws), seconds = timed(trained, system, 4 * DRAWS)
    ours = draws.estimate("topological_charge").ess / seconds
    yield Row("U(1), 16x16, beta = 7", quality(flow, draws))
    case, lengths = "U(1), 16x16, beta = 7: effective draws of Q a second", (8, 16, 32)
    theirs = max(_most_by_hmc(system, leaps) for leaps in lengths)
    yield Row(
        case,
        f"{ours:,.0f}",
        f"HMC at the best of three lengths: at most {theirs:.2g}",
        ours / theirs,
    )
    chains, seconds = timed(ff.local_mcmc, system, draws=DRAWS, chains=256, device="cpu")
    theirs = chains.estimate("topological_charge").ess / seconds
    yield Row(case, f"{ours:,.0f}", f"HMC with winding moves: {theirs:,.0f}", ours / theirs)

    files = (f"{key}=../systems/u1_64x64/{key}.yaml" for key in ("system", "reference"))
    with command_run("u1", *files, "sample.draws=25000") as (run, cost):
        answers = run.results.estimates
        found = f"{answers['topological_susceptibility']} in {cost.seconds:.0f} s"
        case = "U(1), 64x64, beta = 28: the command to the topological susceptibility"
        yield Row(case, f"{found}. {agreement(answers, run.results.reference)}")


def _most_by_hmc(system: ff.U1, leaps: int) -> float:
    """HMC changes Q too seldom for an autocorrelation time to be measured, so this is a bound.

    A reversible chain's time is at least what its correlation from one step to the next implies.
    """
    options = {"kernel": "plain_hmc", "leapfrog_steps": leaps, "chains": 256, "device": "cpu"}
    charges = (chains := ff.local_mcmc(system, draws=256 * 12_800 // leaps, **options)).series
    variance = (
        system.volume * exact_lattices.u1(system.volume, system.beta)["topological_susceptibility"]
    )
    jumps = np.square(np.diff(charges["topological_charge"])).sum()
    return jumps / (4 * variance) / chains.seconds


def critical_point() -> Iterator[Row]:
    with command_run("critical_point") as (run, cost):
        found = ", ".join(f"{name} {estimate}" for name, estimate in run.scan.analysis.items())
        yield Row("phi^4 from 8x8 to 64x64: the command", f"{found} in {cost.seconds:.0f} s")
