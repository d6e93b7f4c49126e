"""The one driver that times several sides against each other, for agreement, tune and confirm.

In a round, each side gets fresh processes. Where they fit in memory together, they take turns, so
that noise hits all alike. Otherwise one ends before the next starts.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.backends.served import UNKNOWN
from runner.channel import Channel
from runner.job import Job, Timing
from runner.result import Measurement
from runner.schema import locate, path_of
from runner.session import Session
from runner.system import machine
from runner.workloads.timed import TimedCall

# A turn is long beside the wait for the other side's threads, and short beside a machine's drift.
TURN_S = 0.15
# For each side in a paced round. Processes differ, so more rounds tell more than longer ones.
TIMED_S = 3.0
_MIN_RUNS = 3  # for a median
_MEMORY_SHARE = 0.8  # of what is free, for all the sides together

Round = dict[str, Measurement]  # by side


class Pace(NamedTuple):
    """What the sides do in a round, in place of their own `timing`."""

    runs: int
    turns: int  # in a run
    passes: dict[str, int]  # that each side makes over its batches in a run


def pace_of(run_s: Mapping[str, float]) -> Pace:
    """Takes each side's known time for a run. Sides within a factor of two do the same work.

    A side that is far shorter, such as one call at a small batch size, repeats its batches until
    it is about as long as the others, or fills the round.
    """
    span_s = min(max(run_s.values()), 2 * TIMED_S)
    repeats = {side: max(1, int(span_s / seconds)) for side, seconds in run_s.items()}
    shortest_s = min(seconds * repeats[side] for side, seconds in run_s.items())
    passes = math.ceil(TURN_S / shortest_s)
    runs = math.ceil(TIMED_S / (shortest_s * passes))
    return Pace(
        runs=max(runs, _MIN_RUNS) if runs > 1 else 1,
        turns=max(1, int(shortest_s / TURN_S)),
        passes={side: passes * count for side, count in repeats.items()},
    )


@dataclass
class Rounds:
    session: Session
    # A side that is given as a Job times itself in its own way, as a load test does.
    sides: Mapping[str, TimedCall | Job]
    together: bool  # whether they take turns: see `fit_together`
    options: dict[str, Any] = field(default_factory=dict)  # for each side's function
    pace: Pace | None = None
    last_s: float = field(default=0.0, init=False)  # what the latest round took

    def each(
        self, done: int = 0, limit: float = math.inf, ends_at: float = math.inf
    ) -> Iterator[Round]:
        """Yields each round as it ends, so that the caller can store it, or stop.

        It goes on after `done` stored rounds, up to `limit` in all, and starts none that would end
        after `ends_at`, in the job's seconds. That goes by the latest round, since the first may
        have had to export or compile.
        """
        of_limit = f" of {limit}" if limit < math.inf else ""
        while done < limit and self.session.elapsed_s + self.last_s < ends_at:
            yield self.run(done, f"timing, round {done + 1}{of_limit}")
            done += 1

    def run(self, done: int, stage: str) -> Round:
        """Runs the round that follows `done` others."""
        start_s = self.session.elapsed_s
        measured = self._measure(done, stage)
        self.last_s = self.session.elapsed_s - start_s
        if self.pace and self.together and not all(m.took_turns for m in measured.values()):
            self.together = False  # their Bench has no team, so they ran at the same time
            return self.run(done, stage)
        return measured

    def _measure(self, done: int, stage: str) -> Round:
        names, first = list(self.sides), done % len(self.sides)
        measured: Round = {}
        waiting: dict[str, TimedCall] = {}
        for name in names[first:] + names[:first]:  # each side is first as often as any other
            side = self.sides[name]
            if isinstance(side, Job):
                measured[name] = side.workload.run(side, self.session)
            elif self.together:
                waiting[name] = side
            else:
                measured |= self._time({name: side}, stage)
        if waiting:
            measured |= self._time(waiting, stage)
        return {name: measured[name] for name in names}

    def _time(self, calls: dict[str, TimedCall], stage: str) -> Round:
        if not self.pace:
            (function,) = {call.function for call in calls.values()}
            jobs = {name: call.job for name, call in calls.items()}
            return self.session.call_sides(jobs, function, stage, **self.options)
        # Workers wait for each other after a turn, which must not happen more often than in a job.
        has_workers = any(
            isinstance(side, TimedCall) and side.job.workload.worker_count > 1
            for side in self.sides.values()
        )
        return self.session.call_sides(
            {name: _with_runs(call.job, self.pace.runs) for name, call in calls.items()},
            _paced,
            stage,
            functions={name: path_of(call.function) for name, call in calls.items()},
            passes=self.pace.passes,
            turns=1 if has_workers else self.pace.turns,
            options=self.options,
        )


def turns_of(measured: Round) -> str:
    """How a round was interleaved, for `observed`."""
    took_turns = all(side.took_turns for side in measured.values())
    return "run by run" if took_turns else "process by process"


def _with_runs(job: Job, runs: int) -> Job:
    """A job that asked for no warm-up gets the usual one, since every round is a cold start.

    A paced round gives only times, so no probe adds to it.
    """
    timing = Timing(runs=runs, warmup=job.timing.warmup or None)
    return dataclasses.replace(job, timing=timing, probes=[])


def _paced(
    job: Job,
    channel: Channel,
    functions: dict[str, str],
    passes: dict[str, int],
    turns: int,
    options: dict[str, Any],
) -> Measurement:
    """Runs in a worker: calls its side's function, with the turns that the parent chose."""
    channel.passes, channel.turns = passes[channel.name], turns
    measurement: Measurement = locate(functions[channel.name])(job, channel, **options)
    return measurement


def fit_together(jobs: Sequence[Job], alone: Sequence[Measurement], gpu_free_bytes: float) -> bool:
    """Whether all the sides can stay loaded, by the peaks that each reached alone."""
    if any(job.hardware.device_map for job in jobs):
        gpu_free_bytes = 0  # each side spreads itself over the memory that it finds free
    for side in alone:
        if side.facts.offloaded:
            return False
        is_started_server = side.facts.device == UNKNOWN and "peak_rss_bytes" in side.metrics
        may_be_on_gpu = side.facts.is_cuda or (gpu_free_bytes > 0 and is_started_server)
        if may_be_on_gpu and "peak_cuda_reserved_bytes" not in side.metrics:
            return False  # its back end gives no peak, so it is not known whether all fit

    def total(peak: str) -> float:
        return sum(max(m.metrics.get(peak, 0), m.metrics.get(f"load_{peak}", 0)) for m in alone)

    return (
        total("peak_rss_bytes") <= _MEMORY_SHARE * machine.available_bytes()
        and total("peak_cuda_reserved_bytes") <= _MEMORY_SHARE * gpu_free_bytes
    )
