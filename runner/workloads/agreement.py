"""Whether a candidate gives its baseline's answers, and what it saves."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

from runner.errors import IncomparableError, UnsupportedError
from runner.inputs import builtin, spool
from runner.job import Job, Workload
from runner.result import Measurement
from runner.runtime.encoder import EncoderKeys
from runner.runtime.generation import GenerationKeys
from runner.schema import Count, Rule, Share
from runner.scores import Change
from runner.session import Session
from runner.tasks.task import Comparison, Task
from runner.workloads import (
    calibration,
    gate,
    inference,
    score,
    served_agreement,
    shared_baseline,
    speculation,
    speed,
)
from runner.workloads.encoder import Encoder
from runner.workloads.generation import Generation, check_scorable

_CHECKED_FOR_REPEATS = 100_000
# With the quality metrics, these come from the pass over all the inputs, which also exports.
_OF_WHOLE_PASS = ("labelled_items", "truncated_items", "export_s", "merge_s", *speculation.METRICS)
Drop = Annotated[float, Rule("a number of 0 or more", lambda drop: drop >= 0)]


@dataclass(frozen=True)
class ComparisonKeys(GenerationKeys, EncoderKeys, Workload):
    """The keys of both workloads that run a task. The model's task decides which of them apply."""

    batch_size: Count | None  # type: ignore[assignment]
    min_agreement: Share | None
    timed_items: Count | None
    timed_tokens: Count | None
    min_exact_match: Share | None = field(default=None, kw_only=True)
    max_score_drop: Drop | None = field(default=None, kw_only=True)
    concurrency: Count | None = field(default=None, kw_only=True)

    uses_baseline = takes_media = takes_server = takes_scorer = True
    has_large_builtin: ClassVar[bool] = False  # with no file, enough inputs for any gate
    tuning_keys: ClassVar[tuple[str, ...]] = (
        *Encoder.tuning_keys,
        *Generation.tuning_keys,
        "min_agreement",
        "min_exact_match",
        "max_score_drop",
        "timed_items",
    )

    @property
    def builtin_texts(self) -> str | None:
        # Only the comments have labels, so only they pass the check of every data key.
        return None if self.input_tokens else "comments.csv"

    @property
    def bounds(self) -> dict[str, float]:
        """The gates that are set, by their metric."""
        bounds = {metric: getattr(self, own.key) for metric, own in gate.GATES.items()}
        return {metric: bound for metric, bound in bounds.items() if bound is not None}

    def is_scored(self, job: Job) -> bool:
        """Whether the user has asked for a score, or for a gate on one."""
        return bool(job.task.get("scorer")) or self.max_score_drop is not None

    def check(self, job: Job) -> None:
        if self.is_scored(job):
            check_scorable(self)

    def narrow(self, job: Job, task: Task, session: Session) -> Job:
        """Returns the job with the workload that runs its task, and reads that one's texts."""
        if isinstance(task, Generation.task_type):
            if self.workers > 1:
                raise UnsupportedError("Workers are for encoders. Unset workload.workers.")
            job = job.narrowed(Generation, batch_size=self.batch_size or 1)
        elif self.input_tokens or self.resident:
            raise UnsupportedError("input_tokens and resident are for generation. Unset them.")
        elif self.min_exact_match is not None:
            raise UnsupportedError(
                f"workload.min_exact_match is for generated texts, and {task.name} has none. "
                "Use workload.min_agreement."
            )
        else:
            job = job.narrowed(Encoder)
        inference.check_servers(job, session)
        session.read_inputs(job, task.takes, task.builtin_texts, self.has_large_builtin)
        calibration.leave_out(job, session)
        inference.of(job).check_workers(session)
        if self.is_scored(job) and not score.may_have_scores(job, task, session):
            raise score.no_scores()
        return job

    def plan(self, job: Job, session: Session) -> Measurement:
        job = self.narrow(job, inference.task_of(job, session), session)
        score.check_scorer(job, session)
        for side in (job.as_baseline(), job):
            session.rehearse(side, inference.measure)
        return Measurement()


@dataclass(frozen=True)
class Agreement(ComparisonKeys):
    default_model = "google/flan-t5-small"
    columns: ClassVar[tuple[str, ...]] = (
        "speedup",
        "score_change",
        "exact_match_rate",
        "top1_agreement",
        "kl_mean",
        "kl_top20_mean",
        "cosine_mean",
        "neighbor_overlap",
        "rank_correlation",
    )

    def plan(self, job: Job, session: Session) -> Measurement:
        if not served_agreement.applies(job, task := inference.task_of(job, session)):
            return super().plan(job, session)
        served_agreement.rehearse(job, task, session)
        return Measurement()

    def _of_answers(self, job: Job, task: Task, session: Session) -> Measurement:
        comparison = served_agreement.compare(job, task, session)
        if (share := distinct_share(session.scratch)) < 1:
            comparison.metrics["distinct_share"] = share
        if self.bounds:
            of_load = comparison.facts.conclusion or ""
            apply_gate(job, comparison, self.bounds)
            comparison.observed["conclusion"] = f"{comparison.facts.conclusion} {of_load}".strip()
        return Measurement(**{key: getattr(comparison, key) for key in vars(Measurement())})

    def run(self, job: Job, session: Session) -> Measurement:
        task = inference.task_of(job, session)
        if served_agreement.applies(job, task):
            return self._of_answers(job, task, session)
        job = self.narrow(job, task, session)
        score.check_scorer(job, session)
        inference.check_candidate(job, session)
        jobs = {"baseline": job.as_baseline(), "candidate": job}
        answer_baseline = functools.partial(
            answer, session, "baseline", jobs["baseline"], "fidelity"
        )
        with shared_baseline.answers(session, jobs["baseline"], answer_baseline) as baseline:
            return self._against(baseline, jobs, task, session)

    def _against(
        self, baseline: Measurement, jobs: dict[str, Job], task: Task, session: Session
    ) -> Measurement:
        """Compares the candidate with the baseline's answers, and times both."""
        job = jobs["candidate"]
        alone = {"baseline": baseline, "candidate": answer(session, "candidate", job, "fidelity")}
        comparison = compare(task, job, session.scratch, alone["baseline"], alone["candidate"])
        if self.max_score_drop is not None and not comparison.change:
            raise score.no_scores(*alone.values())
        if self.bounds:
            apply_gate(job, comparison, self.bounds)
        jobs, items = inference.of(job).for_timing(jobs, self.timed_items, self.timed_tokens)
        driver = speed.driver(session, jobs, alone, max_items=items)
        rounds = list(driver.each(limit=job.timing.processes))
        return join(speed.compare(session, jobs, rounds), comparison, alone)


def answer(session: Session, side: str, job: Job, stage: str, in_bulk: bool = False) -> Measurement:
    """One side's answers to all the inputs, scored."""
    sides = session.call_sides({side: job}, inference.answer, stage, side=side, in_bulk=in_bulk)
    answered = sides[side]
    score.add_score(job, session, side, answered)
    return answered


def compare(
    task: Task, job: Job, scratch: Path, baseline: Measurement, candidate: Measurement
) -> Comparison:
    """The workload's comparison, with all that a gate goes by."""
    comparison = inference.of(job).compare(task, scratch, baseline, candidate)
    if builtin.made_kind(task.takes) and not job.data.path:
        comparison.warn(
            f"The built-in {task.noun}s are made by code, and serve for speed. "
            "Agreement on them says little of real ones: set data.path."
        )
    if job.workload.builtin_texts and (share := distinct_share(scratch)) < 1:
        comparison.metrics["distinct_share"] = share
    comparison.observed["compared"] = comparison.inputs
    score.add_change(comparison, scratch, baseline, candidate)
    return comparison


def distinct_share(scratch: Path) -> float:
    records = (record for record in spool.read(scratch) if not record.is_passage)
    first = itertools.islice(records, _CHECKED_FOR_REPEATS)
    hashes = [hash(repr(record.input)) for record in first]
    return len(set(hashes)) / len(hashes) if hashes else 1


def check_comparable(comparison: Comparison, bound: float | None) -> None:
    """Raises IncomparableError where there is no agreement. Without a bound, the texts will do."""
    if "top1_agreement" in comparison.metrics:
        return
    if bound is not None or "exact_match_rate" not in comparison.metrics:
        fix = "" if comparison.is_vacuous else " Unset workload.min_agreement."
        raise IncomparableError(comparison.warnings[0] + fix)


def apply_gate(job: Job, comparison: Comparison, bounds: dict[str, float]) -> None:
    if comparison.is_vacuous:
        comparison.metrics["gate_passed"] = 0
        comparison.observed["conclusion"] = "The gate is missed: there was nothing to compare."
        return
    check_comparable(comparison, bounds.get("top1_agreement"))
    verdict = judge(comparison, bounds, comparison.inputs)
    comparison.metrics["gate_passed"] = int(verdict.passed)
    conclusion = f"The gate is {'passed' if verdict.passed else 'missed'}: {verdict.reason}."
    if verdict.needed:
        conclusion += f" {how_to_get_evidence(job, verdict)}."
        if math.isfinite(verdict.needed):
            comparison.metrics["needed_items"] = verdict.needed
    comparison.observed["conclusion"] = conclusion


def judge(
    comparison: Comparison, bounds: dict[str, float], inputs: str, risk: float = gate.RISK
) -> gate.Verdict:
    change = Change(**comparison.change) if comparison.change else None
    return gate.judge_all(comparison.metrics, bounds, inputs, risk, change)


def how_to_get_evidence(job: Job, verdict: gate.Verdict) -> str:
    if verdict.needed == math.inf:
        missed = gate.GATES[verdict.metric]
        return f"Set workload.{missed.key} {missed.reachable}"
    if not job.workload.builtin_texts:
        return "Unset workload.input_tokens, which makes only one batch of prompts"
    return "Raise data.limit, or give data.path more" if job.data.limit else "Give data.path more"


def join(timed: Measurement, comparison: Comparison, alone: dict[str, Measurement]) -> Measurement:
    """Adds to `timed` the comparison, and what only the pass over all the inputs has shown."""
    timed.include(comparison)
    timed.warn(*comparison.warnings)
    timed.outputs, timed.regressions = comparison.outputs, comparison.regressions
    timed.observed |= comparison.observed
    timed.observed["timed_items"] = timed.metrics["candidate.items"]
    if "top1_agreement" in comparison.metrics:
        timed.observed["agreement_counts"] = comparison.counts
    for side, whole_pass in alone.items():
        add_whole_pass(timed, side, whole_pass)
        timed.warn(*(f"{side.capitalize()}: {warning}" for warning in whole_pass.warnings))
    return timed


def add_whole_pass(timed: Measurement, side: str, whole_pass: Measurement) -> None:
    timed.definitions |= whole_pass.definitions
    # The timed calls had a fixed length, and scored no references.
    record = {k: v for k, v in whole_pass.observed.items() if k in ("decoding", "vocabulary")}
    timed.side(side).observed.update(record)
    for name, value in whole_pass.metrics.items():
        stem = name.removesuffix("_low").removesuffix("_high")
        if stem in _OF_WHOLE_PASS or whole_pass.metric(stem).section == "quality":
            timed.metrics[f"{side}.{name}"] = value
