"""A change of temperature, solvent or force field, or to any OpenMM System.

Both densities have the same Jacobian at a configuration, so log p changes by U / kT alone. Two
molecules have different internal coordinates, so energies are always taken at positions.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, cast

import numpy as np
import openmm
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.observables import population
from fieldflow.core.system import System
from fieldflow.estimation.chunks import CONFIGURATIONS, NOTES, PROBES, SERIES, Chunk, Extended
from fieldflow.estimation.probes import WALKERS
from fieldflow.estimation.reweighted import TILT, Change, Reweighted, as_drawn
from fieldflow.estimation.reweighting import Reweighting
from fieldflow.estimation.samples import Samples
from fieldflow.estimation.thinning import thinned
from fieldflow.kernels.scouts import scouts
from fieldflow.molecule.bridge import evaluate
from fieldflow.molecule.definition import Molecule
from fieldflow.molecule.identity import require_same_molecule
from fieldflow.molecule.parameters import reference_platform, with_autograd
from fieldflow.molecule.scope import refuse, system_problems

Energies = Callable[[Tensor], np.ndarray]
"""From positions (batch, atoms, 3) in nm, in float64, to kJ/mol."""

ENERGY = SERIES + "energy"
MOST_DRIFT = 0.5  # kJ/mol on moving the molecule, which leaves room for a model in float32
SAMPLE_BOTH = "Sample both, and give their samples to free_energy_difference"
NEARER_FORCE_FIELD = "Reweight more configurations, or sample a force field nearer to this System"


def to_molecule(
    samples: Samples,
    system: Molecule | openmm.System | None,
    configurations: int | None = None,
    **changes: Any,
) -> Reweighted:
    """`configurations` limits how many draws have their energy taken."""
    if configurations is not None and (type(configurations) is not int or configurations < 1):
        raise InputError(f"configurations: {configurations!r} should be a whole number above 0")
    if isinstance(system, openmm.System):
        return _to_openmm(samples, system, configurations, changes)
    current = _molecule(samples)
    new = _with_names_of(current, current if system is None else system, changes)
    # Samples that stand for an OpenMM System keep it only if the temperature alone is named.
    start = samples if system is None and changes.keys() <= {"temperature"} else as_drawn(samples)
    if _differences(_molecule(start), new) <= {"temperature"}:
        return heated(start, new.kt, _as_recorded(new, samples))
    if new.given is not None and new.given is current.given and changes.keys() - {"temperature"}:
        raise InputError(
            "a molecule made from OpenMM objects has no force field or solvent to change. "
            "Reweight to another Molecule, or to an OpenMM System"
        )
    base = _with_configurations(samples, configurations)
    require_same_molecule(_molecule(base), new)
    return _evaluated(base, new, partial(_energies_of, new), new.system, SAMPLE_BOTH)


def heated(samples: Samples, kt: float, system: System) -> Reweighted:
    """At another kT in kJ/mol, from the energy that every draw has."""
    base, rise = as_drawn(samples), 1 / _molecule(samples).kt - 1 / kt
    if isinstance(samples, Reweighted):
        earlier = samples.change
        change = earlier._replace(system=system, tilted=partial(_heated, rise, earlier.tilted))
    else:
        tilted = partial(_heated, rise, None)
        change = Change(system, tilted, ENERGY, _walkers_among_probes(base), SAMPLE_BOTH)
    return Reweighted.of(base, change)


def _heated(rise: float, earlier: Callable[[Chunk], Chunk] | None, chunk: Chunk) -> Chunk:
    def tilt(chunk: Chunk) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            total = (chunk[TILT] if earlier else 0.0) + rise * chunk[ENERGY]
        return np.where(chunk[ENERGY] == np.inf, -np.inf, total)

    return Extended(earlier(chunk) if earlier else chunk, {TILT: tilt})


def _walkers_among_probes(base: Samples) -> Chunk | None:
    """One probe of each walker. Chains with no flow have none, but they began in every mode."""
    if base.coverage is None or ENERGY not in (probes := base.coverage.probes):
        return None
    rows = np.flatnonzero(probes["source"] == WALKERS)
    rows = rows[np.argsort(-probes["portion"][rows], kind="stable")]
    rows = rows[np.unique(probes["walker"][rows], return_index=True)[1]]
    return {key: probes[key][rows] for key in probes if key.startswith(SERIES)}


def _to_openmm(
    samples: Samples, system: openmm.System, most: int | None, changes: dict[str, Any]
) -> Reweighted:
    """The System is never minimised, differentiated or copied, since it may be a slow model."""
    if others := changes.keys() - {"temperature"}:
        raise InputError(f"{min(others)}: an OpenMM System gives the whole energy. Put it there")
    base, new = _with_configurations(samples, most), _molecule(samples)
    new = new.model_copy(update=changes) if changes else new
    refuse(system_problems(system))
    if (count := system.getNumParticles()) != len(new.model.positions):
        raise InputError(
            f"the System has {count} particles, and the molecule {len(new.model.positions)} "
            "atoms. Create it from molecule.model.topology"
        )
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), reference_platform())
    to_model = _molecule(base).mechanics.from_listed

    @with_autograd  # a model finds its forces by differentiating, even if none are asked for
    def energies(positions: Tensor) -> np.ndarray:
        return evaluate(context, to_model(positions).permute(2, 0, 1).contiguous().numpy())[0]

    given = new.model.positions
    here, moved = evaluate(context, np.stack([given, np.roll(given, 1, 1) + 0.37]))[0]
    if abs(moved - here) > MOST_DRIFT:
        raise InputError(
            "the System's energy changes when the molecule is moved or turned. Remove position "
            "restraints and external fields"
        )
    return _evaluated(base, new, energies, base.system, NEARER_FORCE_FIELD, is_slow=True)


def _evaluated(
    base: Samples,
    new: Molecule,
    energies: Energies,
    scouted: System,
    remedy: str,
    is_slow: bool = False,
) -> Reweighted:
    """The new energy is stored beside each draw, probe and walker, so it is taken only once."""
    old = _molecule(base)
    key = f"energy_{sum(key.startswith('energy_') for key in base.chunks[0])}"

    def column(positions: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
        found = np.full(is_wanted.shape, np.inf)
        if is_wanted.any():
            found[is_wanted] = energies(torch.from_numpy(positions[is_wanted]).double())
        return found

    chunks = [
        {**chunk, key: column(chunk[CONFIGURATIONS], np.isfinite(chunk[ENERGY]))}
        for chunk in base.chunks
    ]
    if (coverage := base.coverage) and CONFIGURATIONS in coverage.probes:
        # A probe within the sampler's reach is never missed, so a slow potential is spared those.
        is_wanted = np.isfinite(coverage.probes[ENERGY])
        is_wanted &= coverage.log_leverage > -np.inf if is_slow else True
        latest = next(chunk for chunk in reversed(chunks) if f"{PROBES}source" in chunk)
        latest[PROBES + key] = column(coverage.probes[CONFIGURATIONS], is_wanted)

    positions = scouted.space.configurations(scouts(scouted))
    walkers = _recorded(old, positions) | {key: energies(positions)}
    tilted = partial(_exchanged, key, old.kt, new.kt)
    change = Change(_as_recorded(new, base), tilted, key, walkers, remedy)
    return Reweighted.of(replace(base, chunks=chunks), change)


def _exchanged(key: str, old_kt: float, new_kt: float, chunk: Chunk) -> Chunk:
    @np.errstate(invalid="ignore")
    def tilt(chunk: Chunk) -> np.ndarray:
        change = chunk[ENERGY] / old_kt - chunk[key] / new_kt
        return np.where(chunk[key] == np.inf, -np.inf, change)

    def rounding(_: Chunk) -> np.ndarray:
        """The new energy is in float64. The sampler's rounding would be large on its offset."""
        return np.array(np.finfo(float).eps / 2)

    return Extended(chunk, {TILT: tilt, ENERGY: itemgetter(key), f"{NOTES}rounding": rounding})


def _recorded(molecule: Molecule, positions: Tensor) -> dict[str, np.ndarray]:
    """The energy and the states, which is all that the checks need of a walker."""
    variables = molecule.mechanics.variables
    members = variables.in_states(variables(molecule.mechanics.from_listed(positions))).T.numpy()
    states = {SERIES + population(s): row for s, row in zip(molecule.states, members, strict=True)}
    return {ENERGY: _energies_of(molecule, positions)} | states


def _energies_of(molecule: Molecule, positions: Tensor) -> np.ndarray:
    return molecule.energy(positions).detach().numpy()


def _with_configurations(samples: Samples, most: int | None) -> Samples:
    base = as_drawn(samples)
    return base.kept if most is None else thinned(base, most)


def _with_names_of(old: Molecule, new: object, changes: dict[str, Any]) -> Molecule:
    """The draws were recorded with the old states and variables, so the new molecule gets them."""
    if not isinstance(new, Molecule):
        raise InputError(
            "samples of a molecule can be reweighted to a Molecule or an OpenMM System"
        )
    changes = dict(changes)
    for field in ("states", "variables"):
        recorded, own = getattr(old, field), getattr(new, field)
        if field in changes or (own and list(own.items()) != list(recorded.items())):
            raise InputError(
                f"{field}: reweighting keeps those of the samples. Leave them out, and add others "
                "with samples.with_states or samples.measure"
            )
        if recorded and not own:
            changes[field] = recorded
    return new.model_copy(update=changes) if changes else new


def _as_recorded(new: Molecule, samples: Samples) -> System:
    """Another topology may name the torsions differently, and the draws keep their names."""
    angles = samples.system.observables.angles
    return replace(new.system, observables=replace(new.system.observables, angles=angles))


def _differences(first: Molecule, second: Molecule) -> set[str]:
    """OpenMM's objects cannot be compared, so they count as equal only if they are the same."""
    fields = Molecule.model_fields.keys() - {"given"}
    found = {name for name in fields if getattr(first, name) != getattr(second, name)}
    return found if first.given is second.given else found | {"given"}


def _molecule(samples: Samples) -> Molecule:
    return cast(Molecule, samples.system.definition)


REWEIGHTING = Reweighting(to_molecule, require_same_molecule)
