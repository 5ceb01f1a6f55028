"""Each stage's latest two checkpoints."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fieldflow.pipeline.archives import Archive, Damaged, write_archive


class Checkpoint(NamedTuple):
    progress: float
    device: str
    snapshots: list[Any]
    """One for each rank."""

    @property
    def recorder(self) -> dict[str, Any]:
        return self.snapshots[0].get("recorder", {})

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """Those of the flow or the preconditioner, or else a typical point if it holds one."""
        job = self.snapshots[0].get("trainer", self.snapshots[0])
        point = {"centre": job["centre"]} if "centre" in job else {}
        arrays = job.get("flow") or job.get("preconditioner") or point
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def write_checkpoint(folder: Path, stage: str, checkpoint: Checkpoint) -> None:
    """The tree is JSON, in which each array is replaced by the name of its member."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        arrays[name := f"array_{len(arrays)}"] = array
        return {"$array": name}

    tree = json.dumps(checkpoint._asdict(), default=set_aside)
    latest, previous = _paths(folder, stage)
    write_archive(latest, arrays | {"tree": np.array(tree.encode())}, backup=previous)


def read_checkpoint(path: Path) -> Checkpoint:
    archive = Archive(path)
    archive.verify()

    def put_back(node: dict[str, Any]) -> Any:
        return archive[node["$array"]] if "$array" in node else node

    try:
        return Checkpoint(**json.loads(archive["tree"].item(), object_hook=put_back))
    except KeyError as error:
        raise Damaged(f"{path} is damaged ({error})") from None


def checkpoint_files(folder: Path, stage: str) -> Iterator[Path]:
    """Those that exist, the latest first."""
    return filter(Path.exists, _paths(folder, stage))


def _paths(folder: Path, stage: str) -> tuple[Path, Path]:
    return folder / f"checkpoints/{stage}.npz", folder / f"checkpoints/{stage}.previous.npz"
