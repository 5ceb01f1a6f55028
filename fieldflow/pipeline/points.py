"""The points of a scan, each with its config and its run folder."""

import itertools
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from fieldflow.core.errors import InputError
from fieldflow.core.runtime import ran_out_of_memory
from fieldflow.pipeline.archives import Damaged, write_text
from fieldflow.pipeline.axes import Axis, Choice, axes_of, places_on
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG, FLOW, RECORD, RESULTS, RunFolder
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.scan_block import ALONE, cause_of

OWN_KEYS = ("system", "seed", "flow", "fit", "retrain", "scan", "paired", "reference")
KEYS_OF_EFFORT = ("device", "compile", "wall_seconds", "checkpoint_seconds")
FAILURE = "failure.json"


class Point(NamedTuple):
    number: int
    choices: list[tuple[Axis, Choice]]
    folder: RunFolder
    neighbour: RunFolder | None
    """The point one step back along the last axis of numbers that allows one."""

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def values(self) -> dict[str, Any]:
        return {axis.column: choice.shown for axis, choice in self.choices}

    @property
    def details(self) -> dict[str, Any]:
        """What a library says of its member besides the name."""
        members = (choice.member for _, choice in self.choices if choice.member)
        return {k: v for m in members for k, v in {**m.keys, "source": m.source}.items()}

    @property
    def begun(self) -> bool:
        return (self.folder.path / CONFIG).exists()

    @property
    def failure(self) -> str | None:
        """Why its last try gave no results."""
        with suppress(Damaged):
            return self.folder.read(FAILURE).get("reason")
        return f"its {FAILURE} is damaged"

    def prepare(self) -> bool:
        """Whether it has begun."""
        (self.folder.path / FAILURE).unlink(missing_ok=True)
        return self.folder.begun_or_cleared()

    def config(self, scan: Config, begun: bool) -> Config:
        if begun:
            shared = {key: getattr(scan, key) for key in type(scan).model_fields.keys() - OWN_KEYS}
            return load_config(self.folder.path / CONFIG).model_copy(update=shared)
        own = {"system": scan.system_at(self._system_keys()), "seed": scan.seed + self.number}
        config = scan.model_copy(update=own | ALONE | {"retrain": True})
        if self.neighbour and scan.needs_flow:
            with suppress(InputError):  # its flow may not carry over, as to another dimension
                carried = config.model_copy(update={"flow": self.neighbour.path / FLOW})
                carried.prepare()
                return carried if carried.start and list(carried.start.parameters()) else config
        return config

    def finished(self, scan: Config) -> Results | None:
        """Its results if its last try ended with some. No system is built for this."""
        with suppress(Damaged):
            record, content = self.folder.read(RECORD), self.folder.read(RESULTS)
            outcomes = [attempt.get("outcome") for attempt in record.get("attempts", [])]
            if content and outcomes[-1:] == ["finished"] and not self.failure:
                results = Results.from_json(content, self.folder.path, scan)
                return replace(results, reference={}, errors=record["config"]["sample"]["errors"])
        return None

    def was_run_as(self, settings: dict[str, Any]) -> bool:
        """Whether these resolved settings of the scan ask no more of it than it last had."""
        own = self.folder.read(RECORD)["config"]
        keys = {*own, *settings}.difference(OWN_KEYS, KEYS_OF_EFFORT)
        return all(own.get(key) == settings.get(key) for key in keys)

    def reason_for(self, error: Exception) -> str:
        """One line that says why the point has no results."""
        if isinstance(error, ValidationError):
            reason = cause_of(error)
        elif isinstance(error, InputError):
            reason = str(error)
        elif ran_out_of_memory(error):
            reason = "it ran out of memory"
        else:
            reason = f"{type(error).__name__}: {error}"
        for _, choice in self.choices:
            if choice.member:
                reason = reason.replace(str(self._own_file(choice)), choice.member.source)
        return " ".join(reason.split())

    def _system_keys(self) -> dict[str, Any]:
        """A member of a library that needs a file of its own is written to one here."""
        keys: dict[str, Any] = {}
        for axis, choice in self.choices:
            if choice.member is None:
                keys[axis.key] = choice.value
            elif choice.member.text is None:
                keys |= {axis.key: None, **choice.member.keys}
            else:
                write_text(file := self._own_file(choice), choice.member.text)
                keys[axis.key] = file
        return keys

    def _own_file(self, choice: Choice) -> Path:
        scan_folder = self.folder.path.resolve().parents[1]
        return scan_folder / "members" / f"{self.name}{Path(choice.value).suffix}"


def points_of(scan: Config, folder: Path) -> Iterator[Point]:
    axes = axes_of(scan.system.kind, scan.scan)
    places: dict[tuple[int, ...], RunFolder] = {}
    for index, place in enumerate(places_on(axes, scan.paired)):
        choices = [(axis, axis.choices[step]) for axis, step in zip(axes, place, strict=True)]
        places[place] = RunFolder(folder / "points" / f"{index + 1:03}")
        yield Point(index, choices, places[place], places.get(_step_back(axes, place, scan.paired)))


def _step_back(
    axes: list[Axis], place: tuple[int, ...], paired: tuple[str, ...]
) -> tuple[int, ...]:
    """Along the last axis of numbers that allows it, or an empty tuple if none does."""
    for axis, step in reversed(list(zip(axes, place, strict=True))):
        moves = [other is axis or {other.key, axis.key} <= {*paired} for other in axes]
        if step and all(other.is_numeric for other in itertools.compress(axes, moves)):
            return tuple(map(operator.sub, place, moves))
    return ()
