"""The files that a finished run derives from its samples."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.archives import replacing, stopping_on_failure
from fieldflow.pipeline.config import Config, TrajectoryConfig


def write_products(folder: Path, config: Config, samples: Mapping[str, Samples]) -> None:
    for method, drawn in samples.items():
        for names in config.system.surfaces:
            name = re.sub(r"[^\w-]", "_", "-".join(names))
            _write_surface(folder / "surfaces" / method / f"{name}.csv", drawn, names)
    passed = [drawn for drawn in samples.values() if drawn.fault is None]
    if config.trajectory and passed:
        _write_trajectory(folder, passed[0], config.trajectory)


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
