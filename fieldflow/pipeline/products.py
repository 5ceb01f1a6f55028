"""What a run gives besides its estimates."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fieldflow.core.job import Job
from fieldflow.core.options import Section
from fieldflow.core.setup import Setup
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.archives import replacing


class Product(Section):
    """A section of the config by which users ask a domain for a file."""

    has_stage: ClassVar[bool] = False
    """Whether it has a `job` of its own, which is a stage of the run with the section's name."""

    @property
    def configurations(self) -> int:
        """How many of them it needs each sampler to keep."""
        return 0

    def job(self, setup: Setup) -> Job:
        raise NotImplementedError

    @abstractmethod
    def write(self, folder: Path, samples: Mapping[str, Samples], job: Any) -> str | None:
        """Write the file. If a part of it is withheld, return a sentence that says so."""


def write_csv(path: Path, columns: Mapping[str, np.ndarray], digits: int = 8) -> None:
    table = np.stack([np.ravel(column) for column in columns.values()], 1)
    with replacing(path) as partial:
        header = ",".join(columns)
        np.savetxt(
            partial, table, f"%.{digits}g", ",", header=header, comments="", encoding="utf-8"
        )
