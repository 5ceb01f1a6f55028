"""Runs that are set up to fail. Each value must be within four errors of the truth, or withheld.

It takes about five minutes on two cores, prints a Markdown table, and exits with 1 if one is not.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable

import exact_cases
import numpy as np
import torch
from exact_cases import Case

import fieldflow as ff

TOLERANCE = 4.0
SAMPLERS = (ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc, ff.annealed)
DRAWS, CHAINS, ANNEALED_SHARE = 16_000, 64, 8

Setting = tuple[Case, ff.Flow, int]


def trained(case: Case, steps: int, seed: int, draws: int = DRAWS) -> Setting:
    return case, ff.train(case.system, steps=steps, seed=seed, device="cpu"), draws


def one_step(seed: int) -> Setting:
    return trained(exact_cases.tilted_chain(), 1, seed)


def thirty_steps(seed: int) -> Setting:
    return trained(exact_cases.tilted_chain(), 30, seed)


def thirty_steps_on_a_molecule(seed: int) -> Setting:
    return trained(exact_cases.four_beads(), 30, seed)


def a_lost_mode(seed: int) -> Setting:
    """The flow is trained on one of the mixture's four modes."""
    one = ff.Density(log_prob=lambda x: -(x - 4).square().sum(1) / 2, dim=2, starting_points=[4, 4])
    return exact_cases.mixture(separation=4), ff.train(one, steps=30, seed=seed), DRAWS


class OneWell(ff.Phi4Chain):
    def _starting_points(self, *arguments: object) -> torch.Tensor:
        points = super()._starting_points(*arguments)
        return points * points.sum(1, keepdim=True).sign()


def training_walkers_in_one_well(seed: int) -> Setting:
    """The lighter one. Samplers always start their own walkers in both."""
    case = exact_cases.tilted_chain()
    flow = ff.train(OneWell(**case.system.model_dump()), steps=200, seed=seed, device="cpu")
    return case, flow, DRAWS


def starting_points_in_one_well(seed: int) -> Setting:
    """A user's density, with the lighter of two distant wells as its only starting point."""
    system = ff.Density(
        log_prob=lambda x: torch.logaddexp(
            *(h - (x - c).square().sum(1) / 2 for h, c in ((0, 9), (2, -9)))
        ),
        dim=3,
        starting_points=[9, 9, 9],
        states={"light": lambda x: x[:, 0] > 0, "heavy": lambda x: x[:, 0] < 0},
    )
    light, log_z = 1 / (1 + np.exp(2)), np.logaddexp(0, 2) + 1.5 * np.log(2 * np.pi)
    means = {"population.light": light, "x.0": 18 * light - 9}
    return trained(Case(system, means, log_z, -2.0), 60, seed)


def very_few_draws(seed: int) -> Setting:
    return trained(exact_cases.tilted_chain(), 200, seed, draws=300)


def heavy_tailed_weights(seed: int) -> Setting:
    """The flow is that of a field with four times the squared mass."""
    narrow = ff.train(exact_cases.free_field(m2=4).system, steps=30, seed=seed, device="cpu")
    return exact_cases.free_field(), narrow, DRAWS


def an_unvisited_state(seed: int) -> Setting:
    return trained(exact_cases.free_field(h=3), 30, seed)


def float32_on_a_large_lattice(seed: int) -> Setting:
    """A chain of 1024 sites, whose log Z is near -3000."""
    changes = [f"{key}=../systems/chain_1024/{key}.yaml" for key in ("system", "reference")]
    return trained(exact_cases.tilted_chain(*changes), 150, seed, draws=DRAWS // 2)


CASES: list[Callable[[int], Setting]] = [
    float32_on_a_large_lattice,
    one_step,
    thirty_steps,
    thirty_steps_on_a_molecule,
    a_lost_mode,
    training_walkers_in_one_well,
    starting_points_in_one_well,
    very_few_draws,
    heavy_tailed_weights,
    an_unvisited_state,
]


def deviations(make: Callable[[int], Setting], seed: int) -> list[list[float]]:
    """For each sampler, with NaN for each estimate that is withheld."""
    case, flow, draws = make(seed)
    found = []
    for sampler in SAMPLERS:
        options = {
            "draws": draws // (ANNEALED_SHARE if sampler is ff.annealed else 1),
            "seed": seed,
        }
        if sampler in (ff.flow_mcmc, ff.neutra_mcmc):
            options["chains"] = max(4, min(CHAINS, draws // 250))
        found.append(list(case.deviations(sampler(case.system, flow, **options)).values()))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    work = [(make, seed) for make in CASES for seed in range(arguments.seeds)]
    context = multiprocessing.get_context("spawn")
    with context.Pool(arguments.processes, torch.set_num_threads, (1,)) as pool:
        sizes = np.abs(pool.starmap(deviations, work, chunksize=1))

    print("Each cell: the largest deviation in standard errors (values published / asked for).\n")
    print(f"| Case | {' | '.join(sampler.__name__ for sampler in SAMPLERS)} |\n{'|---' * 5}|")
    for make, table in zip(CASES, np.split(sizes, len(CASES)), strict=True):
        cells = [
            f"{np.nanmax(own):.1f} ({count}/{own.size})"
            if (count := np.isfinite(own).sum())
            else "withheld"
            for own in table.swapaxes(0, 1)
        ]
        print(f"| {make.__name__.replace('_', ' ').capitalize()} | {' | '.join(cells)} |")
    return int((sizes > TOLERANCE).any())


if __name__ == "__main__":
    sys.exit(main())
