"""How often does `confirm` call a setting faster than itself, and how often a true slowdown?

python -m benchmarks.confirm [--times N] [PERCENT...]
"""

import argparse
import dataclasses
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.common import heading, longer_by
from runner.backends.pytorch import Eager
from runner.reporting import confirmation, stored

JOB = ("workload=encoder", "model=distilbert_sst2", "hardware=cpu", "data.limit=32")
# With the command's own start and its logging, that keeps it within two minutes.
BUDGET_S = 112


@dataclasses.dataclass(frozen=True)
class Slowed(Eager):
    percent: float | None = None  # null and 0 are two names for one setting

    def load(self, harness, head):
        model = super().load(harness, head)
        model.forward = longer_by((self.percent or 0) / 100)(model.forward)
        return model


def runner(*arguments):
    command = [sys.executable, "-m", "runner", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr


def sweep(percent, folder):
    backend = (
        "optimization._target_=benchmarks.confirm.Slowed",
        f"+optimization.percent=null,{percent}",
    )
    runner("-m", *JOB, *backend, "timing.runs=3", f"output_dir={folder}")


def confirm(swept, folder):
    """On a copy of the sweep, so that no attempt has another's rounds."""
    shutil.copytree(swept, folder)
    start = time.monotonic()
    runner("confirm", folder, "--budget-s", BUDGET_S)
    seconds = time.monotonic() - start
    (result,) = confirmation.finished(stored.read([folder]).results)
    shutil.rmtree(folder)
    verdict = str(confirmation.deciding(confirmation.stored_standings(result)).verdict)
    if verdict == "faster":
        verdict += " (the slowed one)" if "percent" in result.facts.fastest else ""
    print(
        f"  {seconds:.0f} s, {result.metrics['rounds']} rounds: {result.facts.conclusion}",
        file=sys.stderr,
    )
    return verdict, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("percents", nargs="*", type=int, default=[0, 20, 5])
    parser.add_argument("--times", type=int, default=20)
    args = parser.parse_args()
    heading()
    for percent in args.percents:
        with tempfile.TemporaryDirectory() as name:
            sweep(percent, swept := Path(name, "swept"))
            verdicts, seconds = zip(
                *(confirm(swept, Path(name, "copy")) for _ in range(args.times)), strict=True
            )
        took = f"{median(seconds):.0f} s in the median, at most {max(seconds):.0f} s"
        print(f"{percent}% slower: {dict(Counter(verdicts))}; {took}", flush=True)
