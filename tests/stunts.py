"""A workload whose worker ends in the way that a test asks for."""

import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from runner.bench import Bench
from runner.job import Workload
from runner.result import Measurement
from runner.system import machine


@dataclass(frozen=True)
class Stunt(Workload):
    act: str
    note: str

    libraries = ()

    def run(self, job, session):
        return session.repeat(job, perform)


def perform(job, channel):
    act = job.workload.act
    if act == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if act == "exhaust":
        bytearray(2**60)
    if act == "leak":
        print(os.environ["HF_TOKEN"])
        raise ValueError(f"rejected {os.environ['HF_TOKEN']}")
    if act == "flaky" and not Path("mended").exists():
        raise ValueError("not yet")
    if act == "kill_task":  # as a scheduler or the system would
        os.kill(os.getppid(), signal.SIGKILL)
    if act == "hang":
        child = subprocess.Popen(["sleep", "600"])
        Path("pids.partial").write_text(f"{os.getpid()} {child.pid}")
        Path("pids.partial").rename("pids")
        time.sleep(600)

    def call(_):
        with Path("turns").open("a") as file:
            file.write(f"({job.precision.name}")
            file.flush()
            time.sleep(0.002)
            file.write(")")

    bench = Bench(job.timing, call, count=lambda *_: {"items": 1}, team=channel)
    samples = bench.run([None])
    return Measurement(
        metrics={"peak_rss_bytes": machine.peak_rss_bytes()},
        samples={name: [values] for name, values in samples.items()},
        outputs=[{"prompt": "p", "output": job.workload.note}],
        observed={"pid": os.getpid(), "omp": os.environ.get("OMP_NUM_THREADS")},
    )


@dataclass(frozen=True)
class Nap(Workload):
    """An item takes the milliseconds that naps.json lists for the batch size."""

    batch_size: int
    team: bool

    libraries = ()

    def run(self, job, session):
        return session.repeat(job, nap)


def nap(job, channel):
    with Path("pids").open("a") as file:
        file.write(f"{os.getpid()}\n")
    ms = json.loads(Path("naps.json").read_text())[job.workload.batch_size - 1]
    ms *= float(os.environ.get("NAP_FACTOR", 1))
    team = {"team": channel} if job.workload.team else {}
    bench = Bench(job.timing, time.sleep, count=lambda *_: {"items": 1}, **team)
    return Measurement(samples={name: [own] for name, own in bench.run([ms / 1000]).items()})
