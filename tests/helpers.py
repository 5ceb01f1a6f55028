import functools
import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML

import fieldflow as ff
from fieldflow.core.target import pullback
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.hmc import HMC
from fieldflow.training.rare_states import RareStates
from fieldflow.training.trainer import Trainer

ROOT = Path(__file__).parent.parent


def slow(*values):
    """A case that `make test` leaves to `make validate`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def reference(name):
    return YAML(typ="safe").load(ROOT / "systems" / name / "reference.yaml")["values"]


@functools.cache
def catalogue(name):
    config = ROOT / "configs" / "quickstart.yaml"
    return ff.load_config(config, [f"system=../systems/{name}/system.yaml"]).system


def assert_agrees(estimate, value, error=0.0, *, within):
    """The estimate is published, at most four errors off, and its error is below `within`."""
    assert estimate.reason is None, estimate.reason
    assert abs(estimate.deviation(value, error)) < 4, f"{estimate} against {value}"
    assert 0 < estimate.error < within, f"{estimate} is less precise than {within}"


def seeded(seed=0, device="cpu"):
    return torch.Generator("cpu" if device == "meta" else device).manual_seed(seed)


def starts(system, count, seed=0):
    return system.system.explorer.starting_points(system.log_prob, count, seeded(seed))


def random_flow(system, spread=0.2, seed=0):
    """The system's flow in float64, with every trainable weight moved at random."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        flow = system.system.recipe.build(starts(system, 512, seed)).double()
        for weight in flow.parameters():
            if weight.requires_grad:
                weight.data += spread * torch.randn_like(weight)
    return flow


def trainer_for(system, device="cpu", **options):
    flow = random_flow(system, spread=0.02).to(device, torch.float32)
    walkers = starts(system, 16).to(device, torch.float32)
    preconditioner = system.system.kernels.preconditioner().to(walkers)
    moves = PulledBack(HMC(pullback(system.log_prob, preconditioner)), preconditioner)
    rare_states, generator = RareStates(system.system, walkers, 1), seeded(device=device)
    return Trainer(system.system, flow, walkers, moves, rare_states, generator, **options)


def free_field(shape, m2, h=0.0):
    """Closed forms for the standard convention with lambda = 0."""
    momenta = np.meshgrid(*(2 * np.pi * np.arange(side) / side for side in shape))
    precision = m2 + sum(2 - 2 * np.cos(k) for k in momenta)
    volume = precision.size
    return {
        "log_z": 0.5 * np.log(2 * np.pi / precision).sum() + volume * h**2 / (2 * m2),
        "magnetization": h / m2,
        "magnetization_squared": 1 / (volume * m2) + (h / m2) ** 2,
        "action_density": 0.5 - h**2 / (2 * m2),
    }


def started(arguments, file):
    """A child process, once it has written a new version of that file."""
    stamp = lambda: file.stat().st_mtime_ns if file.exists() else None  # noqa: E731
    before, deadline = stamp(), time.monotonic() + 200
    child = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    while stamp() in (before, None):
        assert child.poll() is None, child.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return child


def numbers(folder):
    """results.json without its timings."""
    text = (folder / "results.json").read_text()
    return json.loads(
        text,
        object_hook=lambda o: {k: v for k, v in o.items() if not k.endswith(("seconds", "advice"))},
    )
