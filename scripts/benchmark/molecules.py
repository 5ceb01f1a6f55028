"""Molecules, beside OpenMM."""

from collections.abc import Iterator

import torch

import fieldflow as ff

from . import peer_openmm
from .features import GOAL, PLANS, global_moves, quality, samplers, to_answer, trained
from .timing import Row, calls_per_second, command_run, config

GEOMETRIES = 2048
CHEAP_DRAWS = {ff.neural_is: 64_000, ff.flow_mcmc: 32_000}


def energies() -> Iterator[Row]:
    for name in ("alanine_dipeptide", "alanine_hexapeptide"):
        yield _energies(ff.load_config(config(name)).system)


def _energies(molecule: ff.Molecule) -> Row:
    given = torch.tensor(molecule.model.positions, dtype=torch.float32)
    positions = given + 0.003 * torch.randn(GEOMETRIES, *given.shape)
    theirs, how = peer_openmm.best_rate(peer_openmm.evaluating, molecule)

    def with_forces() -> None:
        moving = positions.detach().requires_grad_()
        torch.autograd.grad(molecule.energy(moving).sum(), moving)

    ours = GEOMETRIES * calls_per_second(with_forces)
    alone = GEOMETRIES * calls_per_second(lambda: molecule.energy(positions))
    return Row(
        f"{len(given)} atoms: energies with forces a second",
        f"{ours:,.0f}, at {alone / ours:.1f} times the cost of the energy alone",
        f"OpenMM: {theirs:,.0f} ({how})",
        ours / theirs,
    )


def dipeptide_to_answer() -> Iterator[Row]:
    theirs = peer_openmm.dipeptide_delta_f()
    seconds = theirs.seconds_to(GOAL)
    peer = f"Biased OpenMM: {seconds:,.0f} s, scaled from {theirs}"
    for plan, changes in PLANS.items():
        ours, text = to_answer("alanine_dipeptide", "delta_f.alpha_l", changes)
        yield Row(f"Dipeptide: command to delta F by {plan}", text, peer, seconds / ours)
        peer = "The same"


def dipeptide_flow() -> Iterator[Row]:
    system = ff.load_config(config("alanine_dipeptide")).system
    flow, samples = trained(system, 300_000, seconds=300, rare_factor=0.1)
    yield Row("Dipeptide: 300 s of training, `rare_factor` 0.1", quality(flow, samples))
    yield global_moves("Dipeptide", system, flow, 128_000)


def untuned_molecule() -> Iterator[Row]:
    with command_run("proline_dipeptide", "train={steps: 500}", "sample.methods=neural_is") as ran:
        run, cost = ran
        cis, flow = run.results.estimates["population.cis"], run.flow
        text = f"cis population {cis} in {cost.seconds:.0f} s; ESS {flow.record.ess:.2f}"
        yield Row("Proline dipeptide, untuned: the command, 500 steps", text)
        yield samplers("Proline dipeptide", run.system, flow, CHEAP_DRAWS)


def tetrapeptide() -> Iterator[Row]:
    changes = "sample={methods: neural_is, draws: 500000}"
    with command_run("alanine_tetrapeptide", changes) as (run, _):
        case = f"Tetrapeptide: {run.flow.record.train_seconds:.0f} s of training"
        yield Row(case, quality(run.flow, run.samples["neural_is"]))
