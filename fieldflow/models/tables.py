"""Tables of numbers in text files."""

import csv
import re
from pathlib import Path

import numpy as np

from fieldflow.core.errors import InputError

MAX_BYTES = 10**8
SEPARATORS = (";", "\t", ",")
# Spreadsheets' errors in many languages: #DIV/0!, #NAME?, #N/A, #NV, and ### for a narrow column.
ERROR_CELL = re.compile(r"#(?:[¡¿]?[^\W\d_][\w/.]*[!?]|\w[/.]\w\.?|NV|#{2,})")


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
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if cell := _error_cell(line):
            raise InputError(
                f"{key}: {path}, line {number}: {cell!r} is a spreadsheet's error, and not a "
                "number. Mend the cell or delete the row. A comment starts with '# '"
            )
        if re.match(r"[\s,;]*[^\s,;#]", line):
            lines.append((number, line))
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


def _error_cell(line: str) -> str | None:
    """The first in a row. It starts with #, so the row could pass for a comment or a header."""
    if "#" not in line or re.match(r"\s*##?(\s|$)", line):
        return None
    cells = re.findall(r'[^\s,;"]+', line)
    marked = [cell for cell in cells if re.match(r"#(#|[¡¿]?[^\W\d_])", cell)]
    numbers = [cell for cell in cells if _number(cell) is not None]
    if not marked:
        return None
    if numbers and len(marked) + len(numbers) == len(cells):  # no words, so it is not a comment
        return marked[0]
    errors = [cell for cell in marked if ERROR_CELL.fullmatch(cell)]
    separated = re.match(r'[\s,;"]*[^\s,;"]+"?( *[,;\t])', line) and len(cells) > 1
    only_errors = len(errors) == len(cells) and (len(cells) > 1 or cells[0].strip("#"))
    return errors[0] if errors and (separated or only_errors) else None


def _cells(line: str, separator: str | None) -> list[str]:
    cells = next(csv.reader([line.rstrip()], delimiter=separator)) if separator else line.split()
    return [cell.strip(' "') for cell in cells]


def _number(cell: str) -> float | None:
    try:
        return value if np.isfinite(value := float(cell)) else None
    except ValueError:
        return None
