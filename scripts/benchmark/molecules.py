"""Molecules, beside OpenMM."""

import os
import tempfile
from collections.abc import Iterator

import torch
from openmm import app

import fieldflow as ff

from . import peer_openmm
from .features import GOAL, global_moves, quality, samplers, to_answer, trained
from .timing import Row, calls_per_second, command_run, config, timed

GEOMETRIES = 2048
BUILT_IN_SOLVENT = ("amber96.xml", "amber96_obc.xml")  # OpenMM's fastest


def energies() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that it compiles from nothing
        for name in ("alanine_dipeptide", "alanine_hexapeptide"):
            yield from _energies(ff.load_config(config(name)).system)


def _energies(molecule: ff.Molecule) -> Iterator[Row]:
    given = torch.tensor(molecule.model.positions, dtype=torch.float32)
    positions = given + 0.003 * torch.randn(GEOMETRIES, *given.shape)
    built_in = app.ForceField(*BUILT_IN_SOLVENT).createSystem(molecule.model.topology)
    solvents = {"our solvent": molecule.model.system, "built-in OBC": built_in}
    theirs, how = peer_openmm.best_rate(solvents, positions.double().numpy())

    def with_forces(compile: bool) -> None:
        moving = positions.detach().requires_grad_()
        torch.autograd.grad(molecule.energy(moving, compile).sum(), moving)

    for compile in (False, True):
        first = timed(with_forces, compile)[1]
        ours = GEOMETRIES * calls_per_second(lambda c=compile: with_forces(c))
        alone = GEOMETRIES * calls_per_second(lambda c=compile: molecule.energy(positions, c))
        mode = f"compiled in {first:.0f} s" if compile else "eager"
        yield Row(
            f"{len(given)} atoms: energies with forces a second, {mode}",
            f"{ours:,.0f}, at {alone / ours:.1f} times the cost of the energy alone",
            f"OpenMM: {theirs:,.0f} ({how})",
            ours / theirs,
        )


def dipeptide_to_answer() -> Iterator[Row]:
    theirs = peer_openmm.dipeptide_delta_f()
    seconds = theirs.seconds_to(GOAL, truth=theirs.value)  # exact dynamics needs no second judge
    peer = f"Biased OpenMM: {seconds:,.0f} s, scaled from {theirs}"
    plans = {"`neural_is`": (), "`neural_is`, 300 steps": ("train={steps: 300}",)}
    for plan, changes in plans.items():
        changes = ("sample.methods=neural_is", *changes)
        ours, text = to_answer("alanine_dipeptide", "delta_f.alpha_l", *changes)
        yield Row(f"Dipeptide: command to delta F, {plan}", text, peer, seconds / ours)
        peer = "Biased OpenMM"


def dipeptide_flow() -> Iterator[Row]:
    system = ff.load_config(config("alanine_dipeptide")).system
    flow, samples = trained(system, 500_000, seconds=600, rare_factor=0.1)
    yield Row("Dipeptide: 600 s of training, `rare_factor` 0.1", quality(flow, samples))
    yield global_moves("Dipeptide", system, flow, 128_000)


def untuned_molecule() -> Iterator[Row]:
    with command_run("proline_dipeptide", "train={steps: 600}", "sample.methods=neural_is") as ran:
        run, cost = ran
        cis, flow = run.results.estimates["population.cis"], run.flow
        text = f"cis population {cis} in {cost.seconds:.0f} s; ESS {flow.record.ess:.2f}"
        yield Row("Proline dipeptide, untuned: the command, 600 steps", text)
        yield from samplers("Proline dipeptide", run.system, flow, 16_000)


def tetrapeptide() -> Iterator[Row]:
    yield _shipped_training("Tetrapeptide", "alanine_tetrapeptide")


def hexapeptide() -> Iterator[Row]:
    yield _shipped_training("Hexapeptide", "alanine_hexapeptide")


def _shipped_training(label: str, name: str) -> Row:
    with command_run(name, "sample={methods: neural_is, draws: 500000}") as (run, _):
        case = f"{label}: {run.flow.record.train_seconds:.0f} s of training"
        return Row(case, quality(run.flow, run.samples["neural_is"]))
