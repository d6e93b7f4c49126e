"""Whether a candidate gives its baseline's answers, and what it saves."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from runner.errors import IncomparableError, UnsupportedError
from runner.execution import speedup, summary
from runner.inputs import spool
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count, Share
from runner.session import Session
from runner.tasks.task import Comparison, Task
from runner.workloads import gate, inference, rounding
from runner.workloads.encoder import Encoder, EncoderKeys
from runner.workloads.generation import Generation, GenerationKeys
from runner.workloads.predictions import Predictions
from runner.workloads.rounds import Round, Rounds, fit_together
from runner.workloads.timed import TimedCall

_CHECKED_FOR_REPEATS = 100_000
_MIN_ROUNDS = 2  # for an interval


@dataclass(frozen=True)
class Agreement(GenerationKeys, EncoderKeys, Workload):
    """It has the keys of both workloads. The model's task decides which of them apply."""

    batch_size: Count | None  # type: ignore[assignment]
    min_agreement: Share | None
    timed_items: Count | None
    timed_tokens: Count | None

    usual_model = "google/flan-t5-small"
    uses_baseline = takes_media = takes_server = True
    columns: ClassVar[tuple[str, ...]] = (
        "speedup",
        "exact_match_rate",
        "top1_agreement",
        "kl_mean",
        "kl_top20_mean",
        "cosine_mean",
        "neighbor_overlap",
        "rank_correlation",
    )
    tuning_keys: ClassVar[tuple[str, ...]] = (
        *(*Encoder.tuning_keys, *Generation.tuning_keys),
        *("min_agreement", "timed_items"),
    )

    @property
    def builtin_texts(self) -> str | None:
        # Only the comments have labels, so only they pass the check of every data key.
        return None if self.input_tokens else "comments.csv"

    def narrow(self, job: Job, task: Task, session: Session) -> Job:
        """Returns the job with the workload that runs its task, and reads that one's texts."""
        if isinstance(task, Generation.task_type):
            if self.workers > 1:
                raise UnsupportedError("Workers are for encoders. Unset workload.workers.")
            job = job.narrowed(Generation, batch_size=self.batch_size or 1)
        elif self.input_tokens or self.resident:
            raise UnsupportedError("input_tokens and resident are for generation. Unset them.")
        else:
            job = job.narrowed(Encoder)
        job = replace(job, workload=inference.of(job).for_task(task))
        inference.check_servers(job, session)
        self.read_inputs(job, task, session)
        inference.of(job).check_workers(session)
        return job

    def read_inputs(self, job: Job, task: Task, session: Session) -> None:
        inference.read_inputs(job, task, session)

    def plan(self, job: Job, session: Session) -> Measurement:
        job = self.narrow(job, inference.task_of(job, session), session)
        for side in sides_of(job).values():
            session.rehearse(side, inference.measure)
        return Measurement()

    def run(self, job: Job, session: Session) -> Measurement:
        task = inference.task_of(job, session)
        job = self.narrow(job, task, session)
        workload, jobs = inference.of(job), sides_of(job)
        alone = {side: answer(session, side, jobs[side], "fidelity") for side in jobs}
        comparison = compare(task, job, session.scratch, *alone.values())
        if self.min_agreement is not None:
            apply_gate(job, comparison, self.min_agreement)
        jobs, items = workload.for_timing(jobs, self.timed_items, self.timed_tokens)
        speed = compare_speed(session, jobs, alone, max_items=items)
        return join(speed, comparison, alone)


def sides_of(job: Job) -> dict[str, Job]:
    return {"baseline": job.as_baseline(), "candidate": job}


def answer(session: Session, side: str, job: Job, stage: str) -> Measurement:
    return session.call_sides({side: job}, inference.answer, stage, side=side)[side]


def compare(
    task: Task, job: Job, scratch: Path, baseline: Measurement, candidate: Measurement
) -> Comparison:
    """The workload's comparison, with all that a gate goes by."""
    workload = inference.of(job)
    comparison = workload.comparison(task, job, scratch, baseline, candidate)
    inputs = "prompts"
    if isinstance(workload, Encoder):
        inputs = "pairs" if next(spool.read(scratch)).pair else "texts"
        difference = rounding.largest_difference(
            Predictions(scratch, "baseline", baseline.workers),
            Predictions(scratch, "candidate", candidate.workers),
        )
        if math.isfinite(difference):
            comparison.metrics["output_difference_max"] = difference
    if job.workload.builtin_texts and (share := _distinct_share(scratch)) < 1:
        comparison.metrics["distinct_share"] = share
    comparison.observed.setdefault("compared", inputs)
    return comparison


def _distinct_share(scratch: Path) -> float:
    records = itertools.islice(spool.read(scratch), _CHECKED_FOR_REPEATS)
    hashes = [hash(repr(record.input)) for record in records]
    return len(set(hashes)) / len(hashes)


def check_comparable(comparison: Comparison, bound: float | None) -> None:
    """Raises IncomparableError where there is no agreement. Without a bound, the texts will do."""
    if "top1_agreement" in comparison.metrics:
        return
    if bound is not None or "exact_match_rate" not in comparison.metrics:
        fix = "" if comparison.is_vacuous else " Unset workload.min_agreement."
        raise IncomparableError(comparison.warnings[0] + fix)


def apply_gate(job: Job, comparison: Comparison, bound: float) -> None:
    if comparison.is_vacuous:
        comparison.metrics["gate_passed"] = 0
        comparison.observed["conclusion"] = "The gate is missed: there was nothing to compare."
        return
    check_comparable(comparison, bound)
    verdict = gate.judge(comparison.metrics, bound, comparison.observed["compared"])
    comparison.metrics["gate_passed"] = int(verdict.passed)
    conclusion = f"The gate is {'passed' if verdict.passed else 'missed'}: {verdict.reason}."
    if verdict.needed:
        conclusion += f" {how_to_get_evidence(job, verdict)}."
        if math.isfinite(verdict.needed):
            comparison.metrics["needed_items"] = verdict.needed
    comparison.observed["conclusion"] = conclusion


def how_to_get_evidence(job: Job, verdict: gate.Verdict) -> str:
    if verdict.needed == math.inf:
        return "Set workload.min_agreement below 1"
    if not job.workload.builtin_texts:
        return "Unset workload.input_tokens, which makes only one batch of prompts"
    return "Raise data.limit, or give data.path more" if job.data.limit else "Give data.path more"


def compare_speed(
    session: Session,
    jobs: dict[str, Job],
    alone: dict[str, Measurement],
    ends_at: float = math.inf,
    done: Sequence[Round] = (),
    on_round: Callable[[Round], None] | None = None,
    **options: Any,
) -> Measurement:
    """Times the baseline and the candidate in `timing.processes` rounds, with those in `done`.

    `alone` holds each side's peaks, and `options` go to `inference.measure`. From the third on, no
    round starts that would pass `ends_at`. `on_round` gets each new one as it ends.
    """
    gpu_free_bytes = session.result.environment.get("gpu_free_bytes", 0)
    together = fit_together(list(jobs.values()), list(alone.values()), gpu_free_bytes)
    calls = {side: TimedCall(job, inference.measure) for side, job in jobs.items()}
    driver, limit = Rounds(session, calls, together, options), jobs["candidate"].timing.processes
    rounds = list(done)
    for measured in driver.each(len(rounds), limit, ends_at, _MIN_ROUNDS):
        rounds.append(measured)
        if on_round:
            on_round(measured)

    both, first = Measurement(), rounds[0]
    for side, job in jobs.items():
        pooled = summary.pool([measured[side] for measured in rounds])
        session.save_inner(side, job, pooled)
        both.include(pooled, f"{side}.")
        both.warn(*(f"{side.capitalize()}: {warning}" for warning in pooled.warnings))
    both.observed = first["candidate"].observed | {
        "turns": driver.turns,
        "baseline": first["baseline"].observed,
    }
    tokens, unit = jobs["candidate"].get("workload.new_tokens"), "items"
    if tokens and not first["candidate"].facts.whole_transcripts:
        both.observed["timed_tokens"] = tokens
        unit = _unit_of_generation(both, rounds)
    old, new = (
        [speedup.costs(measured[side].samples, unit) for measured in rounds]
        for side in ("baseline", "candidate")
    )
    both.metrics |= speedup.of_rounds(old, new)
    if limit == 1:
        both.warn("One round gives the speedup no interval. Raise timing.processes.")
    return both


def _unit_of_generation(both: Measurement, rounds: Sequence[Round]) -> str:
    """A server may ignore the fixed length, and must not gain by stopping early."""
    sides = [side for measured in rounds for side in measured.values()]
    if not all(speedup.costs(side.samples, "output_tokens") for side in sides):
        return "items"
    old, new = both.metrics["baseline.output_tokens"], both.metrics["candidate.output_tokens"]
    if old != new:
        both.warn(
            f"In a timed run the baseline gave {old:,} tokens and the candidate {new:,}, so the "
            "speedup is that of the time for a token."
        )
    return "output_tokens"


def join(speed: Measurement, comparison: Comparison, alone: dict[str, Measurement]) -> Measurement:
    speed.include(comparison)
    speed.warn(*comparison.warnings)
    speed.outputs = comparison.outputs
    speed.observed |= comparison.observed | {"timed_items": speed.metrics["candidate.items"]}
    if "top1_agreement" in comparison.metrics:
        speed.observed["agreement_counts"] = comparison.counts
    for side, observed in (("candidate", speed.observed), ("baseline", speed.observed["baseline"])):
        # The timed calls had a fixed length, and scored no references.
        for key in alone[side].observed.keys() & {"decoding", "vocabulary"}:
            observed[key] = alone[side].observed[key]
    # These come from the pass over all the texts, which is also the one that exports.
    for side, part in alone.items():
        speed.definitions |= part.definitions
        speed.warn(*(f"{side.capitalize()}: {warning}" for warning in part.warnings))
        for name, value in part.metrics.items():
            stem = name.removesuffix("_low").removesuffix("_high")
            is_quality = part.metric(stem).section == "quality"
            if is_quality or stem in ("labelled_items", "truncated_items", "export_s", "merge_s"):
                speed.metrics[f"{side}.{name}"] = value
    return speed
