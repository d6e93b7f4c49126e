"""Times a candidate and its baseline with their runs interleaved, and compares their speed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

from runner import stats
from runner.backends.served import UNKNOWN
from runner.channel import Channel
from runner.execution import summary
from runner.job import Job
from runner.result import Measurement
from runner.schema import locate
from runner.session import Session
from runner.system import machine
from runner.workloads import inference

# Of the free memory, the share that both sides together may be expected to take.
_ROOM = 0.8


def sides_of(job: Job) -> dict[str, Job]:
    return {"baseline": job.as_baseline(), "candidate": job}


def fit_together(alone: list[Measurement], gpu_memory_bytes: float) -> bool:
    """Whether both sides can stay loaded, by the peaks that each reached alone."""

    def total(name: str) -> float:
        return sum(max(m.metrics.get(name, 0), m.metrics.get(f"load_{name}", 0)) for m in alone)

    def may_be_on_gpu(side: Measurement) -> bool:
        device, is_started = side.observed.get("device", ""), "peak_rss_bytes" in side.metrics
        return "cuda" in device or bool(gpu_memory_bytes and is_started and device == UNKNOWN)

    on_gpu = list(filter(may_be_on_gpu, alone))
    return (
        total("peak_rss_bytes") <= _ROOM * machine.available_bytes()
        and total("peak_cuda_reserved_bytes") <= _ROOM * gpu_memory_bytes
        # Some back ends give no peak for the GPU, so it is not known whether both fit.
        and all("peak_cuda_reserved_bytes" in side.metrics for side in on_gpu)
        and not any(side.observed.get("offloaded") for side in alone)
    )


@dataclass
class Rounds:
    """`timing.processes` of them; fewer, but two, where one more would pass `ends_at`."""

    jobs: dict[str, Job]
    ends_at: float = math.inf  # in the job's seconds

    @property
    def limit(self) -> int:
        return next(iter(self.jobs.values())).timing.processes

    def numbers(self, session: Session) -> Iterator[int]:
        longest = 0.0
        for number in range(self.limit):
            start = session.elapsed_s
            if number >= 2 and start + longest > self.ends_at:
                return
            yield number
            longest = max(longest, session.elapsed_s - start)


def compare_speed(
    rounds: Rounds, session: Session, alone: dict[str, Measurement], **options: Any
) -> Measurement:
    """Times the sides in rounds, each with fresh processes. `options` go to their `measure`.

    Where the peaks in `alone` allow it, the sides alternate run by run, so that noise hits both
    alike. Otherwise one ends before the other starts. The first side changes with each round.
    """
    jobs, free = rounds.jobs, session.result.environment.get("gpu_free_bytes", 0)
    # Under a device map, each side spreads itself by the memory that it finds free.
    together = fit_together(
        list(alone.values()), 0 if jobs["candidate"].hardware.device_map else free
    )
    parts: dict[str, list[Measurement]] = {side: [] for side in jobs}
    for number in rounds.numbers(session):
        order = list(jobs)[:: -1 if number % 2 else 1]
        stage = f"timing, round {number + 1} of {rounds.limit}"
        for group in [order] if together else [[side] for side in order]:
            running = {side: jobs[side] for side in group}
            for side, part in session.call_sides(
                running, inference.measure, stage, **options
            ).items():
                parts[side].append(part)

    both = Measurement()
    for side in jobs:
        pooled = summary.pool(parts[side])
        session.save_inner(side, jobs[side], pooled)
        both.include(pooled, f"{side}.")
        both.warn(*(f"{side.capitalize()}: {warning}" for warning in pooled.warnings))
    both.observed = parts["candidate"][0].observed | {
        "turns": "run by run" if together else "process by process",
        "baseline": parts["baseline"][0].observed,
    }
    tokens = jobs["candidate"].get("workload.new_tokens")
    both.metrics |= speedup(both.samples["baseline.run_ms"], both.samples["candidate.run_ms"])
    if tokens and not both.observed.get("whole_transcripts"):
        both.observed["timed_tokens"] = tokens
        _allow_for_lengths(both)
    if rounds.limit == 1:
        both.warn("One round gives the speedup no interval. Raise timing.processes.")
    return both


def paced(
    job: Job,
    channel: Channel,
    timed: str,
    passes: dict[str, int],
    turns: int,
    options: dict[str, Any],
) -> Measurement:
    """Calls any workload's worker function, with turns of the length that the parent chose."""
    channel.passes, channel.turns = passes[channel.name], turns
    measurement: Measurement = locate(timed)(job, channel, **options)
    return measurement


def _allow_for_lengths(both: Measurement) -> None:
    """A server may ignore the fixed length, and must not gain by stopping early."""
    old, new = (both.metrics.get(f"{side}.output_tokens") for side in ("baseline", "candidate"))
    if old and new and old != new:
        for name in both.metrics.keys() & {"speedup", "speedup_low", "speedup_high"}:
            both.metrics[name] *= new / old
        both.warn(
            f"In a timed run the baseline gave {old:,} tokens and the candidate {new:,}, so the "
            "speedup is that of the time for a token."
        )


def speedup(baseline: list[list[float]], candidate: list[list[float]]) -> dict[str, float]:
    """From the run times of each round's two processes. The round is the sample, not the run."""
    ratios = [
        median(old / new for old, new in zip(*processes, strict=False))
        for processes in zip(baseline, candidate, strict=True)
    ]
    return stats.with_factor("speedup", geometric_mean(ratios), stats.error_factor(ratios))
