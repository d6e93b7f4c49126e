"""A probe is one module and one YAML file, and what it costs is in no time."""

import contextlib
import os
from pathlib import Path

import pytest
from conftest import command, results
from test_bench import make_bench

from runner.channel import Alone
from runner.job import Timing

PAGES = 2000
MODULE = f"""
import contextlib
import mmap
import resource
from dataclasses import dataclass

from runner.bench import Bench
from runner.metric import Metric
from runner.probe import Probe
from runner.result import Measurement
from runner.workloads.timed import TimedCall, TimedWorkload

FAULTS = Metric("page_faults_per_item", "page faults an item", better="lower", pooling="median")


@dataclass
class PageFaults(Probe):
    skipped_seed: int
    faults = 0

    def applies(self, job):
        return job.seed != self.skipped_seed

    @contextlib.contextmanager
    def around_call(self):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        yield
        self.faults += resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def record(self, measurement):
        measurement.record(FAULTS, self.faults / sum(measurement.samples["items"][0]))


@dataclass(frozen=True)
class Touch(TimedWorkload):
    libraries = ()

    def timed_call(self, job, session):
        return TimedCall(job, measure)


def touch(pages):
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for page in range(pages):
            memory[page * mmap.PAGESIZE] = 1


def measure(job, channel):
    bench = Bench(job.timing, touch, lambda *_: {{"items": 1}}, prepare=touch, team=channel)
    bench.warm_up([{PAGES}])
    return Measurement(samples={{name: [own] for name, own in bench.run([{PAGES}]).items()}})
"""


@pytest.mark.slow
def test_a_plug_ins_probe_counts_what_the_timed_calls_do_and_nothing_else(own_folder):
    files = {
        "faults-1.dist-info/METADATA": "Name: faults\nVersion: 1\n",
        "faults-1.dist-info/entry_points.txt": "[runner.config]\nown = faults\n",
        "faults/__init__.py": MODULE,
        "faults/conf/probe/faults.yaml": "_target_: faults.PageFaults\nskipped_seed: 2\n",
        "faults/conf/workload/touch.yaml": "_target_: faults.Touch\n",
    }
    for name, text in files.items():
        (path := Path("site", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    site = os.pathsep.join([str(Path("site").absolute()), os.environ.get("PYTHONPATH", "")])
    given = ("workload=touch", "hardware=cpu", "timing.runs=3", "timing.warmup=2", "seed=1,2")
    done = command("-m", *given, PYTHONPATH=site)
    probed, skipped = (result["metrics"] for result in results())
    assert probed["page_faults_per_item"] == pytest.approx(PAGES, rel=0.05)
    assert "page_faults_per_item" not in skipped
    assert "page faults an item" in done.stdout


@pytest.mark.parametrize("workers", [1, 2])
def test_a_slow_probe_is_in_no_latency_and_in_no_run(workers):
    team = Alone()
    team.gather_side = lambda value: [value] * workers
    bench, clock = make_bench(Timing(runs=1), [1, 1], team=team)

    class Slow:
        @contextlib.contextmanager
        def around_call(self):
            clock.now += 50
            yield
            clock.now += 70

    team.probes = [Slow()]
    samples = bench.run([None, None])
    assert clock.now == 242
    assert (samples["latency_ms"], samples["run_ms"]) == ([1000, 1000], [2000])
