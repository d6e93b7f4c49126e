"""How does `report` grow with the number of results? python -m benchmarks.report"""

import copy
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import heading
from runner.reporting import confirmation, stored


def fill(folder, count):
    """Copies of the reference results, as sweeps of batch sizes over many models."""
    sources = confirmation.jobs_of(stored.read([Path("reference")]).results)
    for number, source in zip(range(count), itertools.cycle(sources)):
        result, turn = copy.deepcopy(source), number // len(sources)
        result.id = f"{number:032}"
        result.config["model"]["name"] = f"{source.config['model']['name']}-{turn // 4}"
        result.config["workload"]["batch_size"] = 2 ** (turn % 4)
        (folder / result.id).mkdir()
        (folder / result.id / stored.NAME).write_text(result.to_json())


if __name__ == "__main__":
    heading()
    seconds = []
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), count)
            start = time.perf_counter()
            command = [sys.executable, "-m", "runner", "report", folder, "--out", folder]
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
            size = Path(folder, "report.html").stat().st_size
        print(f"{count:,} results: {seconds[-1]:.1f} s, a page of {size / 1e6:.1f} MB", flush=True)
    print(f"ten times the results take {seconds[1] / seconds[0]:.1f} times as long")
