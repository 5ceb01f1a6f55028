"""Each experiment yields the measurements of one seed."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from arviz_stats.base import array_stats
from networks import autoregressive, digits_gan, real_nvp

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
CHAINS = 32
SINGLE = {"precision": "float32", "device": "cpu"}


class Size(NamedTuple):
    dims: tuple[int, ...]
    steps: int
    candidates: int
    training: int


QUICK = Size(dims=(16, 32, 64), steps=300, candidates=20, training=400)
FULL = Size(dims=(16, 32, 64, 128, 256), steps=1500, candidates=100, training=4000)


class Row(NamedTuple):
    panel: str
    x: float
    curve: str
    value: float


def sampled(system: ff.Definition, flow: ff.Flow, size: Size, seed: int) -> dict[str, ff.Samples]:
    common = {"draws": CHAINS * size.steps, "seed": seed, "keep_configurations": True}
    chains = common | {"chains": CHAINS, "kernel": "mala"}
    moves = chains | {"move": "isir", "candidates": size.candidates, "flow_steps": 1}
    return {
        "neural_is": ff.neural_is(system, flow, **common),
        "flow_mcmc": ff.flow_mcmc(system, flow, **moves),
        "neutra_mcmc": ff.neutra_mcmc(system, flow, **chains),
        "hybrid": ff.hybrid(system, flow, **moves),
    }


def distances(
    panel: str, x: float, system: ff.Definition, flow: ff.Flow, size: Size, seed: int
) -> Iterator[Row]:
    generator = torch.Generator().manual_seed(seed)
    exact = system.exact(20_000, generator)
    others = system.exact(20_000, generator)[torch.randperm(20_000, generator=generator)]
    chains = min(CHAINS, 20_000 // size.steps)
    floor = {"exact draws": others[: chains * size.steps].unflatten(0, (chains, -1))}
    for name, draws in (sampled(system, flow, size, seed) | floor).items():
        found = ff.sliced_distances(draws, exact, chains=CHAINS if name == "neural_is" else None)
        yield Row(f"{panel}: sliced TV", x, name, found.total_variation.mean())
        yield Row(f"{panel}: sliced KS", x, name, found.kolmogorov_smirnov.mean())


def efficiencies(
    panel: str, x: float, system: ff.Definition, flow: ff.Flow, size: Size, seed: int
) -> Iterator[Row]:
    """Whatever the checks say: the weights' ESS, or the median ESS of the chains' coordinates."""
    for name, samples in sampled(system, flow, size, seed).items():
        if isinstance(samples, ff.WeightedDraws):
            share = samples.ess
        else:
            coordinates = samples.configurations.permute(2, 0, 1).double().numpy()
            share = np.median(array_stats.ess(coordinates, method="mean")) / samples.draws
        yield Row(f"{panel}: ESS per draw", x, name, float(share))


def gaussian(size: Size, seed: int) -> Iterator[Row]:
    for t in (0.0, 0.3, 0.45, 0.5, 0.55, 0.7, 1.0):
        system = ff.Gaussian(dim=128, t=t)
        yield from distances("Gaussian", t, system, ff.train(system, **SINGLE), size, seed)


def funnel(size: Size, seed: int) -> Iterator[Row]:
    for beta in (0.1, 0.5, 1.0, 2.0, 10.0):
        system = ff.Funnel(dim=size.dims[-1], beta=beta)
        yield from distances("Funnel", beta, system, ff.train(system, **SINGLE), size, seed)


def logistic(size: Size, seed: int, data: Path) -> Iterator[Row]:
    system, done = ff.SparseLogistic(data=data), 0
    torch.manual_seed(seed)
    # The autoregressive flow takes one pass for each coordinate to give its density.
    flow = (autoregressive if size == FULL else real_nvp)(system.dim)
    for steps in (size.training // 8, size.training // 2, 2 * size.training):
        budget = {"steps": steps - done, "learning_rate": 0.05, "seed": seed + done}
        flow, done = ff.train(system, flow=flow, **budget, **SINGLE), steps
        yield from efficiencies("German credit", steps, system, flow, size, seed)


def mixture(size: Size, seed: int) -> Iterator[Row]:
    for dim in size.dims:
        system = ff.GaussianMixture(dim=dim)
        torch.manual_seed(seed)
        flow = ff.train(system, flow=real_nvp(dim), steps=size.training, seed=seed, **SINGLE)
        yield from distances("Mixture", dim, system, flow, size, seed)


def crossings(panel: str, config: str, size: Size, seed: int) -> Iterator[Row]:
    """How often chains change state, as a share of how often independent draws would."""
    settings = ff.load_config(CONFIGS / config)
    system, state = settings.system, settings.system.system.states.names[1]
    delta_f, error = settings.reference[f"delta_f.{state}"]
    independent = 0.5 / math.cosh(delta_f / 2) ** 2
    flow = ff.train(system, steps=2 * size.training, seed=seed, **SINGLE)
    for sampler in (ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc):
        chains = {} if sampler is ff.neural_is else {"chains": 64}
        samples = sampler(system, flow, draws=128 * size.steps, seed=seed, **chains)
        if chains:
            moves = np.diff(samples.series[f"population.{state}"]).mean()
            yield Row(f"{panel}: crossings", 0, sampler.__name__, moves / independent)
        found = samples.delta_f(state)
        off = math.nan if found.reason else abs(found.deviation(delta_f, error))
        yield Row(f"{panel}: error of delta F", 0, sampler.__name__, found.error or math.nan)
        yield Row(f"{panel}: errors from the reference", 0, sampler.__name__, off)


def dipeptide(size: Size, seed: int) -> Iterator[Row]:
    yield from crossings("Alanine dipeptide", "alanine_dipeptide.yaml", size, seed)


def two_wells(size: Size, seed: int) -> Iterator[Row]:
    yield from crossings("Two-well chain", "quickstart.yaml", size, seed)


def banana(size: Size, seed: int) -> Iterator[Row]:
    for dim in size.dims:
        system = ff.Banana(dim=dim)
        torch.manual_seed(seed)
        model = real_nvp(dim, torch.tensor([10.0, 3.0]).repeat(dim // 2))
        flow = ff.train(system, flow=model, steps=size.training, seed=seed, **SINGLE)
        yield from distances("Banana", dim, system, flow, size, seed)


def chain(size: Size, seed: int) -> Iterator[Row]:
    for dim in (size.dims[0], size.dims[-1], 4 * size.dims[-1]):
        system = ff.Phi4Chain(sites=dim)
        flow = ff.train(system, steps=size.training // 2, seed=seed, **SINGLE)
        yield from efficiencies("Chain", dim, system, flow, size, seed)


def images(size: Size, seed: int) -> Iterator[Row]:
    for dim in size.dims:
        torch.manual_seed(seed)
        generator, discriminator = digits_gan(dim)
        system = ff.Density(generator=generator, discriminator=discriminator, dim=dim)
        flow = ff.train(system, flow=real_nvp(dim), steps=size.training // 2, seed=seed, **SINGLE)
        yield from efficiencies("Digits GAN", dim, system, flow, size, seed)


def mixing(size: Size, seed: int) -> Iterator[Row]:
    """For q = N(0, (1 + eps)^2), the eps at which each measure reaches a fixed level."""
    errors = 2.0 ** np.arange(-6, 0.1, 1.5)
    for dim in (4, 16, 64, 256):
        system, bounds = ff.Gaussian(dim=dim, variances=(1, 1)), []
        for eps in errors:
            flow = ff.train(ff.Gaussian(dim=dim, variances=[(1 + eps) ** 2] * 2, t=0.5), **SINGLE)
            bounds.append(ff.mixing_bound(system, flow, draws=64 * size.steps, seed=seed))
        measures = {
            "bound, C_R^2 = 1": [b.scaling for b in bounds],
            "bound with a warm-start factor, d C_R^2 = 4": [dim * b.scaling / 4 for b in bounds],
            "measured, 3 steps to decorrelate": [(b.autocorrelation_time - 1) / 2 for b in bounds],
        }
        for name, values in measures.items():
            logs = np.log(np.clip(values, 1e-3, None))
            pair = slice(first := np.searchsorted(logs, 0).clip(1, len(logs) - 1) - 1, first + 2)
            eps = math.exp(np.polyfit(logs[pair], np.log(errors[pair]), 1)[1])
            yield Row("Unit Gaussian: tolerable error", dim, name, eps)


def tasks(size: Size, seeds: int, data: Path) -> list[tuple]:
    experiments = (
        logistic,
        dipeptide,
        gaussian,
        images,
        banana,
        mixture,
        chain,
        funnel,
        two_wells,
        mixing,
    )
    return [
        (experiment, size, seed, *[data] * (experiment is logistic))
        for experiment in experiments
        for seed in range(seeds)
    ]


def perform(task: tuple) -> list[Row]:
    torch.set_num_threads(1)
    experiment, *arguments = task
    return list(experiment(*arguments))
