"""Rerun the four claims of "On Sampling with Approximate Transport Maps" (Grenioux et al. 2023).

Usage: python scripts/paper_study german.data-numeric
Prints Markdown tables, and writes one figure for each claim.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from experiments import FULL, QUICK, Row, perform, tasks
from figures import report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("german_credit", type=Path, help="the UCI file german.data-numeric")
    parser.add_argument(
        "--full", action="store_true", help="the paper's sizes, which take many hours"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the names of some experiments")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"))
    parser.add_argument("--rows", type=Path, help="also write every measurement to this JSON file")
    arguments = parser.parse_args()

    work = tasks(FULL if arguments.full else QUICK, arguments.seeds, arguments.german_credit)
    work = [task for task in work if not arguments.only or task[0].__name__ in arguments.only]
    rows: list[Row] = []
    started = time.monotonic()
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for task, found in zip(work, pool.imap(perform, work), strict=True):
            print(f"{task[0].__name__}, seed {task[2]}: done", file=sys.stderr)
            rows += found
            if arguments.rows:
                arguments.rows.write_text(json.dumps(rows))
    report(rows, arguments.figures)
    print(
        f"\nIn {(time.monotonic() - started) / 60:.0f} minutes on {arguments.processes} processes."
    )


if __name__ == "__main__":
    main()
