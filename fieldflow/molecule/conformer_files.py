"""conformers.csv, and a structure for each of its rows."""

import csv
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mdtraj
import numpy as np
import torch
from rdkit import Chem

from fieldflow.core.basins import NOWHERE, Basins
from fieldflow.core.estimate import Estimate
from fieldflow.core.observables import population
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.observables import KJ_PER_KCAL
from fieldflow.molecule.rings import measure
from fieldflow.molecule.scope import Model
from fieldflow.molecule.structures import pdb_text
from fieldflow.pipeline.archives import write_text


def write_conformers(
    model: Model,
    mechanics: Mechanics,
    mirror: list[int] | None,
    folder: Path,
    basins: Basins,
    listed: list[int],
    estimate: Callable[[str], Estimate],
) -> None:
    frames = basins.configurations[listed]
    positions = mechanics.from_listed(torch.from_numpy(frames))
    energies = mechanics.energy(positions) / KJ_PER_KCAL
    names = {basin: f"conformer_{number}" for number, basin in enumerate(listed, 1)}
    images = [NOWHERE] * len(listed)
    if mirror:
        dihedrals = list(mechanics.shape_dihedrals.values())
        images = basins.at(measure(-positions[mirror], dihedrals).T).tolist()
    rows = [
        {"conformer": name}
        | _estimates(name, estimate, mechanics.kt / KJ_PER_KCAL)
        | {"minimum_kcal_mol": f"{energy - energies[0]:z.4f}", "mirror_image": names.get(image, "")}
        for name, energy, image in zip(names.values(), energies, images, strict=True)
    ]
    table = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    table.writeheader()
    table.writerows(rows)
    write_text(folder / "conformers.csv", text.getvalue())

    frames = superposed(frames)
    if model.chemistry:
        write_text(folder / "conformers.sdf", _sdf_text(model.chemistry, frames, rows))
    else:
        write_text(folder / "conformers.pdb", pdb_text(model.listing.topology, frames))


def superposed(frames: np.ndarray) -> np.ndarray:
    trajectory = mdtraj.Trajectory(frames - frames[0].mean(0), None)
    return trajectory.superpose(trajectory[0]).xyz


def _estimates(name: str, estimate: Callable[[str], Estimate], kt: float) -> dict[str, str]:
    """A withheld one leaves its cells empty. Differences are from the first conformer."""

    def difference(kind: str) -> Estimate:
        return Estimate(0.0, 0.0) if name == "conformer_1" else estimate(f"{kind}.{name}")

    found = {"population": estimate(population(name)), "delta_f": difference("delta_f")}
    found["delta_f_kcal_mol"] = found["delta_f"].scaled(kt)
    found |= {kind: difference(kind) for kind in ("delta_h_kcal_mol", "t_delta_s_kcal_mol")}
    return {
        key: "" if number is None else f"{number:.6g}"
        for kind, one in found.items()
        for key, number in {kind: one.value, f"{kind}_error": one.error}.items()
    }


def _sdf_text(molecule: Chem.Mol, frames: np.ndarray, rows: list[dict[str, Any]]) -> str:
    with Chem.SDWriter(text := io.StringIO()) as writer:
        for frame, row in zip(frames, rows, strict=True):
            placed = Chem.Mol(molecule)
            for key in placed.GetPropNames():  # those of the input file are about another geometry
                placed.ClearProp(key)
            placed.GetConformer().SetPositions(10 * frame.astype(float))
            placed.SetProp("_Name", row["conformer"])
            for key, cell in row.items():
                placed.SetProp(key, cell)
            writer.write(placed)
    return text.getvalue()
