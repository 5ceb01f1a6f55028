"""Tables of numbers in text files."""

import csv
import re
from pathlib import Path

import numpy as np

from fieldflow.core.errors import InputError

MAX_BYTES = 10**8
SEPARATORS = (";", "\t", ",")


def read_table(path: Path, key: str) -> np.ndarray:
    """Rows of numbers between spaces, tabs, commas or semicolons, under an optional header."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{key}: {path} is beyond the limit of {MAX_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{key}: {path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{key}: {path} is not UTF-8 text. Save it as that") from None
    lines = [
        (n, line)
        for n, line in enumerate(text.splitlines(), 1)
        if re.match(r"[\s,;]*[^\s,;#]", line)
    ]
    if not lines:
        raise InputError(f"{key}: {path} is empty")
    separator = next((mark for mark in SEPARATORS if mark in lines[-1][1]), None)
    rows = [(number, _cells(line, separator)) for number, line in lines]
    if not any(cells[-1] for _, cells in rows):  # a separator ends every line
        rows = [(number, cells[:-1]) for number, cells in rows]
    top, names = rows[0]
    if all(_number(name) is None for name in names) and len(rows) > 1:
        if "" in names:
            raise InputError(
                f"{key}: {path}, line {top}: a column has no name. Remove any index column or title"
            )
        del rows[0]
    first, usual = (top, names) if separator else rows[0]  # names may hold spaces
    for number, cells in rows:
        place = f"{key}: {path}, line {number}"
        for cell in cells:
            if _number(cell) is None:
                hint = ". Write decimals with a point" if "," in cell else ""
                raise InputError(f"{place}: {cell!r} is not a finite number{hint}")
        if len(cells) != len(usual):
            raise InputError(
                f"{place}: has {len(cells)} columns, and line {first} has {len(usual)}"
            )
    return np.array([cells for _, cells in rows], dtype=float)


def _cells(line: str, separator: str | None) -> list[str]:
    cells = next(csv.reader([line.rstrip()], delimiter=separator)) if separator else line.split()
    return [cell.strip(' "') for cell in cells]


def _number(cell: str) -> float | None:
    try:
        return value if np.isfinite(value := float(cell)) else None
    except ValueError:
        return None
