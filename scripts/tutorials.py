"""Run each tutorial's script, and put what it prints and draws into the manual."""

import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
SCRIPT = re.compile(r"```python\n(.*?)```", re.DOTALL)
OUTPUT = re.compile(r"(?<=```text\n).*?(?=```)", re.DOTALL)


def refresh(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    (script,) = SCRIPT.findall(text)
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=DOCS / "figures", text=True
    )
    page.write_text(OUTPUT.sub(lambda _: printed, text), encoding="utf-8")


if __name__ == "__main__":
    for page in sorted(DOCS.glob("tutorial-*.md")):
        refresh(page)
