"""A candidate's speed beside its baseline's, from rounds in which both do the same work."""

from collections.abc import Sequence
from typing import Any

from runner.execution import speedup, summary
from runner.job import Job
from runner.result import Measurement
from runner.session import Session
from runner.workloads import inference
from runner.workloads.rounds import Round, Rounds, fit_together, turns_of
from runner.workloads.timed import TimedCall

SIDES = ("baseline", "candidate")


def driver(
    session: Session, jobs: dict[str, Job], alone: dict[str, Measurement], **options: Any
) -> Rounds:
    """`alone` holds the peaks that each side reached. `options` go to `inference.measure`."""
    gpu_free_bytes = session.result.environment.get("gpu_free_bytes", 0)
    together = fit_together(list(jobs.values()), list(alone.values()), gpu_free_bytes)
    calls = {side: TimedCall(job, inference.measure) for side, job in jobs.items()}
    return Rounds(session, calls, together, options)


def compare(session: Session, jobs: dict[str, Job], rounds: Sequence[Round]) -> Measurement:
    """Returns each side's figures and the speedup, and saves each side as a result of its own."""
    both = Measurement()
    for side in SIDES:
        pooled = summary.pool([measured[side] for measured in rounds])
        session.save_inner(side, jobs[side], pooled)
        both.include(pooled, f"{side}.")
        both.warn(*(f"{side.capitalize()}: {warning}" for warning in pooled.warnings))
    baseline, candidate = rounds[0]["baseline"], rounds[0]["candidate"]
    both.observed = candidate.observed | {
        "turns": turns_of(rounds[0]),
        "baseline": baseline.observed,
    }

    unit = "items"
    if candidate.new_tokens:
        both.observed["timed_tokens"] = candidate.new_tokens
        unit = _unit_of_generation(both, rounds)
    old = [speedup.costs(measured["baseline"].samples, unit) for measured in rounds]
    new = [speedup.costs(measured["candidate"].samples, unit) for measured in rounds]
    both.metrics |= speedup.of_rounds(old, new)
    if jobs["candidate"].timing.processes == 1:
        both.warn("One round gives the speedup no interval. Raise timing.processes.")
    return both


def _unit_of_generation(both: Measurement, rounds: Sequence[Round]) -> str:
    """A server may ignore the fixed length, and must not gain by stopping early."""
    parts = [measured[side] for measured in rounds for side in SIDES]
    if not all(speedup.costs(part.samples, "output_tokens") for part in parts):
        return "items"
    old, new = both.metrics["baseline.output_tokens"], both.metrics["candidate.output_tokens"]
    if old != new:
        both.warn(
            f"In a timed run the baseline gave {old:,} tokens and the candidate {new:,}, so the "
            "speedup is that of the time for a token."
        )
    return "output_tokens"
