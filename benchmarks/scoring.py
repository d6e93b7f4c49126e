"""What do a trivial scorer and the reports add to a job? python -m benchmarks.scoring [overrides]

Two runs of one command differ by more than that. So the whole command runs in one process, with a
clock around each step that decodes, carries, scores or reports the answers. That is an upper
bound: a job with no scorer also decodes its first 1,000 answers, and writes its reports.
"""

import collections
import contextlib
import csv
import io
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.common import heading
from runner import session
from runner.__main__ import main
from runner.channel import Alone
from runner.reporting import stored
from runner.sweep.sweep import Sweep
from runner.workloads import score
from runner.workloads.shard import Shard

TARGET = 0.05
USUAL = Path(__file__).absolute().parents[1] / "runner/inputs/comments.csv"
# A fast model in one run, whose answers are large.
JOB = ("workload=encoder", "model=minilm", "hardware=cpu", "timing.runs=1", "timing.warmup=0")
STEPS = {
    "loading the scorer": (score, "check_scorer"),
    "decoding and carrying": (Shard, "_save"),
    "scoring": (score, "add_score"),
    "reports": (Sweep, "_write_views"),
}


class InThisProcess(session.Session):
    def call_sides(self, jobs, function, stage="", light=False, **arguments):
        channel = Alone()
        channel.scratch = self.scratch
        return {name: function(job, channel, **arguments) for name, job in jobs.items()}


def clocked(function, seconds, step):
    def call(*arguments, **keywords):
        start = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            seconds[step] += time.perf_counter() - start

    return call


def measure(copies, overrides):
    """Returns the number of texts, and the seconds of each step and of the whole command."""
    with USUAL.open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    seconds = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(folder))
        Path("texts.txt").write_text("\n".join(" ".join(text.split()) for text in texts * copies))
        Path("trivial.py").write_text("def score(text, answer, reference):\n    return 1\n")
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch.object(session, "Session", InThisProcess))
        for step, (owner, name) in STEPS.items():
            timed = clocked(getattr(owner, name), seconds, step)
            stack.enter_context(mock.patch.object(owner, name, timed))
        command = [*JOB, "data.path=texts.txt", "task.scorer=trivial:score", *overrides]
        assert clocked(main, seconds, "command")(command) == 0
        (result,) = stored.read([Path("outputs")]).results
    return result.facts.data_texts, dict(seconds)


if __name__ == "__main__":
    heading()
    shares = []
    for copies in (1, 10):
        with ProcessPoolExecutor(1) as fresh:  # so that the libraries' imports count each time
            count, seconds = fresh.submit(measure, copies, sys.argv[1:]).result()
        whole = seconds.pop("command")
        shares.append(sum(seconds.values()) / (whole - sum(seconds.values())))
        steps = ", ".join(f"{step} {value:.2f} s" for step, value in seconds.items())
        print(f"{count:,} texts, {whole:.1f} s: {steps}; they add {shares[-1]:.1%}", flush=True)
    sys.exit(max(shares) > TARGET)
