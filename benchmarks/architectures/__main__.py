"""Runs a tiny model of each type in transformers' tables on each back end, against transformers.

It goes on from the cells that are in its folder, and exits with 1 if one is wrong or a stack trace.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

from benchmarks.architectures import page, state, sweep, tables
from benchmarks.architectures.state import BACKENDS, FAULTS, LIBRARY
from runner.errors import suggest

_AGAIN = {"faults": FAULTS, "refused": ("refused", "partly"), "same": ("same",)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("--type", nargs="+", help="such as llama, llama.causal or classifier")
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--folder", type=Path, default=Path("outputs/architectures"))
    parser.add_argument("--minutes", type=float, default=15, help="start no cell after so many")
    parser.add_argument(
        "--again",
        nargs="+",
        choices=[*_AGAIN, "models"],
        default=[],
        help="run these cells again; models builds the models anew, and forgets all their cells",
    )
    parser.add_argument("--docs", action="store_true", help="write docs/architectures.md too")
    arguments = parser.parse_args()
    folder, backends, rows = arguments.folder.absolute(), arguments.backend, tables.rows()
    if arguments.type:
        names = {name for row in rows for name in (*row, row.name)}
        for unknown in set(arguments.type) - names:
            parser.error(f"No table has '{unknown}'. {suggest(unknown, names)}")
        rows = [row for row in rows if {*row, row.name} & set(arguments.type)]

    if "models" in arguments.again:
        for row, column in itertools.product(rows, (LIBRARY, *BACKENDS)):
            state.forget(folder, row, column)
    outcomes = [outcome for name in arguments.again for outcome in _AGAIN.get(name, ())]
    for row, backend in itertools.product(rows, backends):
        if state.read(folder, row, backend).outcome in outcomes:
            state.forget(folder, row, backend)
    if arguments.minutes:
        sweep.run(folder, rows, backends, time.time() + 60 * arguments.minutes)

    if arguments.docs:
        page.write(folder, tables.rows())
    print(f"\n{page.counts(folder, rows, backends)}\n")
    has_faults = False
    for row, backend in itertools.product(rows, backends):
        if (cell := state.read(folder, row, backend)).outcome in FAULTS:
            has_faults = True
            print(f"{row.name} on {backend}: {cell.outcome}. {cell.reason}")
    if has_faults:
        print(f"\nEach cell's log is {folder}/TYPE.KIND/BACKEND.log.")
    return int(has_faults)


if __name__ == "__main__":
    sys.exit(main())
