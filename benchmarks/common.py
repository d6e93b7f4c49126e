"""Shared by the benchmarks."""

import contextlib
import importlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from runner.channel import Channel
from runner.config.compose import compose_jobs
from runner.execution.speedup import of_rounds
from runner.inputs import spool
from runner.job import Job
from runner.metric import figure
from runner.result import Measurement, Result
from runner.session import Session, run_job
from runner.system import machine


def heading() -> None:
    kind = "AVX-512 bf16" if "avx512_bf16" in machine.instruction_sets() else "no AVX-512 bf16"
    print(f"{machine.cpu_model()}, {machine.usable_cores()} cores, {kind}", flush=True)


@contextlib.contextmanager
def longer_by(share: float) -> Iterator[None]:
    """Makes a block or a function slower, by a busy wait."""
    start = time.perf_counter()
    yield
    end = start + (1 + share) * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass


def result_of(*overrides: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return run_job(compose_jobs(overrides)[0], Path(folder, "job"))


def measure(*overrides: str) -> dict[str, float]:
    """The metrics of one job, which must be `ok`."""
    result = result_of(*overrides)
    assert result.status == "ok", result.error
    return result.metrics


def bare_runs(call: Callable[[], Any], job: Job, channel: Channel) -> Measurement:
    """A plain loop with a plain clock, interleaved with the workload on the other side."""
    with channel.turn():
        pass  # in which a back end would compile
    with channel.turn():
        for _ in range(job.timing.warmup):
            call()
    times = []
    for _ in range(job.timing.runs):
        with channel.turn():
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1000)
        channel.gather_side()
    return Measurement(samples={"run_ms": [times]})


def interleaved(
    jobs: dict[str, Job], function: Callable[..., Measurement], rounds: int, **arguments: Any
) -> dict[str, list[Measurement]]:
    """Each round starts a fresh process for each side, and the sides are interleaved run by run.

    `function(job, channel, names, **arguments)` finds its side as `names[channel.side]`.
    """
    # A worker imports the function by its module's name, which cannot be __main__.
    module = importlib.import_module(sys.modules[function.__module__].__spec__.name)
    found: dict[str, list[Measurement]] = {name: [] for name in jobs}
    with tempfile.TemporaryDirectory() as folder:
        first = next(iter(jobs.values()))
        spool.write(first, Path(folder))
        for number in range(rounds):
            names = list(jobs)[:: -1 if number % 2 else 1]
            parts = Session(first, Path(folder), Path(folder)).call_sides(
                {name: jobs[name] for name in names},
                getattr(module, function.__name__),
                names=names,
                **arguments,
            )
            for name, part in parts.items():
                found[name].append(part)
    return found


def time_ratio(first: list[Measurement], second: list[Measurement]) -> str:
    """The first side's time over the second's, with its 95% interval."""
    runs = ([part.samples["run_ms"][0] for part in side] for side in (first, second))
    return figure(speedup(*runs), "speedup")


def speedup(first: list[list[float]], second: list[list[float]]) -> dict[str, float]:
    """The second side's over the first. Takes each side's run times, round by round."""
    return of_rounds(*([[[ms] for ms in runs] for runs in side] for side in (first, second)))
