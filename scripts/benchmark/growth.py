"""Time and peak memory at a usual size and at ten times that, with start-up included."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..build_peptides import build
from .timing import Cost, Row, command_run, python

FORCES_SCRIPT = """
import sys, torch, fieldflow as ff
force_field = ["amber96.xml", "implicit/obc1.xml"]
molecule = ff.Molecule(structure=sys.argv[1], force_field=force_field, temperature=300)
positions = torch.tensor(molecule.model.positions).float().repeat(1024, 1, 1).requires_grad_()
molecule.energy(positions).sum().backward()
"""


def _lattice(side: int = 14, walkers: int = 64, chains: int = 0) -> Cost:
    sample = f"methods: local_mcmc, draws: {100 * chains}, local_mcmc: {{chains: {chains}}}"
    changes = (
        f"system={{kind: phi4, shape: [{side}, {side}], convention: albergo, m2: -4, lambda: 5}}",
        "reference={}",
        f"train={{steps: 20, walkers: {walkers}}}",
        f"sample={{{sample if chains else 'methods: neural_is, draws: 5000'}}}",
    )
    with command_run("lattice_14x14", *changes) as (_, cost):
        return cost


def _peptide(atoms: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        build(["ALA"] * (atoms // 10 - 1), path := Path(folder, "peptide.pdb"))
        return python("-c", FORCES_SCRIPT, path)


CASES: dict[str, tuple[Callable[[int], Cost], int, int]] = {
    "20 steps and 5000 draws, on a side of": (lambda side: _lattice(side=side), 14, 44),
    "the same on 14x14, with walkers:": (lambda count: _lattice(walkers=count), 64, 640),
    "100 cluster draws on 14x14, with chains:": (lambda count: _lattice(chains=count), 256, 2560),
    "loading a peptide and 1024 forces, with atoms:": (_peptide, 22, 222),
}


def tenfold() -> Iterator[Row]:
    for case, (measure, *sizes) in CASES.items():
        costs = [
            f"{cost.seconds:.0f} s and {cost.megabytes:,.0f} MB" for cost in map(measure, sizes)
        ]
        yield Row(f"Growth: {case} {sizes[0]}, then {sizes[1]}", ", then ".join(costs))
