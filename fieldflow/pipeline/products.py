"""The files that a finished run derives from its samples."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fieldflow.estimation.samples import Samples
from fieldflow.lattice.potential import Potential
from fieldflow.pipeline.archives import replacing, stopping_on_failure
from fieldflow.pipeline.config import Config, TrajectoryConfig

POTENTIAL = "effective_potential.csv"


def write_products(folder: Path, config: Config, samples: Mapping[str, Samples]) -> None:
    for method, drawn in samples.items():
        for names in config.system.surfaces:
            name = re.sub(r"[^\w-]", "_", "-".join(names))
            _write_surface(folder / "surfaces" / method / f"{name}.csv", drawn, names)
        for family in config.system.curves:
            write_csv(folder / "curves" / method / f"{family}.csv", curve(drawn, family))
    passed = [drawn for drawn in samples.values() if drawn.fault is None]
    if config.trajectory and passed:
        _write_trajectory(folder, passed[0], config.trajectory)


def write_potential(folder: Path, potential: Potential) -> None:
    columns = {"m": potential.m, "potential": potential.value, "error": potential.error}
    write_csv(folder / POTENTIAL, columns)


def curve(samples: Samples, family: str) -> dict[str, np.ndarray]:
    """The estimates FAMILY.N, with NaN for those that are withheld."""
    names = [name for name in samples.system.optional if name.startswith(f"{family}.")]
    estimates = [samples.estimate(name) for name in names]
    return {
        "index": np.array([int(name.rpartition(".")[2]) for name in names]),
        family: np.array([estimate.value for estimate in estimates], dtype=float),
        "error": np.array([estimate.error for estimate in estimates], dtype=float),
    }


def write_csv(path: Path, columns: Mapping[str, np.ndarray], digits: int = 8) -> None:
    table = np.stack([np.ravel(column) for column in columns.values()], 1)
    with replacing(path) as partial:
        header = ",".join(columns)
        np.savetxt(
            partial, table, f"%.{digits}g", ",", header=header, comments="", encoding="utf-8"
        )


def _write_surface(path: Path, samples: Samples, names: tuple[str, ...]) -> None:
    if samples.fault:
        path.unlink(missing_ok=True)  # fewer draws may have passed before
        return
    surface = samples.surface(*names)
    axes = dict(zip(names, np.meshgrid(*surface.centres, indexing="ij"), strict=True))
    write_csv(path, axes | {"free_energy_kt": surface.value, "error": surface.error}, digits=5)


def _write_trajectory(folder: Path, samples: Samples, options: TrajectoryConfig) -> None:
    from fieldflow.molecule.trajectory import write_trajectory

    name = f"trajectory.{options.format}"
    with stopping_on_failure(folder / name), tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_trajectory(samples, Path(scratch, name), options.frames, options.resample)
        (folder / "trajectory.weights.txt").unlink(missing_ok=True)
        for file in Path(scratch).iterdir():
            file.replace(folder / file.name)
