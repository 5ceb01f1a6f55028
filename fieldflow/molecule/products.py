"""The files that a run on a molecule writes. Every config loads this, so it imports little."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fieldflow.core.options import Count
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.archives import stopping_on_failure
from fieldflow.pipeline.products import Product, write_csv

KEPT_PER_FRAME = 20  # so that resampled frames seldom repeat


class Trajectory(Product):
    format: Literal["dcd", "xtc", "pdb"] = "dcd"
    frames: Count = 1000
    resample: bool = True

    @property
    def configurations(self) -> int:
        return KEPT_PER_FRAME * self.frames

    def write(self, folder: Path, samples: Mapping[str, Samples], job: None) -> None:
        from fieldflow.molecule.trajectory import write_trajectory

        if not (passed := [drawn for drawn in samples.values() if drawn.fault is None]):
            return
        name = f"trajectory.{self.format}"
        with stopping_on_failure(folder / name), tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_trajectory(passed[0], Path(scratch, name), self.frames, self.resample)
            (folder / "trajectory.weights.txt").unlink(missing_ok=True)
            for file in Path(scratch).iterdir():
                file.replace(folder / file.name)


def write_files(folder: Path, samples: Mapping[str, Samples]) -> None:
    from fieldflow.molecule.thermodynamics import write_temperatures

    write_temperatures(folder, samples)
    for method, drawn in samples.items():
        molecule: Any = drawn.system.definition
        for names in molecule.surfaces:
            name = re.sub(r"[^\w-]", "_", "-".join(names))
            _write_surface(folder / "surfaces" / method / f"{name}.csv", drawn, names)


def _write_surface(path: Path, samples: Samples, names: tuple[str, ...]) -> None:
    if samples.fault:
        path.unlink(missing_ok=True)  # fewer draws may have passed before
        return
    surface = samples.surface(*names)
    axes = dict(zip(names, np.meshgrid(*surface.centres, indexing="ij"), strict=True))
    write_csv(path, axes | {"free_energy_kt": surface.value, "error": surface.error}, digits=5)
