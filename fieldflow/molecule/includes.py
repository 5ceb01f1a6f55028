"""The files that force fields and GROMACS topologies pull in."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

INCLUDE = re.compile(r"""^\s*#include\s+["<](.+?)[">]|<Include\s+file\s*=\s*["'](.+?)["']""", re.M)


def with_includes(files: Iterable[Path]) -> list[Path]:
    """These files and all that they include, but for those that OpenMM finds in its own folders."""
    found = list(dict.fromkeys(files))
    folders = [file.parent for file in found if file.suffix.lower() == ".top"]
    for file in found:  # which grows meanwhile
        for match in INCLUDE.finditer(file.read_text(encoding="utf-8-sig", errors="replace")):
            for folder in (*folders, file.parent):
                path = Path(os.path.normpath(folder / (match[1] or match[2])))
                if path.is_file() and path not in found:
                    found.append(path)
    return found
