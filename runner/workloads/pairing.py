"""Times a candidate and its baseline in turns, and compares their speed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import TYPE_CHECKING, Any

from runner import machine, stats, summary
from runner.job import Job
from runner.result import Measurement

if TYPE_CHECKING:
    from runner.session import Session

# Of the free memory, the share that both sides together may be expected to take.
_ROOM = 0.8


def sides_of(job: Job) -> dict[str, Job]:
    return {"baseline": job.as_baseline(), "candidate": job}


def fit_together(alone: list[Measurement], gpu_memory_bytes: float) -> bool:
    """Whether both sides can stay loaded, by the peaks that each reached alone."""

    def peak(side: Measurement, name: str) -> float:
        return max(side.metrics.get(name, 0), side.metrics.get(f"load_{name}", 0))

    # ONNX Runtime gives no peak for the GPU, so there it is not known whether both fit.
    unknown = any(side.observed.get("provider", "").startswith("CUDA") for side in alone)
    return (
        sum(peak(side, "peak_rss_bytes") for side in alone) <= _ROOM * machine.available_bytes()
        and sum(peak(side, "peak_cuda_reserved_bytes") for side in alone)
        <= _ROOM * gpu_memory_bytes
        and not unknown
        and not any(m.observed.get("offloaded") for m in alone)
    )


@dataclass
class Rounds:
    """`timing.processes` of them; fewer, but two, where one more would pass `ends_at`."""

    jobs: dict[str, Job]
    ends_at: float = math.inf  # in the job's seconds

    @property
    def most(self) -> int:
        return next(iter(self.jobs.values())).timing.processes

    def numbers(self, session: Session) -> Iterator[int]:
        longest = 0.0
        for number in range(self.most):
            start = session.elapsed_s
            if number >= 2 and start + longest > self.ends_at:
                return
            yield number
            longest = max(longest, session.elapsed_s - start)


def compare_speed(
    job: Job,
    session: Session,
    function: Callable[..., Measurement],
    alone: dict[str, Measurement],
    **arguments: Any,
) -> Measurement:
    """Of a job and its baseline."""
    return compare_sides(Rounds(sides_of(job)), session, function, alone, **arguments)


def compare_sides(
    rounds: Rounds,
    session: Session,
    function: Callable[..., Measurement],
    alone: dict[str, Measurement],
    **arguments: Any,
) -> Measurement:
    """Times `function` in rounds, each with fresh processes for either side.

    Where the peaks in `alone` allow it, the sides take turns run by run, so that noise hits both
    alike. Otherwise one ends before the other starts. The first side changes with each round.
    """
    # Under a device map, each side spreads itself by the memory that it finds free.
    jobs = rounds.jobs
    free = (
        0
        if jobs["candidate"].hardware.device_map
        else session.result.environment.get("gpu_free_bytes", 0)
    )
    together = fit_together(list(alone.values()), free)
    parts: dict[str, list[Measurement]] = {side: [] for side in jobs}
    for number in rounds.numbers(session):
        order = list(jobs)[:: -1 if number % 2 else 1]
        for group in [order] if together else [[side] for side in order]:
            stage, some = (
                f"timing, round {number + 1} of {rounds.most}",
                {s: jobs[s] for s in group},
            )
            for side, part in session.call_sides(some, function, stage, **arguments).items():
                parts[side].append(part)

    found = Measurement()
    for side in jobs:
        pooled = summary.pool(parts[side])
        session.save_inner(side, jobs[side], pooled)
        found.metrics |= {f"{side}.{name}": value for name, value in pooled.metrics.items()}
        found.samples |= {f"{side}.{name}": lists for name, lists in pooled.samples.items()}
        found.warnings += [f"{side.capitalize()}: {warning}" for warning in pooled.warnings]
    found.observed = parts["candidate"][0].observed | {
        "turns": "run by run" if together else "process by process",
        "baseline": parts["baseline"][0].observed,
    }
    found.metrics |= speedup(found.samples["baseline.run_ms"], found.samples["candidate.run_ms"])
    if rounds.most == 1:
        found.warnings.append("One round gives the speedup no interval. Raise timing.processes.")
    return found


def speedup(baseline: list[list[float]], candidate: list[list[float]]) -> dict[str, float]:
    """From the run times of each round's two processes. The round is the sample, not the run."""
    ratios = [
        median(old / new for old, new in zip(*processes, strict=False))
        for processes in zip(baseline, candidate, strict=True)
    ]
    return stats.with_factor("speedup", geometric_mean(ratios), stats.error_factor(ratios))
