"""Files of many molecules, split into their records as text. No molecule is built here."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fieldflow.core.errors import InputError
from fieldflow.core.library import Member
from fieldflow.molecule.chemistry import SMILES_FORMATS
from fieldflow.molecule.structures import reading

SDF_FORMATS, MOL2_FORMAT = (".sdf", ".sd"), ".mol2"
SDF_END, MOL2_START = "$$$$", "@<TRIPOS>MOLECULE"

# The part between bars is a CXSMILES extension. A tab ends the name, since more columns may follow.
SMILES_AND_NAME = re.compile(r"([^\s,]*(?: \|[^|]*\|)?)[\s,]*([^\t]*)")
SMILES_HEADING = re.compile(r"(canonical|isomeric|cx)?[_ ]?smiles", re.IGNORECASE)
NAME_HEADINGS = [re.compile(p, re.IGNORECASE) for p in (r".*name|title", r"(.*[_ ])?c?id")]


def members(key: str, value: Any) -> Iterator[Member]:
    """Those of a .smi file, or of an SDF or MOL2 file with more than one record."""
    if key != "structure" or value is None:
        return
    path = Path(value)
    suffix = path.suffix.lower()
    if suffix in SMILES_FORMATS:
        yield from _smiles_members(path)
    elif suffix in (*SDF_FORMATS, MOL2_FORMAT):
        records = (_mol2_records if suffix == MOL2_FORMAT else _sdf_records)(_lines(path))
        if len(first := list(itertools.islice(records, 2))) > 1:
            for number, (title, text) in enumerate(itertools.chain(first, records), 1):
                name = title.strip() or f"record {number}"
                yield Member(name, f"{path.name}, record {number}", text=text)


def _lines(path: Path) -> Iterator[str]:
    with reading(path, "structure"), path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            if "\0" in line:
                raise InputError(f"structure: {path} is not UTF-8 text. Save it as UTF-8")
            yield line


def _smiles_members(path: Path) -> Iterator[Member]:
    numbered = enumerate((line.strip(" \n") for line in _lines(path)), 1)
    lines = ((n, line) for n, line in numbered if line.strip(" \t,")[:1] not in ("", "#"))
    header, count = None, 0
    for place, (number, line) in enumerate(lines):
        if place == 0 and any(map(SMILES_HEADING.fullmatch, _cells(line, line))):
            header = line
            continue
        smiles, name = _by_header(line, header) if header else _by_position(line)
        count += 1
        yield Member(
            name or smiles or f"line {number}", f"{path.name}, line {number}", {"smiles": smiles}
        )
    if not count:
        raise InputError(f"structure: {path} holds no SMILES string")


def _by_position(line: str) -> tuple[str, str]:
    match = SMILES_AND_NAME.match(line.lstrip())
    assert match
    return match[1], match[2].strip(' "')


def _by_header(line: str, header: str) -> tuple[str, str]:
    """The name is in a column that is headed as one, or else in the first of the others."""
    headings = _cells(header, header)
    smiles = next(i for i, heading in enumerate(headings) if SMILES_HEADING.fullmatch(heading))
    delimiter = _delimiter(header)
    if smiles == 0 and (delimiter not in line if delimiter else len(headings) <= 2):
        return _by_position(line)
    others = [i for i in range(len(headings)) if i != smiles]
    named = (i for pattern in NAME_HEADINGS for i in others if pattern.fullmatch(headings[i]))
    cells = _cells(line, header) + [""] * len(headings)
    return cells[smiles], cells[next(named, others[0])]


def _delimiter(header: str) -> str | None:
    """None if the columns are parted by spaces."""
    return next((delimiter for delimiter in "\t," if delimiter in header), None)


def _cells(line: str, header: str) -> list[str]:
    if delimiter := _delimiter(header):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    return line.split(maxsplit=len(header.split()) - 1)


def _sdf_records(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each record's title and text. The last may lack its closing line."""
    for is_end, group in itertools.groupby(lines, lambda line: line.startswith(SDF_END)):
        if not is_end and (text := "".join(group)).strip():
            yield text.partition("\n")[0], f"{text.removesuffix('\n')}\n{SDF_END}\n"


def _mol2_records(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each record's title and text. What comes before the first is a comment."""
    groups = itertools.groupby(lines, lambda line: line.startswith(MOL2_START))
    for is_start, group in itertools.dropwhile(lambda pair: not pair[0], groups):
        if not is_start:
            text = "".join(group)
            yield text.partition("\n")[0].strip("*"), f"{MOL2_START}\n{text}"
