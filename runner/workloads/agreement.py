"""Whether a candidate gives its baseline's answers, and what it saves."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from runner.errors import IncomparableError, UnsupportedError
from runner.inputs import spool
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count, Share
from runner.session import Session
from runner.tasks.task import Comparison, Task
from runner.workloads import gate, inference, interleave, rounding
from runner.workloads.encoder import Encoder, EncoderKeys
from runner.workloads.generation import Generation, GenerationKeys
from runner.workloads.predictions import Predictions

_CHECKED_FOR_REPEATS = 100_000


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
        for side in interleave.sides_of(job).values():
            session.rehearse(side, inference.measure)
        return Measurement()

    def run(self, job: Job, session: Session) -> Measurement:
        task = inference.task_of(job, session)
        job = self.narrow(job, task, session)
        workload, jobs = inference.of(job), interleave.sides_of(job)
        alone = {side: answer(session, side, jobs[side], "fidelity") for side in jobs}
        comparison = compare(task, job, session.scratch, *alone.values())
        if self.min_agreement is not None:
            apply_gate(job, comparison, self.min_agreement)
        jobs, items = workload.for_timing(jobs, self.timed_items, self.timed_tokens)
        speed = interleave.compare_speed(interleave.Rounds(jobs), session, alone, max_items=items)
        return join(speed, comparison, alone)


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
