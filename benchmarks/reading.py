"""What does reading a million texts take, in each format? python -m benchmarks.reading"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import openpyxl
import pyarrow.feather
import pyarrow.parquet

from benchmarks.common import heading
from runner.inputs.reader import Reader
from runner.job import Data

COUNTS = (100_000, 1_000_000)
SCRIPT = """\
import re, sys, time
from pathlib import Path
from runner.inputs.reader import Reader
from runner.job import Data
start = time.perf_counter()
count = sum(1 for _ in Reader(Data(path=sys.argv[1], label_column="label"), ""))
peak = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(count, time.perf_counter() - start, int(peak) * 1024 / 1e6)
"""


def write(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *(row.values() for row in rows)])
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for cells in [("text", "label"), *(tuple(row.values()) for row in rows)]:
            sheet.append(cells)
        book.save(path)
    else:
        save = {".parquet": pyarrow.parquet.write_table, ".arrow": pyarrow.feather.write_feather}
        save[path.suffix](pyarrow.Table.from_pylist(rows), path)


def stray_cell_s():
    """For a workbook of one text, and a cell in its last row."""
    book = openpyxl.Workbook()
    book.active.append(("text", "label"))
    book.active.append(("Fine.", 1))
    book.active["C1048576"] = "x"
    with tempfile.TemporaryDirectory() as folder:
        book.save(path := Path(folder, "stray.xlsx"))
        return float(subprocess.check_output([sys.executable, "-c", SCRIPT, path]).split()[1])


if __name__ == "__main__":
    heading()
    print(f"a workbook with a stray cell: {stray_cell_s():.2f} s")
    comments = [record.text for record in Reader(Data(), "comments.csv")]
    for suffix in sys.argv[1:] or ("csv", "jsonl", "json", "parquet", "arrow", "xlsx"):
        seconds = []
        for count in COUNTS:
            rows = [
                {"text": f"{i} {comments[i % len(comments)]}", "label": i % 2} for i in range(count)
            ]
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"texts.{suffix}"), rows)
                read, taken, peak = subprocess.check_output(
                    [sys.executable, "-c", SCRIPT, path]
                ).split()
            assert int(read) == count
            seconds.append(float(taken))
        ratio = seconds[1] / seconds[0]
        print(
            f"{suffix}: {seconds[1]:.1f} s, {ratio:.1f} times a tenth's; {float(peak):.0f} MB",
            flush=True,
        )
