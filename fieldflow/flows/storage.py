"""Flows in safetensors files. A file lists its own layers, and loading it executes no code."""

import copy
import json
import zlib
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from fieldflow import registry
from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow, TrainingRecord
from fieldflow.core.runtime import resolve_device
from fieldflow.flows.foreign import as_flow

FORMAT = 1
OWN, REPLICAS = "own", "replicas/"

# Stored files use these names: a part that changes its meaning needs a new one.
GENERAL_PARTS = {
    "affine_couplings": "fieldflow.flows.generic:AffineCouplings",
    "marginals": "fieldflow.flows.generic:Marginals",
    "mixture": "fieldflow.flows.generic:Mixture",
    "product": "fieldflow.flows.generic:Product",
    "rescale": "fieldflow.flows.affine:Rescale",
    "standard_normal": "fieldflow.flows.normal:StandardNormal",
    "torus": "fieldflow.flows.generic:Torus",
    "two_sided_normal": "fieldflow.flows.normal:TwoSidedNormal",
    "whitening": "fieldflow.flows.affine:Whitening",
}


def known_parts() -> dict[str, str]:
    """The address of each class that a file may name."""
    return GENERAL_PARTS | registry.entries("layers")


def save_flow(flow: Flow, path: str | PathLike[str]) -> None:
    """The user's own layers are stored as weights alone, and `load_flow` then needs a `model`."""
    names = {address: name for name, address in known_parts().items()}
    parts = [
        [names.get(f"{part.__module__}:{type(part).__name__}", OWN), getattr(part, "arguments", {})]
        for part in (flow.base, *flow.bijection.layers)
    ]
    tensors = flow.state_dict() | {REPLICAS + name: t for name, t in flow.replicas.items()}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {
        "format": FORMAT,
        "parts": parts,
        "record": asdict(flow.record) if flow.record else None,
        "checksum": _checksum(tensors),
    }
    Path(path).write_bytes(save(tensors, metadata={"fieldflow": json.dumps(header)}))


def load_flow(
    path: str | PathLike[str], device: str = "cpu", model: nn.Module | None = None
) -> Flow:
    """`model` is an untrained one of the same design, for a flow with layers of the user's own."""
    header, tensors = _read(path)
    if all(name != OWN for name, _ in header["parts"]):
        with torch.random.fork_rng(devices=[]):
            known = known_parts()
            base, *layers = (resolve_name(known[name])(**given) for name, given in header["parts"])
        flow = Flow(base, layers)
    elif model is None:
        raise InputError(
            f"{path}: holds the weights of a flow of your own, but none of its code. Give the "
            "untrained model too: load_flow(path, model=...), or system.flow in a config"
        )
    else:
        flow = copy.deepcopy(as_flow(model))
    replicas = [name for name in tensors if name.startswith(REPLICAS)]
    flow.replicas = {name.removeprefix(REPLICAS): tensors.pop(name) for name in replicas}
    dtype = next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    try:
        flow.to(resolve_device(device), dtype).load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{path}: its weights do not fit the model: {error}") from None
    flow.record, flow.verified = _record(header), True
    return flow


def load_record(path: str | PathLike[str]) -> TrainingRecord | None:
    return _record(_read(path)[0])


def _record(header: dict[str, Any]) -> TrainingRecord | None:
    return TrainingRecord(**header["record"]) if header["record"] else None


def _read(path: str | PathLike[str]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})["fieldflow"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as a flow: {error}") from None
    except KeyError:
        raise InputError(f"{path}: holds tensors, but not a flow saved by fieldflow") from None
    if header["format"] > FORMAT or {name for name, _ in header["parts"]} - {*known_parts(), OWN}:
        raise InputError(f"{path}: was written by a later release. Upgrade fieldflow to open it")
    if header.get("checksum", checksum := _checksum(tensors)) != checksum:
        raise InputError(f"{path}: is damaged, for its weights fail their checksum")
    return header, tensors


def fingerprint(flow: Flow) -> int:
    """Equal for flows with the same weights."""
    return _checksum({name: tensor.cpu() for name, tensor in flow.state_dict().items()})


def _checksum(tensors: dict[str, torch.Tensor]) -> int:
    return zlib.crc32(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors)))
