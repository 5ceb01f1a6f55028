"""Reading a run folder, also while the run is going."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow
from fieldflow.core.system import Definition
from fieldflow.estimation.samples import Samples
from fieldflow.flows.storage import load_flow, load_record
from fieldflow.pipeline.config import METHODS, Config
from fieldflow.pipeline.folder import CONFIG, FLOW, RECORD, RESULTS, RunFolder
from fieldflow.pipeline.found_states import FoundStates
from fieldflow.pipeline.loading import config_from
from fieldflow.pipeline.questions import Questions
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.scan import ScanResults
from fieldflow.pipeline.yaml_files import read_mapping


def load_run(folder: str | PathLike[str], trusted: bool = False) -> "StoredRun":
    """Open a run folder. Nothing in it is changed, and draws are read as they are needed.

    No code in it is executed, unless it is `trusted` and has input files that hold Python.
    """
    stored = RunFolder.existing(Path(folder).absolute())
    path = stored.path / CONFIG
    return StoredRun(stored, config_from(read_mapping(path), path, (), trusted), trusted)


@dataclass(frozen=True)
class StoredRun:
    """A run folder, as `load_run` opens it."""

    folder: RunFolder
    config: Config
    trusted: bool

    @property
    def system(self) -> Definition:
        return self.config.system

    @cached_property
    def flow(self) -> Flow | None:
        """None until training has ended."""
        return load_flow(path) if (path := self.folder.path / FLOW).exists() else None

    @cached_property
    def samples(self) -> dict[str, Samples]:
        """By method, as far as each has got. What the run withholds, they withhold too."""
        return self.results.judging(self._drawn) if self._drawn else {}

    @cached_property
    def _drawn(self) -> dict[str, Samples]:
        methods = dict.fromkeys([*self.config.sample.methods, *METHODS])
        found = {method: self.folder.samples(method, self.system.system) for method in methods}
        drawn = {method: samples for method, samples in found.items() if samples}
        return Questions(self.config, found=self.found).with_states(drawn)

    @cached_property
    def found(self) -> FoundStates | None:
        """The states that the run found by itself."""
        return FoundStates.stored(self.config.finder, self.folder.path)

    @cached_property
    def attempts(self) -> list[dict[str, Any]]:
        """The versions, hardware and outcome of the start and of each resume."""
        return self.folder.read(RECORD).get("attempts", [])

    @property
    def status(self) -> str:
        if self.attempts:
            return self.attempts[-1].get("outcome", "running, or killed")
        return "finished" if self.folder.read(RESULTS) else "stopped"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self.folder.metrics()

    @cached_property
    def results(self) -> Results:
        """Those of a finished run, or else the estimates from the draws so far."""
        if self.config.scan:
            raise InputError(f"{self.folder.path}: is a scan. Use .scan, or load one of its points")
        if self.status == "finished" and (content := self.folder.read(RESULTS)):
            return Results.from_json(content, self.folder.path, self.config)
        compared = {
            name: load_run(path, self.trusted).results.estimates["log_z"]
            for name, comparison in self.config.comparisons.items()
            if ((path := self.folder.path / comparison.name) / RESULTS).exists()
        }
        methods = Questions(self.config, compared, self.found).answered_by(self._drawn)
        record = load_record(path) if (path := self.folder.path / FLOW).exists() else None
        return Results.of(self.folder.path, self.config, record, methods)

    @cached_property
    def scan(self) -> ScanResults:
        """For a scan or a library, the table of the points that have begun or failed."""
        return ScanResults.stored(
            self.folder.path, self.config, lambda point: load_run(point, self.trusted).results
        )
