"""Run a list of molecules with default settings, and check their conformers in three ways.

Mirror images must have equal weights. A second run, from the embedding that is least like the
first one's start, must give the same weights. The minima that RDKit finds within 3 kT of its
lowest must be among the conformers. Runs go on from whatever is already in the folder.
"""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers, rdMolAlign

import fieldflow as ff

KT = 0.59616  # kcal/mol at 300 K
EMBEDDINGS, WINDOW = 200, 3 * KT
SAME_MINIMUM, SAME_CONFORMER = 0.05, 0.5  # angstroms, over heavy atoms and polar hydrogens
MAJOR, LARGEST_DEVIATION = 0.01, 4.0


@dataclass
class Conformer:
    shape: Chem.Mol
    name: str
    population: ff.Estimate
    mirror_image: str


def skeleton(molecule: Chem.Mol, conformer: int = -1) -> Chem.Mol:
    """Without the hydrogens on carbon, whose labels would make matching slow."""
    edited = Chem.RWMol(Chem.Mol(molecule, confId=conformer))
    for _, atom in sorted(
        edited.GetSubstructMatches(Chem.MolFromSmarts("[#6][#1]")), key=lambda pair: -pair[1]
    ):
        edited.RemoveAtom(atom)
    return edited.GetMol()


def distance(first: Chem.Mol, second: Chem.Mol) -> float:
    return rdMolAlign.GetBestRMS(Chem.Mol(first), second)


def rdkit_minima(smiles: str) -> list[tuple[float, Chem.Mol, Chem.Mol]]:
    """The distinct ones, lowest first, each with its energy and its skeleton."""
    molecule, settings = Chem.AddHs(Chem.MolFromSmiles(smiles)), rdDistGeom.ETKDGv3()
    settings.randomSeed = 7
    rdDistGeom.EmbedMultipleConfs(molecule, EMBEDDINGS, settings)
    typed = Chem.Mol(molecule)
    ends = rdForceFieldHelpers.MMFFOptimizeMoleculeConfs(typed, 1, 5000, "MMFF94s")
    minima: list[tuple[float, Chem.Mol, Chem.Mol]] = []
    for energy, index in sorted((energy, index) for index, (_, energy) in enumerate(ends)):
        molecule.GetConformer(index).SetPositions(typed.GetConformer(index).GetPositions())
        shape = skeleton(molecule, index)
        rivals = (other for known, _, other in minima if energy - known < 0.02)
        if all(distance(shape, other) > SAME_MINIMUM for other in rivals):
            minima.append((energy, Chem.Mol(molecule, confId=index), shape))
    return minima


def conformers(results: ff.Results) -> list[Conformer]:
    records = Chem.SDMolSupplier(results.folder / "conformers.sdf", removeHs=False)
    return [
        Conformer(
            skeleton(record),
            name := record.GetProp("conformer"),
            results.estimates[f"population.{name}"],
            record.GetProp("mirror_image"),
        )
        for record in records
    ]


def deviation(first: Conformer, second: Conformer) -> float:
    return abs(first.population.deviation(second.population.value, second.population.error))


def between_mirrors(found: list[Conformer]) -> list[float]:
    named = {conformer.name: conformer for conformer in found}
    major = [one for one in found if one.population.value > MAJOR]
    others = (one for one in major if one.mirror_image in named and one.mirror_image != one.name)
    return [deviation(one, named[one.mirror_image]) for one in others]


def between_runs(first: list[Conformer], second: list[Conformer]) -> list[float]:
    """A major conformer that the other run lacks is infinitely far off."""
    deviations = []
    for one in (one for one in first if one.population.value > MAJOR):
        other = min(second, key=lambda other: distance(one.shape, other.shape))
        is_same = distance(one.shape, other.shape) < SAME_CONFORMER
        deviations.append(deviation(one, other) if is_same else math.inf)
    return deviations


def against_rdkit(found: list[Conformer], minima: list) -> tuple[int, int, float]:
    """How many low minima were found, of how many, and the weight that their energies misplace."""
    low = [(energy, shape) for energy, _, shape in minima if energy < minima[0][0] + WINDOW]
    weights, hits = np.zeros(len(found)), 0
    for energy, shape in low:
        distances = [distance(shape, conformer.shape) for conformer in found]
        hits += min(distances) < SAME_CONFORMER
        weights[np.argmin(distances)] += math.exp((minima[0][0] - energy) / KT)
    sampled = [conformer.population.value for conformer in found]
    return hits, len(low), abs(weights / weights.sum() - sampled).sum() / 2


def library(folder: Path, structure: Path, seed: int) -> dict[str, ff.Results]:
    config = folder.with_suffix(".yaml")
    system = f"{{kind: molecule, structure: '{structure.resolve()}', temperature: 300}}"
    config.write_text(f"system: {system}\nseed: {seed}\n")
    table = ff.resume(folder, quiet=True) if folder.exists() else ff.run(config, folder, quiet=True)
    return {values["name"]: results for values, results in table.points}


def write_other_starts(path: Path, listed: dict[str, str], minima: dict[str, list]) -> None:
    with Chem.SDWriter(path) as writer:
        for name, smiles in listed.items():
            start = skeleton(ff.Molecule(smiles=smiles, temperature=300).model.chemistry)
            _, farthest, _ = max(minima[name], key=lambda minimum: distance(start, minimum[2]))
            farthest.SetProp("_Name", name)
            writer.write(farthest)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smiles", type=Path, default=Path(__file__).with_name("drugs.smi"))
    parser.add_argument("--out", type=Path, default=Path("runs/conformer_check"))
    arguments = parser.parse_args()
    listed = {
        name: text for text, name in map(str.split, arguments.smiles.read_text().splitlines())
    }
    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    first = library(out / "first", arguments.smiles, seed=0)
    minima = {name: rdkit_minima(smiles) for name, smiles in listed.items()}
    write_other_starts(out / "starts.sdf", listed, minima)
    second = library(out / "second", out / "starts.sdf", seed=1000)

    print("| Molecule | Seconds | Conformers | Mirrors | Two starts | RDKit's found | Misplaced |")
    print("|---|---|---|---|---|---|---|")
    times, gaps, counts = [], [], np.zeros(2, int)
    for name in listed:
        if name not in first or not first[name].complete:
            print(f"| {name} | | withheld | | | | |")
            continue
        found, other = conformers(first[name]), second.get(name)
        times.append(
            sum(attempt["seconds"] for attempt in ff.load_run(first[name].folder).attempts)
        )
        mirrors = between_mirrors(found)
        starts = between_runs(found, conformers(other)) if other and other.complete else []
        *own, misplaced = against_rdkit(found, minima[name])
        gaps, counts = gaps + mirrors + starts, counts + own
        worst = " | ".join(f"{max(each):.1f}" if each else "" for each in (mirrors, starts))
        cells = f"{times[-1]:.0f} | {len(found)} | {worst} | {own[0]} of {own[1]} | {misplaced:.2f}"
        print(f"| {name} | {cells} |")
    again = sum(results.complete for results in second.values())
    print(f"\nAnswered: {len(times)} of {len(listed)}, in a median of {median(times):.0f} s.")
    print(f"Answered from the second start: {again}.")
    print(f"{len(gaps)} comparisons: {np.mean(np.less(gaps, 2)):.0%} within two errors.")
    print(f"RDKit's minima: {counts[0]} of {counts[1]} found.")
    return int(max(gaps) > LARGEST_DEVIATION)


if __name__ == "__main__":
    sys.exit(main())
