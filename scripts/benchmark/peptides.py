"""Peptides that fold: the speed of dynamics, and the time to the hexapeptide's compact share."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import fieldflow as ff
from fieldflow.molecule.dynamics import Dynamics

from ..build_peptides import build
from . import peer_openmm
from .timing import Row, calls_per_second, command_run

ALANINES, CHAINS = (1, 5, 15), 256
SHARE, FLOW_FREE_DRAWS = "population.compact", 160_000


def dynamics() -> Iterator[Row]:
    for alanines in ALANINES:
        with tempfile.TemporaryDirectory() as folder:
            build(["ALA"] * alanines, structure := Path(folder) / "peptide.pdb")
            force_field = ["amber96.xml", "implicit/obc1.xml"]
            molecule = ff.Molecule(structure=structure, force_field=force_field, temperature=300)
            theirs, how = peer_openmm.best_rate(peer_openmm.stepping, molecule)
            ours = _steps_per_second(molecule)
        case = f"{len(molecule.model.positions)} atoms: steps of dynamics a second"
        yield Row(case, f"{ours:,.0f}", f"OpenMM: {theirs:,.0f} ({how})", ours / theirs)


@torch.no_grad()
def _steps_per_second(molecule: ff.Molecule) -> float:
    """Of whole moves by the tuned kernel, with their Metropolis tests."""
    generator, mechanics = torch.Generator().manual_seed(0), molecule.mechanics
    given = mechanics.coordinates.reference.float().repeat(CHAINS, 1)
    kernel, points = Dynamics(molecule.log_prob, mechanics=mechanics).settled(given, generator)
    state = kernel.start(points)
    return CHAINS * kernel.leapfrog_steps * calls_per_second(lambda: kernel.step(state, generator))


def _effective(share: ff.Estimate) -> float:
    """As many independent draws as would give this error, with any room for what was missed."""
    return share.value * (1 - share.value) / share.error**2


def hexapeptide() -> Iterator[Row]:
    with command_run("alanine_hexapeptide") as (run, cost):
        method, answer = run.results.best(SHARE)
        ours, molecule = _effective(answer) / run.results.methods[method].seconds, run.system
        trained = f"of which {run.flow.record.train_seconds:.0f} s is training"
        text = f"{answer} by `{method}` in {cost.seconds:.0f} s, {trained}"
        yield Row("Hexapeptide: command to the compact share, default settings", text)

    ladder = molecule.system.explorer.folding.temperatures
    ladders = ff.tempering(molecule, draws=FLOW_FREE_DRAWS, temperatures=ladder, device="cpu")
    check = ladders.estimate(SHARE)
    flow_free, case = _effective(check) / ladders.seconds, "Hexapeptide: effective draws a second"
    peer = f"`tempering` with no flow: {flow_free:.1f}, from {check} in {ladders.seconds:.0f} s"
    yield Row(case, f"{ours:,.0f}", peer, ours / flow_free)

    # OpenMM is credited with as many effective draws for each step as that ladder had.
    steps, how = peer_openmm.best_rate(peer_openmm.exchanging, molecule)
    theirs = steps * _effective(check) / (ladders.draws * Dynamics.leapfrog_steps)
    peer = f"OpenMM's `ReplicaExchangeSampler`: {theirs:.2g}, from {steps:,.0f} steps ({how})"
    yield Row(case, f"{ours:,.0f}", peer, ours / theirs)
