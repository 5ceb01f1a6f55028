"""Tables of numbers in text files."""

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
    rows = [(n, [cell.strip(' "') for cell in line.rstrip().split(separator)]) for n, line in lines]
    if all(_number(cell) is None for cell in rows[0][1]) and len(rows) > 1:
        if "" in rows[0][1]:
            raise InputError(f"{key}: {path} has a column with no name. If it is an index, drop it")
        del rows[0]
    for number, cells in rows:
        place = f"{key}: {path}, line {number}"
        for cell in cells:
            if _number(cell) is None:
                hint = ". Write decimals with a point" if "," in cell else ""
                raise InputError(f"{place}: {cell!r} is not a finite number{hint}")
        if len(cells) != len(rows[0][1]):
            raise InputError(f"{place}: has {len(cells)} columns, not {len(rows[0][1])}")
    return np.array([cells for _, cells in rows], dtype=float)


def _number(cell: str) -> float | None:
    try:
        return value if np.isfinite(value := float(cell)) else None
    except ValueError:
        return None
