"""Solvation free energies of five small molecules, beside those from OpenMM dynamics and pymbar.

The dynamics shares only the OpenMM Systems with fieldflow. The two must agree within four combined
errors and within 0.05 kcal/mol. It uses one core, prints a Markdown table, and exits with 1 if
they do not.
"""

import argparse
import copy
import sys
import time

import numpy as np
import openmm
import torch
from openmm import unit
from pymbar import MBAR, timeseries

import fieldflow as ff

# Their torsions have low barriers or are symmetric, which plain dynamics needs.
MOLECULES = {
    "ethanol": "CCO",
    "2-propanol": "CC(C)O",
    "propanal": "CCC=O",
    "N-methylacetamide": "CC(=O)NC",
    "phenol": "Oc1ccccc1",
}
SOLVENTS, TEMPERATURE = ("vacuum", "obc2"), 300
KT = (unit.MOLAR_GAS_CONSTANT_R * TEMPERATURE * unit.kelvin).in_units_of(unit.kilocalorie_per_mole)
MASS, TIME_STEP, FRICTION = 6.0, 0.002, 5.0  # masses do not affect the distribution
STEPS_PER_FRAME = 50
MOST_ERRORS, MOST_GAP = 4.0, 0.05  # the gap is in kcal/mol


def started(molecule: ff.Molecule, seed: int, platform: str) -> openmm.Context:
    system = copy.deepcopy(molecule.model.system)
    for atom in range(system.getNumParticles()):
        system.setParticleMass(atom, MASS)
    integrator = openmm.LangevinMiddleIntegrator(TEMPERATURE, FRICTION, TIME_STEP)
    integrator.setRandomNumberSeed(seed)
    threads = {"Threads": "1"} if platform == "CPU" else {}
    context = openmm.Context(
        system, integrator, openmm.Platform.getPlatformByName(platform), threads
    )
    context.setPositions(molecule.model.positions)
    openmm.LocalEnergyMinimizer.minimize(context)
    context.setVelocitiesToTemperature(TEMPERATURE, seed)
    return context


def decorrelated_energies(
    moving: openmm.Context, contexts: list[openmm.Context], frames: int
) -> np.ndarray:
    """U / kT in each context, (context, frame), at independent frames of one's dynamics."""
    moving.getIntegrator().step(STEPS_PER_FRAME * frames // 20)
    energies = np.empty((len(contexts), frames))
    for frame in range(frames):
        moving.getIntegrator().step(STEPS_PER_FRAME)
        positions = moving.getState(positions=True).getPositions()
        for row, context in zip(energies, contexts, strict=True):
            context.setPositions(positions)
            row[frame] = context.getState(energy=True).getPotentialEnergy() / KT
    return energies[:, timeseries.subsample_correlated_data(energies[1] - energies[0])]


def by_dynamics(
    molecules: list[ff.Molecule], frames: int, seed: int, platform: str
) -> tuple[ff.Estimate, int]:
    """In kT, with the number of independent frames."""
    contexts = [started(own, seed + 1 + index, platform) for index, own in enumerate(molecules)]
    energies = [decorrelated_energies(moving, contexts, frames) for moving in contexts]
    counts = [own.shape[1] for own in energies]
    found = MBAR(np.concatenate(energies, 1), counts).compute_free_energy_differences()
    return ff.Estimate(found["Delta_f"][0, 1], found["dDelta_f"][0, 1]), sum(counts)


def by_fieldflow(molecules: list[ff.Molecule], steps: int, seed: int) -> list[ff.Estimate]:
    """In kT: from the two log Z, and by reweighting the draws in vacuum."""
    vacuum, solvated = (
        ff.neural_is(
            molecule,
            ff.train(molecule, steps=steps, seed=seed + index),
            draws=40_000,
            seed=seed + index,
            keep_configurations=True,
        )
        for index, molecule in enumerate(molecules)
    )
    return [ff.free_energy_difference(vacuum, end) for end in (solvated, molecules[1])]


def agrees(ours: ff.Estimate, theirs: ff.Estimate) -> bool:
    if ours.reason:
        return False
    errors = abs(ours.deviation(theirs.value, theirs.error))
    return errors <= MOST_ERRORS and abs(ours.value - theirs.value) <= MOST_GAP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=MOLECULES, help="by default, all")
    parser.add_argument("--frames", type=int, default=2000, help="of 0.1 ps, in each solvent")
    parser.add_argument("--steps", type=int, default=200, help="of training, in each solvent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--platform", default="CPU", help="OpenMM's, for the dynamics")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    print("| Molecule | Two log Z | Reweighted | Dynamics and pymbar | Independent frames |")
    print("|---" * 5 + "|")
    passed, start = True, time.process_time()
    for name in arguments.names or MOLECULES:
        molecules = [
            ff.Molecule(smiles=MOLECULES[name], implicit_solvent=solvent, temperature=TEMPERATURE)
            for solvent in SOLVENTS
        ]
        reference, frames = by_dynamics(
            molecules, arguments.frames, arguments.seed, arguments.platform
        )
        found = [*by_fieldflow(molecules, arguments.steps, arguments.seed), reference]
        *ours, theirs = cells = [own.scaled(KT / unit.kilocalorie_per_mole) for own in found]
        print(f"| {name} | {' | '.join(map(str, cells))} | {frames:,} |", flush=True)
        passed &= all(agrees(own, theirs) for own in ours)
    print(f"\nIn kcal/mol, after {time.process_time() - start:.0f} s of processor time.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
