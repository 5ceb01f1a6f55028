"""The run folder. Nothing that exists is ever overwritten."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from fieldflow.core.errors import InputError
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.results import Results

CONFIG, FLOW, RESULTS = "config.yaml", "flow.safetensors", "results.json"


def unused_folder(name: str) -> Path:
    """runs/NAME, or the first of runs/NAME-2, runs/NAME-3, ... that does not exist."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def claim(folder: Path, config: Config) -> None:
    """Take a new or empty folder by writing the config. Of two runs, only one can create it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        with (folder / CONFIG).open("x", encoding="utf-8") as file:
            YAML().dump(config.resolved(), file)
    except FileExistsError:
        raise InputError(
            f"{folder}: already exists, and a run never overwrites. Choose another with --out"
        ) from None
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}") from None


def write_surfaces(folder: Path, method: str, samples: Samples) -> None:
    """One CSV file for each of the system's profiles and surfaces."""
    for names in samples.system.surfaces:
        surface = samples.surface(*names)
        columns = [*np.meshgrid(*surface.centres, indexing="ij"), surface.value, surface.error]
        path = folder / "surfaces" / method / (re.sub(r"[^\w-]", "_", "-".join(names)) + ".csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        header = ",".join([*names, "free_energy_kt", "error"])
        table = np.stack([column.ravel() for column in columns], 1)
        np.savetxt(path, table, "%.5g", ",", header=header, comments="")


def write_results(results: Results) -> None:
    partial = results.folder / f"{RESULTS}.partial"
    text = json.dumps(results.as_json(), indent=2, allow_nan=False)
    partial.write_text(text + "\n", encoding="utf-8")
    partial.replace(results.folder / RESULTS)
