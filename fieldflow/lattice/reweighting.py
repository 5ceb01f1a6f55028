"""A change of couplings, from the action that every draw records."""

from functools import partial
from typing import Any

import numpy as np

from fieldflow.core.errors import InputError
from fieldflow.core.system import Definition
from fieldflow.estimation.chunks import CONFIGURATIONS, Chunk, Extended
from fieldflow.estimation.memory import Remembered
from fieldflow.estimation.observables import recorded_at
from fieldflow.estimation.reweighted import TILT, Change, Reweighted, as_drawn
from fieldflow.estimation.reweighting import Reweighting
from fieldflow.estimation.samples import Samples
from fieldflow.kernels.scouts import scouts
from fieldflow.lattice.theory import ACTION_DENSITY, Theory

REMEDY = "Sample nearer to these couplings"


def at_couplings(samples: Samples, system: Definition | None, **couplings: Any) -> Reweighted:
    base = as_drawn(samples)
    old, new = _theory(base.system.definition), _theory(system or samples.system.definition)
    new = new.with_couplings(couplings) if couplings else new
    if new.family != old.family:
        raise InputError(
            "reweighting changes the couplings, and needs the same lattice and kind of action"
        )
    base = base.kept if new.needs == CONFIGURATIONS else base
    points = scouts(new.system)
    walkers = recorded_at(base.system, points)
    walkers[CONFIGURATIONS] = base.system.space.configurations(points).numpy()
    change = Change(new.system, partial(tilted, old=old, new=new), new.needs, walkers, REMEDY)
    return Reweighted.of(base, change)


def _theory(system: Definition) -> Theory:
    if not isinstance(system, Theory):
        raise InputError("samples of a lattice field can be reweighted only to another one")
    return system


def tilted(chunk: Chunk, old: Theory, new: Theory) -> Chunk:
    """With the new theory's action, and the change of log p."""
    renewed: Chunk = Extended(chunk, new.renewed())
    if new.needs == CONFIGURATIONS:  # the user's action is too dear to repeat
        renewed = Remembered(renewed)

    def tilt(renewed: Chunk) -> np.ndarray:
        # From the same terms where possible, so that their rounding cancels.
        before = chunk[ACTION_DENSITY] if new.needs == CONFIGURATIONS else old.action_density(chunk)
        return new.volume * (before - renewed[ACTION_DENSITY])

    return Extended(renewed, {TILT: tilt})


REWEIGHTING = Reweighting(at_couplings)
