"""The files that force fields and GROMACS topologies pull in."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

GROMACS_INCLUDE = re.compile(r"""^\s*#include\s+["<](.+?)[">]""", re.MULTILINE)
SCRIPTS = {"Script", "InitializationScript"}


def with_includes(files: Iterable[Path]) -> list[Path]:
    """These files and all that they include, but for those that OpenMM finds in its own folders."""
    found = list(dict.fromkeys(files))
    folders = [file.parent for file in found if file.suffix.lower() == ".top"] or [Path.cwd()]
    for file in found:  # which grows meanwhile
        names = GROMACS_INCLUDE.findall(file.read_text(encoding="utf-8-sig", errors="replace"))
        names += [tag.get("file", "") for tag in _tags(file) if tag.tag == "Include"]
        for path in (Path(os.path.normpath(f / n)) for f in (file.parent, *folders) for n in names):
            if path.is_file() and path not in found:
                found.append(path)
    return found


def refuse_code(source: Path) -> None:
    """OpenMM executes a force field's scripts and one of its attributes, and unpickles a force."""
    for file in with_includes([source]):
        tags = _tags(file)
        if not tags or any(
            tag.tag in SCRIPTS
            or tag.get("type") == "PythonForce"
            or tag.get("useDispersionCorrection", "1") not in ("True", "False", "0", "1")
            for tag in tags
        ):
            raise ValueError(
                f"{file} may hold Python code, which reading this run would execute. If you trust "
                "it, give --trust, or trusted=True"
            )


def _tags(file: Path) -> list[ElementTree.Element]:
    try:
        return list(ElementTree.parse(file).iter())
    except ElementTree.ParseError:
        return []
