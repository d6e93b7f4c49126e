"""Runs a tune's trials within its time budget."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

from runner.errors import IncomparableError, JobError
from runner.execution import summary
from runner.inputs import spool
from runner.job import Job, Timing
from runner.result import Measurement
from runner.session import Session
from runner.tasks.task import Task
from runner.workloads import agreement, gate, inference
from runner.workloads.tune import samples, trial_worker
from runner.workloads.tune.candidate import SAMPLE, SEARCH, Candidate, Outcome
from runner.workloads.tune.space import Space, describe, engine_of

# The log of a validation's misses over those that the search expected.
_SURPRISE = NormalDist(0, 0.35)
_UNSEEN = 0.1  # the chance of a lower precision whose answers the search had no time to compare


class Fidelity(NamedTuple):
    """Of one engine, on the search's texts. A task may give neither."""

    kl: float | None = None
    expected_agreement: float | None = None


class Trials:
    def __init__(self, session: Session, space: Space, task: Task) -> None:
        self.session, self.space, self.task = session, space, task
        self.candidates: list[Candidate] = []
        self.baseline = self.candidate(space.baseline)
        self.ends_at = space.tune.budget_s  # of the search, in the job's seconds
        self.held_out = 0  # how many inputs the validation compares, where it has a file's
        self._root, self.count = session.scratch, 0
        self._reference = Measurement()  # the baseline's latest answers
        self._fidelity: dict[tuple[str, ...], Fidelity] = {}

    @property
    def left_s(self) -> float:
        return self.ends_at - self.session.elapsed_s

    def write_texts(self, stage: str, texts: list[samples.Drawn]) -> None:
        """Each stage has a folder of its own, for its texts and the baseline's answers."""
        (self._root / stage).mkdir(exist_ok=True)
        spool.write_records(samples.in_file_order(texts), self._root / stage)

    @contextlib.contextmanager
    def at(self, stage: str, ends_at: float) -> Iterator[None]:
        self.session.scratch = self._root / stage
        try:
            with self.session.until(ends_at):
                yield
        finally:
            self.session.scratch = self._root

    def candidate(self, job: Job) -> Candidate:
        """There is one for each setting, however the search comes to it."""
        for known in self.candidates:
            if known.job == job:
                return known
        self.candidates.append(Candidate(job, self.space.tune))
        return self.candidates[-1]

    def run(self, candidate: Candidate, stage: str, side: str | None) -> bool:
        """Runs one trial, in which `side` keeps or compares the answers. False where it failed."""
        job, start = self._job(candidate.job, stage), self.session.elapsed_s
        self.count += 1
        name, doing = f"trial-{self.count:03}", f"trial {self.count}: {describe(job)}"
        try:
            with self.at(stage, self.ends_at):
                trial = summary.pool([self.session.call(job, trial_worker.run, doing, side=side)])
                if side == "candidate":
                    self._compare(job, trial, stage)
        except JobError as error:
            if self.session.is_overdue or isinstance(error, IncomparableError):
                raise
            if error.status == "timeout":
                error = JobError("The search's share of workload.budget_s ran out.", "timeout")
            self.session.save_inner(name, job, Measurement(), error)
            if not candidate.rates or error.status != "timeout":
                candidate.outcome = Outcome(str(error), error.status)
            return False
        finally:
            candidate.seconds += self.session.elapsed_s - start
        trial.outputs = []
        self.session.save_inner(name, job, trial)
        if side == "baseline":
            self._reference = trial
        candidate.rates.setdefault(stage, []).append(self.rate_on_whole_file(job, trial.metrics))
        if stage == SEARCH or SEARCH not in candidate.rates:
            candidate.stage, candidate.observed = stage, trial.observed
            candidate.metrics = candidate.agreement | trial.metrics
        for other in self.candidates:
            if other.stage in other.rates and other.stage in self.baseline.rates:
                other.metrics["speedup"] = other.rate(other.stage) / self.baseline.rate(other.stage)
        return True

    def rate_on_whole_file(self, job: Job, metrics: dict[str, float]) -> float:
        """Returns a trial's rate, without the padding that it has only because its texts are few.

        Sorted batches waste about as many tokens on few texts as on many, and each worker's anew.
        Left in, that would count against large batches and several workers.
        """
        padding = metrics.get("padding_share", 0) if job.get("workload.sort_by_length") else 0
        share = metrics["items"] / self.session.data["data_texts"] if padding else 1
        return metrics[self.space.rate] * (1 - padding * share) / (1 - padding)

    def fidelity(self, candidate: Candidate) -> Fidelity:
        return self._fidelity.get(engine_of(candidate.job), Fidelity())

    def chance(self, candidate: Candidate) -> float:
        """Of keeping `min_agreement` in the validation. It is 1 where the task gives no guess."""
        is_lossy = candidate.job.precision.format != self.baseline.job.precision.format
        if is_lossy and not candidate.agreement:
            return _UNSEEN
        expected, bound = self.fidelity(candidate).expected_agreement, self.space.tune.min_agreement
        if expected is None or not bound:
            return 1
        allowed = 1 - bound
        if is_lossy and self.held_out:
            allowed = gate.affordable_misses(bound, self.held_out)
        return _SURPRISE.cdf(math.log(max(allowed, 1e-9) / max(1 - expected, 1e-9)))

    def _job(self, job: Job, stage: str) -> Job:
        seconds = min(2.0, self.space.tune.budget_s / 400) / (3 if stage == SAMPLE else 1)
        timing = Timing(warmup=job.timing.warmup, runs=job.timing.runs, max_seconds=seconds)
        job = dataclasses.replace(job, timing=timing, profile=False)
        return self.space.for_trial(job, stage == SAMPLE)

    def _compare(self, job: Job, trial: Measurement, stage: str) -> None:
        scratch = self.session.scratch
        try:
            comparison = inference.of(job).compare(self.task, scratch, self._reference, trial)
            agreement.check_comparable(comparison, self.space.tune.min_agreement)
            trial.include(comparison)
            if stage == SEARCH:
                kl = comparison.metrics.get("kl_mean")
                self._fidelity[engine_of(job)] = Fidelity(kl, comparison.expected_agreement)
        except IncomparableError:
            if stage != SAMPLE:  # so few texts may just hold nothing to compare
                raise
