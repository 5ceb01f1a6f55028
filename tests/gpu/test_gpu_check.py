"""The script behind `make gpu-check`."""

import sys

import gpu_check
import pytest


@pytest.mark.slow
def test_the_comparison_passes(gpu):
    rows = list(gpu_check.compare("quickstart", steps=300, draws=32_000))
    assert len(rows) == 7
    assert all(row.endswith("| ok |") for row in rows), rows


def test_a_crash_or_a_hang_costs_one_row_and_fails_the_check(card, monkeypatch, tmp_path):
    (parts := tmp_path / "parts.py").write_text(
        "import sys, time\n"
        "print('| so far | good | ok |', flush=True)\n"
        "time.sleep(600) if sys.argv[2] == 'hangs' else sys.exit('a | b')\n"
    )
    monkeypatch.setattr(gpu_check, "__file__", str(parts))
    monkeypatch.setattr(gpu_check, "PARTS", {"crashes": 9, "hangs": 1})
    monkeypatch.setattr(gpu_check, "SECONDS", 2)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(out := tmp_path / "table.md")])
    assert gpu_check.main() == 1
    machine, good, crash, again, hang = out.read_text().splitlines()[2:]
    assert "emulated GPU" in machine
    assert good == again == "| so far | good | ok |"
    assert crash == r"| crashes | exit 1: a \| b | **FAILED** |"
    assert hang.startswith("| hangs | not done in")
