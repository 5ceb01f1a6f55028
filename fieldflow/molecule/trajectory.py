"""Trajectory files, written by MDTraj and OpenMM."""

from os import PathLike
from pathlib import Path

import mdtraj
import numpy as np

from fieldflow.core.errors import InputError
from fieldflow.estimation.samples import Samples
from fieldflow.molecule.definition import Molecule
from fieldflow.molecule.structures import pdb_text

FORMATS = (".dcd", ".xtc", ".pdb")


def write_trajectory(
    samples: Samples, path: str | PathLike[str], frames: int = 1000, resample: bool = True
) -> None:
    """Write kept configurations as DCD, XTC or PDB, superposed on the given structure.

    Resampled frames all count alike. Otherwise frames are spread evenly over the draws, and their
    weights go to NAME.weights.txt. NAME.topology.pdb holds the atoms for a viewer.
    """
    path, molecule = Path(path), samples.system.definition
    if not isinstance(molecule, Molecule):
        raise InputError("only molecules have a trajectory")
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: should end in one of {', '.join(FORMATS)}")
    if samples.fault:
        raise InputError(f"these samples failed their checks: {samples.fault}")
    topology_file, weights_file = map(path.with_suffix, (".topology.pdb", ".weights.txt"))
    for file in (path, topology_file, weights_file):
        if file.exists():
            raise InputError(f"{file}: already exists. Choose another name")

    kept = samples.kept
    frames, weights, positions = min(frames, kept.draws), kept.weights.ravel(), kept.configurations
    assert positions is not None
    chosen = kept.resampled(frames) if resample else np.arange(frames) * kept.draws // frames
    listed, order = molecule.model.listing
    topology = mdtraj.Topology.from_openmm(listed)
    given = mdtraj.Trajectory(molecule.model.positions[order], topology)
    trajectory = mdtraj.Trajectory(positions.flatten(0, 1)[chosen].numpy(), topology)
    trajectory.superpose(given)
    if path.suffix.lower() == ".pdb":
        path.write_text(pdb_text(listed, trajectory.xyz))
    else:
        getattr(trajectory, f"save_{path.suffix.lower()[1:]}")(str(path))
    topology_file.write_text(pdb_text(listed, given.xyz))
    if not resample:
        np.savetxt(weights_file, weights[chosen] / weights[chosen].sum())
