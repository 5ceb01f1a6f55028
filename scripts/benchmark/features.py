"""Measurements that lattices and molecules share."""

from collections.abc import Callable, Sequence
from statistics import median

import fieldflow as ff

from .timing import REPEATS, Row, command_run, median_seconds

GOAL = 0.01  # kT
PLANS = {
    "the three default samplers": ("train={}",),
    "`neural_is` alone": ("train={}", "sample.methods=neural_is"),
}


def trained(
    system: ff.Definition, draws: int, **options: object
) -> tuple[ff.Flow, ff.WeightedDraws]:
    flow = ff.train(system, device="cpu", **options)
    return flow, ff.neural_is(system, flow, draws=draws)


def quality(flow: ff.Flow, samples: ff.WeightedDraws) -> str:
    record, fault = flow.record, f". Withheld: {samples.fault}" if samples.fault else ""
    return (
        f"ESS {samples.ess:.3f} on {samples.draws:,} draws, after {record.steps:,} steps and "
        f"{record.target_evaluations:.1e} evaluations{fault}"
    )


def samplers(label: str, system: ff.Definition, flow: ff.Flow, draws: dict[Callable, int]) -> Row:
    rates = []
    for sampler, count in draws.items():
        seconds = median_seconds(sampler, system, flow, draws=count)
        rates.append(f"`{sampler.__name__}` {count:,} in {seconds:.1f} s")
    return Row(f"{label}: draws by whole calls, with their warm-up", ", ".join(rates))


def global_moves(label: str, system: ff.Definition, flow: ff.Flow, draws: int) -> Row:
    """Every move counts, also those of the warm-up, which is a fifth as long as the chains."""
    plain = draws / median_seconds(ff.neural_is, system, flow, draws=draws)
    moves = 1.2 * draws / median_seconds(ff.flow_mcmc, system, flow, draws=draws, local_steps=0)
    case, peer = f"{label}: flow-MCMC with no local steps", f"`neural_is`: {plain:,.0f}"
    return Row(case, f"{moves:,.0f} moves a second", peer, moves / plain)


def to_answer(
    name: str, quantity: str, changes: Sequence[str], seeds: int = REPEATS
) -> tuple[float, str]:
    """The median time of the command over a few seeds, and each seed's answer."""
    times, answers = [], []
    for seed in range(seeds):
        goal = f"sample.errors={{{quantity}: {GOAL}}}"
        with command_run(name, *changes, goal, f"seed={seed}") as (run, cost):
            if run.results.imprecise:
                raise RuntimeError(f"{name} missed its goal: {run.results.estimates[quantity]}")
            times.append(cost.seconds)
            answers.append(str(run.results.estimates[quantity]))
    return median(times), f"{median(times):.1f} s: {', '.join(answers)}"
