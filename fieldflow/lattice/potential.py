"""The constrained effective potential, from Python and as a section of a config."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fieldflow.core.errors import InputError
from fieldflow.core.job import listing_options
from fieldflow.core.options import Device, NonNegative, Positive, Precision, Whole
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.samples import Samples
from fieldflow.lattice.field import ScalarField
from fieldflow.lattice.mean_force import MeanForce, PotentialCurve
from fieldflow.pipeline.products import Product, write_csv

POTENTIAL = "effective_potential.csv"


class EffectivePotential(Product):
    has_stage = True

    intervals: Annotated[Whole, Field(ge=4, le=1024, multiple_of=2)] = 32
    steps: Annotated[Whole, Field(ge=20, le=10**7)] = 300
    limit: Positive | None = None

    def check(self, system: System) -> None:
        if not (isinstance(system.definition, ScalarField) and system.states.names):
            raise InputError("effective_potential: it needs a scalar field with one component")

    def job(self, setup: Setup) -> MeanForce:
        self.check(setup.system)
        return MeanForce(setup, self.intervals, self.steps, self.limit)

    def write(self, folder: Path, samples: Mapping[str, Samples], job: Any) -> str | None:
        m, value, error, reason = job.result()
        write_csv(folder / POTENTIAL, {"m": m, "potential": value, "error": error})
        return reason and f"part of the effective potential is withheld: {reason}"


@partial(listing_options, options=EffectivePotential)
def effective_potential(
    system: ScalarField,
    *,
    seed: NonNegative = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    progress: bool = False,
    **options: Any,
) -> PotentialCurve:
    """U(m) at `intervals` from m = -`limit` to `limit`, by `steps` of HMC. It needs no flow."""
    job = EffectivePotential(**options).job(Setup.of(system, seed, device, precision))
    return job.finish(progress).result()
