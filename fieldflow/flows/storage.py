"""Flows in safetensors files. A file lists its own layers, and loading it executes no code."""

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow, TrainingRecord
from fieldflow.core.runtime import resolve_device
from fieldflow.flows.affine import Profile, Rescale, Spread
from fieldflow.flows.band import Band, CoupledBand
from fieldflow.flows.basis import Basis
from fieldflow.flows.coupling import CheckerboardCoupling, DenseCoupling
from fieldflow.flows.normal import TwoSidedNormal
from fieldflow.flows.torsions import Torsions
from fieldflow.flows.vibrations import Vibrations, Whitening
from fieldflow.flows.zero_mode import ZeroMode

FORMAT = 1

# Stored files use these names: a part that changes its meaning needs a new one.
PARTS: dict[str, Any] = {
    "band": Band,
    "basis": Basis,
    "checkerboard_coupling": CheckerboardCoupling,
    "coupled_band": CoupledBand,
    "dense_coupling": DenseCoupling,
    "profile": Profile,
    "rescale": Rescale,
    "spread": Spread,
    "torsions": Torsions,
    "two_sided_normal": TwoSidedNormal,
    "vibrations": Vibrations,
    "whitening": Whitening,
    "zero_mode": ZeroMode,
}


def save_flow(flow: Flow, path: str | PathLike[str]) -> None:
    names = {kind: name for name, kind in PARTS.items()}
    parts = [flow.base, *flow.bijection.layers]
    for part in parts:
        if type(part) not in names:
            raise InputError(f"{type(part).__name__} is not a layer that fieldflow can store")
    header = {
        "format": FORMAT,
        "parts": [[names[type(part)], part.arguments] for part in parts],
        "record": asdict(flow.record) if flow.record else None,
    }
    tensors = {name: tensor.contiguous() for name, tensor in flow.state_dict().items()}
    Path(path).write_bytes(save(tensors, metadata={"fieldflow": json.dumps(header)}))


def load_flow(path: str | PathLike[str], device: str = "cpu") -> Flow:
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})["fieldflow"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read as a flow: {error}") from None
    except KeyError:
        raise InputError(f"{path}: holds tensors, but not a flow saved by fieldflow") from None
    if header["format"] > FORMAT or any(name not in PARTS for name, _ in header["parts"]):
        raise InputError(f"{path}: was written by a later release. Upgrade fieldflow to open it")
    with torch.random.fork_rng(devices=[]):
        base, *layers = (PARTS[name](**arguments) for name, arguments in header["parts"])
    dtype = next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    flow = Flow(base, layers).to(resolve_device(device), dtype)
    flow.load_state_dict(tensors)
    flow.record = TrainingRecord(**header["record"]) if header["record"] else None
    return flow
