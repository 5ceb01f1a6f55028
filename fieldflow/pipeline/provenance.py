"""What a run folder records of its inputs, so that it can move and cannot change its physics."""

import hashlib
import io
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML

from fieldflow import registry
from fieldflow.core.errors import InputError, Stopped
from fieldflow.core.ranks import Ranks
from fieldflow.pipeline.archives import replacing, write_text
from fieldflow.pipeline.checkpoints import checkpoint_files
from fieldflow.pipeline.config import METHODS, PRODUCTS, Config
from fieldflow.pipeline.folder import CONFIG, FLOW, RECORD, RESULTS, RunFolder
from fieldflow.pipeline.loading import config_from
from fieldflow.pipeline.yaml_files import read_mapping

PACKAGES = ("fieldflow", "torch", "numpy", "scipy", "arviz-stats")
ALWAYS_FIXED = ("system", "seed", "precision", "flow", "fit", "retrain", "scan", "paired")


def store_config(folder: RunFolder, config: Config) -> None:
    """Write the config beside copies of the files that it names."""
    copies, files = {}, config.input_files()
    if files:  # they keep their places relative to each other, for the sake of includes
        root = os.path.commonpath([file.parent for file in files])
        copies = {file: Path("inputs", file.relative_to(root)) for file in files}
    if config.flow:
        copies[config.flow] = Path("inputs", "starting_flow.safetensors")
    for source, copy in copies.items():
        with replacing(folder.path / copy) as partial:
            shutil.copyfile(source, partial)
    digests = {copy.as_posix(): _digest(folder.path / copy) for copy in copies.values()}
    _write(folder, _portable(config, copies), {"inputs": digests})


def begin_folder(folder: RunFolder, config: Config) -> None:
    """Store the config in an empty folder. If that fails, leave it empty for another try."""
    try:
        store_config(folder, config)
    except Stopped:
        shutil.rmtree(folder.path / "inputs", ignore_errors=True)
        with suppress(OSError):
            (folder.path / CONFIG).unlink()
        raise


def update_config(folder: RunFolder, config: Config) -> None:
    """Accept the config of a resumed run, unless it differs in what the stored work rests on."""
    record, home = folder.read(RECORD), folder.path.resolve()
    for name, digest in record.get("inputs", {}).items():
        if not (home / name).is_file() or _digest(home / name) != digest:
            raise InputError(
                f"{folder.path / name}: has changed since the run began, and a run cannot change "
                "its physics. Restore the file, or start a new run"
            )
    files = [*config.input_files(), *filter(None, [config.flow])]
    inside = {file: file.relative_to(home) for file in files if file.is_relative_to(home)}
    now, before = _portable(config, inside), record.get("config") or read_mapping(home / CONFIG)
    if json.dumps(now) != json.dumps(before, default=str):
        # Validating fills in the defaults that an earlier release did not write.
        before = _portable(config_from(before, home / CONFIG), inside)
        fixed = tuple(f"{key}." for key in _fixed_keys(folder))
        for key, old, new in _differences(before, now):
            if f"{key}.".startswith(fixed):
                raise InputError(
                    f"{key}: is {new}, but the run was made with {old}, and its stored work rests "
                    f"on that. Start a new run, which can reuse this one's {FLOW} as its flow"
                )
    if record:
        _write(folder, now, record)
    else:  # release 0.1.0 stored neither inputs nor draws
        folder.set_aside(RESULTS, "surfaces", *(f"{key}.*" for key in PRODUCTS))
        store_config(folder, config)


def begin_attempt(
    folder: RunFolder, config: Config, device: torch.device, ranks: Ranks
) -> Callable[..., None]:
    """Record the versions and the hardware. Returns a function that records how it ended."""
    on_gpu = device.type == "cuda"
    packages = [*PACKAGES, *registry.domain_of(config.system.kind).libraries]
    attempt = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": config.seed,
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
        "hardware": {
            "platform": platform.platform(),
            "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
            "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
            "threads": torch.get_num_threads(),
            "ranks": ranks.size,
        },
    }
    record = folder.read(RECORD)
    record.setdefault("attempts", []).append(attempt)

    def note(**outcome: Any) -> None:
        attempt.update(outcome)
        folder.write(RECORD, record)

    note()
    return note


def _fixed_keys(folder: RunFolder) -> Iterator[str]:
    yield from ALWAYS_FIXED
    scanning = (folder.path / "points").exists()
    for key, product in PRODUCTS.items():
        if product.has_stage and (scanning or any(checkpoint_files(folder.path, key))):
            yield key
    if scanning or any((folder.path / name).exists() for name in (FLOW, "samples")):
        yield "train"
    elif any(folder.path.glob("checkpoints/train*")):
        yield "train.walkers"
    for method in METHODS:
        if scanning or any(checkpoint_files(folder.path, method)):
            yield from (f"sample.{method}", "sample.configurations")


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The order of the states counts too: free energies are measured from the first."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
        if key in ("system.states", "scan") and list(old) != list(new):
            yield key, list(old), list(new)
    elif old != new:
        yield key, old, new


def _portable(config: Config, places: dict[Path, Path]) -> dict[str, Any]:
    """The resolved config, naming each of these files by its place in the run folder."""
    names = {str(source): place.as_posix() for source, place in places.items()}

    def renamed(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: renamed(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(renamed, node))
        file, colon, name = node.rpartition(":") if isinstance(node, str) else ("", "", "")
        return names[file] + colon + name if file in names else names.get(node, node)

    return renamed(config.resolved())


def _write(folder: RunFolder, content: dict[str, Any], record: dict[str, Any]) -> None:
    YAML().dump(content, text := io.StringIO())
    write_text(folder.path / CONFIG, text.getvalue())
    folder.write(RECORD, record | {"config": content})


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
