"""How often is a verdict false, and how often is a true slowdown of 20% called?

python -m benchmarks.verdicts [compare] [agreement] [agreement-slowed]
"""

import dataclasses
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import heading, longer_by
from runner.backends.pytorch import Eager
from runner.config.compose import compose_jobs
from runner.reporting.comparison import Comparison
from runner.reporting.difference import Verdict
from runner.session import run_job
from runner.workloads import tokenizer

TIMES = 20
SLOWED = "VERDICTS_SLOWED"
# 300 fresh processes, so the work is a tokenizer's, which starts in a tenth of a model's time.
COMPARED = ("workload=tokenizer", "workload._target_=benchmarks.verdicts.Tokenizer")
COMPARED += ("timing.processes=5", "timing.warmup=3", "timing.max_seconds=0.5")
AGREED = ("workload=agreement", "model=minilm", "hardware=cpu", "data.limit=8")
AGREED += ("timing.warmup=1", "timing.max_seconds=0.5")


class Tokenizer(tokenizer.Tokenizer):
    """The same config, slowed by its environment, as a library's upgrade would do it."""

    def timed_call(self, job, session):
        return super().timed_call(job, session)._replace(function=tokenize)


def tokenize(job, channel):
    from runner.workloads.tokenizer.libraries import HuggingFace

    if os.environ.get(SLOWED):
        HuggingFace.encode = longer_by(0.2)(HuggingFace.encode)
    return tokenizer.measure(job, channel)


@dataclasses.dataclass(frozen=True)
class SlowedBackend(Eager):
    def load(self, harness, head):
        model = super().load(harness, head)
        model.forward = longer_by(0.2)(model.forward)
        return model


def run(job):
    with tempfile.TemporaryDirectory() as folder:
        result = run_job(job, Path(folder))
    assert result.status == "ok", result.error
    return result


def by_compare():
    (job,) = compose_jobs(COMPARED)
    said = {"itself": Counter(), "20% slower": Counter()}
    for _ in range(TIMES):
        same, old = run(job), run(job)
        os.environ[SLOWED] = "1"
        slower = run(job)
        del os.environ[SLOWED]
        for counter, new in zip(said.values(), (same, slower), strict=True):
            (pair,) = Comparison.of([old], [new]).pairs
            counter[Verdict.of(pair.difference.metrics)] += 1
    for name, counter in said.items():
        print(f"compare, against {name}: {dict(counter)}", flush=True)


def by_agreement(is_slowed):
    (job,) = compose_jobs(AGREED)
    if is_slowed:
        slowed = dataclasses.replace(job.optimization, _target_="benchmarks.verdicts.SlowedBackend")
        job = dataclasses.replace(job, optimization=slowed)
    said = Counter()
    for _ in range(TIMES):
        said[Verdict.of(run(job).metrics)] += 1
        print(dict(said), file=sys.stderr, flush=True)
    print(f"agreement, against {'20% slower' if is_slowed else 'itself'}: {dict(said)}", flush=True)


if __name__ == "__main__":
    heading()
    for part in sys.argv[1:] or ("compare", "agreement", "agreement-slowed"):
        by_compare() if part == "compare" else by_agreement(part == "agreement-slowed")
