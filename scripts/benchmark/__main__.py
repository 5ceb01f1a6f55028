"""Time fieldflow beside its peers, and print one Markdown table.

Run it on an idle machine, from the checkout. The usual parts take about an hour
on two cores. The long ones, which run only when they are named, take an hour and a half more.
"""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version

import torch

from . import drugs, growth, lattices, molecules, peptides, runs, theories
from .timing import Row, in_fresh_process, print_rows

Part = Callable[[], Iterator[Row]]

USUAL: list[Part] = [
    runs.start_up,
    lattices.chain_to_answer,
    lattices.long_chain,
    lattices.critical_lattice,
    lattices.untuned_lattice,
    lattices.local_steps,
    lattices.clusters,
    theories.own_actions,
    theories.walls,
    theories.vector_fields,
    theories.gauge_theory,
    theories.critical_point,
    molecules.energies,
    peptides.dynamics,
    molecules.dipeptide_to_answer,
    molecules.dipeptide_flow,
    molecules.untuned_molecule,
    drugs.conformers,
    runs.many_draws,
    runs.two_ranks,
    growth.tenfold,
]
LONG: list[Part] = [lattices.large_lattices, molecules.tetrapeptide, peptides.hexapeptide]
PACKAGES = ("fieldflow", "torch", "openmm", "rdkit", "normflows", "flowMC", "blackjax", "jax")


def main() -> int:
    parts = {part.__name__: part for part in USUAL + LONG}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=parts.get, help=", ".join(parts))
    if None in (chosen := parser.parse_args().parts):
        parser.error(f"the parts are {', '.join(parts)}")
    print(", ".join(f"{name} {version(name)}" for name in PACKAGES), end=". ")
    print(f"Threads: {torch.get_num_threads()}\n")
    print("| Case | fieldflow | Peer | Times faster |\n|---|---|---|---|", flush=True)
    failed = 0
    for part in chosen or USUAL:
        try:
            in_fresh_process(print_rows, part)
        except Exception:  # the parts that follow are still worth their time
            traceback.print_exc()
            failed += 1
    return failed


if __name__ == "__main__":
    sys.exit(main())
