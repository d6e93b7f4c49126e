"""A tune's trials: plain jobs on the search's inputs, in workers that keep their last model."""

import dataclasses
from typing import Any

from runner.errors import JobError
from runner.execution import summary
from runner.job import Job, Timing
from runner.result import Measurement
from runner.search.problem import Candidate, Figures, Objective
from runner.search.trials import Trials
from runner.workloads import agreement, gate, score
from runner.workloads.tune import repair, trial_worker
from runner.workloads.tune.inputs import Drawn, Plan
from runner.workloads.tune.keys import SORTED, bounded_metrics, verdict_of
from runner.workloads.tune.validation import Validation
from runner.workloads.tune.workspace import Workspace

_WORSE = 1.25  # a KL that is this many times another counts as larger
_TOO_FEW = "The held-out inputs are too few to pass a lower precision."


class Speed(Objective[Job]):
    def __init__(self, workspace: Workspace, trials: Trials) -> None:
        self._workspace, self._inputs, self._trials = workspace, workspace.inputs, trials
        self._session, self._tune = workspace.session, workspace.inputs.tune
        self.rounds = workspace.inputs.job.timing.processes
        score.check_scorer(self._inputs.job, self._session)
        # A generator's trials cut its answers short, and have too few to show a drop.
        is_forward = self._inputs.job.workload.mode != "generate"
        self._scores_trials = is_forward and self._tune.max_score_drop is not None

    @property
    def count(self) -> int:
        return sum(trial.stage == "search" for trial in self._trials.ended)

    def measure(
        self, candidate: Candidate[Job], baseline: Candidate[Job], limit_s: float
    ) -> Figures:
        """A family's first trial also compares its answers with the baseline's."""
        job, number = self._trial_job(candidate.setting), self.count + 1
        name, stage = f"trial-{number:03}", f"trial {number}: {candidate.name}"
        compares = not (candidate.is_baseline or candidate.family.first)
        side = "candidate" if compares else None
        doubt = None
        notes: dict[str, float] = {}
        with self._workspace.trial(limit_s):
            try:
                with self._workspace.on("search", self._searched(job)):
                    reference = self._reference(baseline) if compares else None
                    timed = self._session.call(job, trial_worker.run, stage, side=side)
                    trial = summary.pool([timed])
                    if reference:
                        self._score(job, "candidate", trial)
                        doubt = self._compare(job, trial, baseline, notes)
            except JobError as error:
                self._session.save_inner(name, job, Measurement(), error)
                raise
        trial.outputs = []
        self._session.save_inner(name, job, trial)
        return Figures(self._rate(job, trial.metrics), bounded_metrics(trial), notes, doubt=doubt)

    def validate(
        self, candidate: Candidate[Job], baseline: Candidate[Job], limit_s: float
    ) -> Figures:
        verdicts = [verdict_of(trial.figures) for trial in self._trials.ended if trial.figures]
        earlier_misses = sum(not verdict.passed for verdict in verdicts if verdict)
        with self._workspace.trial(limit_s), self._workspace.fresh_workers():
            return self.validation(candidate, baseline).run_round(earlier_misses)

    def validation(self, candidate: Candidate[Job], baseline: Candidate[Job]) -> Validation:
        def first_plan() -> Plan:
            with self._workspace.on("search", self._searched(self._trial_job(baseline.setting))):
                return self._plan(baseline)

        def plan() -> Plan:
            if candidate.is_baseline and not self._tune.is_scored(baseline.setting):
                return self._inputs.most_held_out
            return self._workspace.kept("plan", Plan, first_plan)

        return Validation(self._workspace, candidate, baseline, plan)

    def repair(self, candidate: Candidate[Job], lead: float, limit_s: float) -> dict[str, Any]:
        return repair.changes(self._workspace, candidate, lead, limit_s)

    def rules_out(self, missed: Candidate[Job], other: Candidate[Job]) -> str | None:
        """On a small sample, the KL tells two engines apart far better than the agreement does."""
        are_too_few = missed.figures.metrics["compared_items"] < self._inputs.least_for_gate
        if are_too_few and self._inputs.is_lossy(other.setting):
            return _TOO_FEW
        if _kl(missed) and _kl(other) > _WORSE * _kl(missed):
            return "Its KL is larger than that of a candidate that failed its validation."
        return None

    def _trial_job(self, job: Job) -> Job:
        seconds = min(2.0, self._tune.budget_s / 400)
        timing = Timing(warmup=job.timing.warmup, runs=job.timing.runs, max_seconds=seconds)
        job = dataclasses.replace(job, timing=timing, profile=False, probes=[])
        return self._inputs.shortened(job)

    def _searched(self, job: Job) -> list[Drawn]:
        """The first trial, which is the baseline's, finds how many inputs there is time for."""

        def look() -> Measurement:
            with self._workspace.on("look", first):
                timed = self._session.call(job, trial_worker.run, "a first look", side=None)
            return Measurement(metrics=summary.pool([timed]).metrics)

        first = self._inputs.for_search(items_per_s=0)
        if len(first) == len(self._inputs.searched):
            return first
        items_per_s = self._workspace.kept("look", Measurement, look).metrics["items_per_s"]
        return self._inputs.for_search(items_per_s)

    def _reference(self, baseline: Candidate[Job]) -> Measurement:
        """The baseline's answers to the search's inputs."""
        job = self._trial_job(baseline.setting)

        def answer() -> Measurement:
            answered = self._session.call(job, trial_worker.answer, "the baseline's answers")
            self._score(job, "baseline", answered)
            return answered

        return self._workspace.kept("reference", Measurement, answer)

    def _score(self, job: Job, side: str, answered: Measurement) -> None:
        if self._scores_trials:
            score.add_score(job, self._session, side, answered)
        else:
            answered.scores = {}

    def _plan(self, baseline: Candidate[Job]) -> Plan:
        answer_s = self._reference(baseline).metrics["answer_s"]
        prompt_s = baseline.trials[0].metrics.get("ttft_ms", 0) / 1000
        return self._inputs.plan(baseline.setting, answer_s, prompt_s, self._trials.left_s)

    def _compare(
        self, job: Job, trial: Measurement, baseline: Candidate[Job], notes: dict[str, float]
    ) -> str | None:
        """Returns why its validation is likely to miss. `notes` gets what a repair goes by."""
        inputs, bound, reference = self._inputs, self._tune.min_agreement, self._reference(baseline)
        comparison = agreement.compare(inputs.task, job, self._session.scratch, reference, trial)
        if comparison.is_vacuous:  # so few inputs may just hold nothing to compare
            return None
        agreement.check_comparable(comparison, bound)
        trial.include(comparison)
        if not self._tune.active_bounds:
            return None
        plan, needs_evidence = self._plan(baseline), inputs.is_lossy(job) and inputs.held_out
        if needs_evidence and inputs.are_too_few(plan):
            return _TOO_FEW
        if not bound:
            return None
        allowed = 1 - bound
        if needs_evidence:
            allowed = gate.affordable_misses(bound, inputs.evidence(plan))
        # How far the logits moved at near ties tells this from far fewer tokens than a count does.
        expected = comparison.expected_agreement
        if expected is None:
            return None
        notes |= {"expected_misses": 1 - expected, "allowed_misses": allowed}
        return f"Its logits point to {expected:.1%}." if 1 - expected > allowed else None

    def _rate(self, job: Job, metrics: dict[str, float]) -> float:
        """Returns a trial's rate, without the padding that it has only because its texts are few.

        Sorted batches waste about as many tokens on few texts as on many, and each worker's anew.
        Left in, that would count against large batches and several workers.
        """
        if self._inputs.counts_tokens:
            return metrics["output_tokens_per_s"]
        if not (job.get(SORTED) and (padding := metrics.get("padding_share"))):
            return metrics["items_per_s"]
        share_of_file = metrics["items"] / self._session.reading.count
        return metrics["items_per_s"] * (1 - padding * share_of_file) / (1 - padding)


def _kl(candidate: Candidate[Job]) -> float:
    return candidate.family.first.metrics.get("kl_mean", 0) if candidate.family.first else 0
