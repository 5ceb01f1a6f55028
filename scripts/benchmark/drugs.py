"""Small molecules from SMILES: the time to their conformers, beside OpenMM's replica exchange."""

from collections.abc import Iterator

import fieldflow as ff
from fieldflow.molecule.dynamics import Dynamics

from . import peer_openmm
from .timing import Row, command_run

COMMON, LADDER_DRAWS = 0.05, 20_000


def _worst_error(results: ff.Results) -> float:
    """In kT, of the free energies of the common conformers."""
    answers = results.estimates
    common = (
        name for name in answers if name.startswith("population.") and answers[name].value > COMMON
    )
    differences = (answers.get(name.replace("population", "delta_f")) for name in common)
    return max(difference.error for difference in differences if difference)


def conformers() -> Iterator[Row]:
    for name in ("methylcyclohexane", "ibuprofen"):
        with command_run(name) as (run, cost):
            error = _worst_error(run.results)
            text = f"{cost.seconds:.0f} s, to {error:.3f} kT"
        yield Row(f"{name.capitalize()}: command to the conformers above 5%", text)

    # OpenMM is credited with the error that fieldflow's own ladder has after as many steps.
    with command_run(name, f"sample={{methods: tempering, draws: {LADDER_DRAWS}}}") as (run, _):
        rungs = len(run.results.methods["tempering"].temperatures)
        steps = LADDER_DRAWS * rungs * Dynamics.leapfrog_steps
        if is_answered := run.results.complete:
            steps *= (_worst_error(run.results) / error) ** 2
        rate, how = peer_openmm.best_rate(peer_openmm.exchanging, run.system)
    seconds, pace = steps / rate, f"{rate:,.0f} steps a second ({how})"
    bound = "" if is_answered else "no answer after "
    peer = f"OpenMM's `ReplicaExchangeSampler`: {bound}{seconds:,.0f} s, from {pace}"
    yield Row(
        "Ibuprofen: time to that error", f"{cost.seconds:.0f} s", peer, seconds / cost.seconds
    )
