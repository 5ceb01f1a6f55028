"""A run's answers, for samples that were drawn from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.methods import MethodResult, checked_methods, pooled_result
from fieldflow.pipeline.results import Results


def combine(samples: Mapping[str, Samples], quantities: Sequence[str] = ()) -> dict[str, Estimate]:
    """One answer for each quantity, after the samplers have been checked against each other.

    `samples` are by their sampler's name, as in `ff.load_run(folder).samples`.
    """
    systems = [drawn.system.definition for drawn in samples.values()]
    if not systems or any(system != systems[0] for system in systems):
        raise InputError("samples: give those of one system, by at least one sampler")
    quantities = quantities or systems[0].quantities
    methods = {name: MethodResult.of(drawn, quantities) for name, drawn in samples.items()}
    methods |= pooled_result(samples, quantities)
    checked = checked_methods(methods, systems[0].system.observables.angles)
    return Results(Path(), None, checked, {}).estimates
