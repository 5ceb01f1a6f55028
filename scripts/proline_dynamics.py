"""State populations of the proline dipeptide by biased OpenMM dynamics, with no flow.

Well-tempered metadynamics builds a bias on the amide and on psi. The bias is then frozen, and the
run that follows is reweighted. Prints the `values` of the catalogue's reference file.
"""

import argparse
from pathlib import Path

import mdtraj
import numpy as np
import openmm
from openmm import app, unit
from ruamel.yaml import YAML

FOLDER = Path(__file__).resolve().parent.parent / "systems" / "proline_dipeptide"
TIME_STEP, STEPS_PER_FRAME = 0.002, 100  # ps
MASS = 6.0  # of every atom. Masses leave the populations alone, and equal ones allow a long step.
ORDERS = np.arange(1, 9)
HILL_HEIGHT, HILL_WIDTH, BIAS_TEMPERATURE = 0.5, 0.3, 12  # kT, radians, and a multiple of T
BLOCKS = 20

# Atoms as (residue index, name). The amide is biased on an improper angle, which unlike omega
# cannot be turned by bending the nitrogen out of plane.
TORSIONS = {
    "amide": [(0, "CH3"), (0, "O"), (1, "CD"), (1, "CA")],
    "psi_2": [(1, "N"), (1, "CA"), (1, "C"), (2, "N")],
    "omega_1": [(0, "CH3"), (0, "C"), (1, "N"), (1, "CA")],
    "chi2_2": [(1, "CA"), (1, "CB"), (1, "CG"), (1, "CD")],
}
BIASED = 2  # the first two


def simulate(spec: dict, nanoseconds: float, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each frame's torsions in degrees, and its weight."""
    pdb = app.PDBFile(str(FOLDER / spec["structure"]))
    index = {(atom.residue.index, atom.name): atom.index for atom in pdb.topology.atoms()}
    quartets = [[index[atom] for atom in atoms] for atoms in TORSIONS.values()]
    system = app.ForceField(*spec["force_field"]).createSystem(pdb.topology, constraints=None)
    for atom in range(system.getNumParticles()):
        system.setParticleMass(atom, MASS)
    bias = openmm.PeriodicTorsionForce()
    terms = [(*quartet, int(n)) for quartet in quartets[:BIASED] for n in ORDERS]
    for term in terms:
        bias.addTorsion(*term, 0.0, 0.0)
    system.addForce(bias)
    integrator = openmm.LangevinMiddleIntegrator(spec["temperature"], 1.0, TIME_STEP)
    integrator.setRandomNumberSeed(seed)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(pdb.positions)
    kt = (unit.MOLAR_GAS_CONSTANT_R * spec["temperature"] * unit.kelvin).value_in_unit(
        unit.kilojoule_per_mole
    )

    frames = int(1000 * nanoseconds / (TIME_STEP * STEPS_PER_FRAME))
    hill = HILL_HEIGHT * HILL_WIDTH * np.sqrt(2 / np.pi) * np.exp(-((ORDERS * HILL_WIDTH) ** 2) / 2)
    series = np.zeros(
        (BIASED, len(ORDERS)), complex
    )  # the bias is Re sum c_n exp(i n theta), in kT
    filled, building = np.zeros(BIASED), min(frames // 5, 5000)
    angles, log_weights = [], []
    for frame in range(frames):
        integrator.step(STEPS_PER_FRAME)
        positions = context.getState(positions=True).getPositions(asNumpy=True) / unit.nanometer
        theta = mdtraj.compute_dihedrals(mdtraj.Trajectory(positions, None), quartets, False)[0]
        waves = np.exp(1j * ORDERS * theta[:BIASED, None])
        height = (series * waves).real.sum(1)
        if frame >= building:
            angles.append(np.degrees(theta))
            log_weights.append(height.sum())
            continue
        damping = np.exp(-(height + filled) / BIAS_TEMPERATURE)
        series += damping[:, None] * hill * waves.conj()
        filled += damping * HILL_HEIGHT * HILL_WIDTH / np.sqrt(2 * np.pi)
        for row, (term, c) in enumerate(zip(terms, series.ravel(), strict=True)):
            bias.setTorsionParameters(row, *term, -np.angle(c), kt * abs(c))
        bias.updateParametersInContext(context)
    weights = np.exp(np.array(log_weights) - max(log_weights))
    return dict(zip(TORSIONS, np.transpose(angles), strict=True)), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanoseconds", type=float, default=20.0)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    spec = YAML(typ="safe").load(FOLDER / "system.yaml")
    angles, weights = simulate(spec, arguments.nanoseconds, arguments.seed)
    totals = np.array([block.sum() for block in np.array_split(weights, BLOCKS)])
    for state, intervals in spec["states"].items():
        tests = [(angles[n] - low) % 360 < high - low for n, (low, high) in intervals.items()]
        inside = np.all(tests, 0)
        sums = np.array([block.sum() for block in np.array_split(weights * inside, BLOCKS)])
        share = sums.sum() / totals.sum()
        error = (sums - share * totals).std(ddof=1) * np.sqrt(BLOCKS) / totals.sum()
        print(f"  population.{state}: [{share:.4f}, {error:.4f}]")


if __name__ == "__main__":
    main()
