"""A change of couplings, from the terms of the action that every draw records."""

from functools import partial
from typing import Any

import numpy as np

from fieldflow.core.errors import InputError
from fieldflow.core.system import Definition
from fieldflow.estimation.chunks import SERIES, Chunk, Extended
from fieldflow.estimation.observables import recorded_at
from fieldflow.estimation.reweighted import TILT, Change, Reweighted, as_drawn
from fieldflow.estimation.reweighting import Reweighting
from fieldflow.estimation.samples import Samples
from fieldflow.kernels.scouts import scouts
from fieldflow.lattice.action import TERMS, Action
from fieldflow.lattice.field import ScalarField

REMEDY = "Sample nearer to these couplings"


def at_couplings(samples: Samples, system: Definition | None, **couplings: Any) -> Reweighted:
    base, system = as_drawn(samples), system or samples.system.definition
    old, new = _action(base.system.definition), _action(system)
    if couplings:
        new = _action(system := system.model_copy(update=couplings))
    if new.grid != old.grid:
        raise InputError("reweighting changes the couplings, and needs the same lattice")
    walkers = recorded_at(base.system, scouts(system.system))
    tilted = partial(_tilted, old=old, new=new)
    return Reweighted.of(base, Change(system.system, tilted, SERIES + TERMS[0], walkers, REMEDY))


def _action(system: Definition) -> Action:
    if not isinstance(system, ScalarField):
        raise InputError("samples of a lattice field can be reweighted only to another one")
    return system.action


def _tilted(chunk: Chunk, old: Action, new: Action) -> Chunk:
    """With the new theory's action, and the change of log p."""

    def density(action: Action, chunk: Chunk) -> np.ndarray:
        return action.density(*(chunk[SERIES + name] for name in TERMS))

    def tilt(chunk: Chunk) -> np.ndarray:
        return new.grid.volume * (density(old, chunk) - density(new, chunk))

    return Extended(chunk, {f"{SERIES}action_density": partial(density, new), TILT: tilt})


REWEIGHTING = Reweighting(at_couplings)
