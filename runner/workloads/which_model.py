"""A tune of one of several models. Its winner is then scored, and timed on whole answers."""

import dataclasses
import random
from collections.abc import Collection
from dataclasses import dataclass

from runner import stats
from runner.errors import RefusedError, UnsupportedError
from runner.execution import summary
from runner.facts import Facts
from runner.job import Job
from runner.result import Measurement
from runner.session import Session, process_stages
from runner.tasks.task import Task
from runner.workloads import agreement, inference, score
from runner.workloads.tune import Tune
from runner.workloads.tune.workspace import Workspace

_TUNE_SHARE = 0.7  # of a model's budget
# As shares of the tune's budget. What is left of the model's goes to starting the workers.
_SCORING_SHARE, _TIMING_SHARE = 0.2, 0.1
_MIN_SCORED, _MIN_TIMED = 16, 4
_MIN_SCORING_S = 5  # which its worker takes to start anyway
_SPEEDS = ("items_per_s", "output_tokens_per_s", "latency_p50_ms")
_NO_SCORE = (
    "workload.min_score has no score to go by. Set task.scorer, or give labels or reference "
    "answers with data.label_column."
)


@dataclass(frozen=True)
class WhichModel(Tune):
    min_score: float | None

    def in_command(self, job: Job, keys: Collection[str], job_count: int) -> Job:
        """The command's models share the budget evenly."""
        return job.updated({"workload.budget_s": self.budget_s / job_count})

    def check(self, job: Job) -> None:
        super().check(job)
        if self.input_tokens or self.fixed_length:
            raise RefusedError(
                "Models are compared by their whole answers to your inputs. Unset "
                "workload.input_tokens and workload.fixed_length."
            )

    def narrow(self, job: Job, task: Task, session: Session) -> Job:
        job = super().narrow(job, task, session)
        if self.min_score is not None and not score.may_have_scores(job, task, session):
            raise UnsupportedError(_NO_SCORE)
        return job

    def run(self, job: Job, session: Session) -> Measurement:
        tune = dataclasses.replace(self, budget_s=_TUNE_SHARE * self.budget_s)
        return Tune.run(tune, dataclasses.replace(job, workload=tune), session)

    def measure_winner(self, winner: Job, workspace: Workspace, found: Measurement) -> None:
        """Adds its figures with no prefix.

        A validation will not do for them: it times answers of one length, and models differ in
        how much they write.
        """
        winner = dataclasses.replace(winner, profile=False)
        of_trial = found.trials[0].get("items_per_s", 0)  # the winner's row is the first
        items_per_s = found.metrics.get("candidate.items_per_s", of_trial)
        scoring_s = max(_MIN_SCORING_S, _SCORING_SHARE * self.budget_s)
        with workspace.fresh_workers():
            answers = _score(winner, workspace, int(scoring_s * items_per_s))
            timed = _time(winner, workspace, int(_TIMING_SHARE * self.budget_s * items_per_s))
        workspace.session.save_inner("winner", winner, timed)
        found.warn(*timed.warnings)
        found.samples |= timed.samples
        found.observed = timed.observed | found.observed  # which is bare if no validation ran
        for name in _SPEEDS:
            _copy_figure(name, timed, found)
        if answers.scores:
            _copy_figure(answers.scores["metric"], answers, found)
            found.observed["scored_by"] = answers.scores["metric"]
            found.metrics["labelled_items"] = len(answers.scores["inputs"])
        elif self.min_score is not None:
            raise UnsupportedError(_NO_SCORE)


def _score(winner: Job, workspace: Workspace, affordable: int) -> Measurement:
    held_out = workspace.inputs.held_out
    is_search = Facts.of(workspace.session.data).data_queries > 0
    if not is_search:  # a part of a corpus is easier to search
        held_out = held_out[: max(_MIN_SCORED, affordable)]
    with workspace.on("scored", held_out):
        return agreement.answer(workspace.session, "baseline", winner, "scoring the winner")


def _time(winner: Job, workspace: Workspace, affordable: int) -> Measurement:
    """Where there is no time for all the inputs, each process takes others.

    The interval then allows for how the inputs differ in their cost.
    """
    held_out, batch_size = workspace.inputs.held_out, winner.get("workload.batch_size") or 1
    count = max(_MIN_TIMED, winner.workload.worker_count, affordable // winner.timing.processes)
    count = min(len(held_out), max(batch_size, count - count % batch_size))
    chance, measured = random.Random(winner.seed), []
    for stage in process_stages(winner, "timing the winner"):
        # With one more than it times, the workload takes them for a part, and scores none.
        with workspace.on("timed", chance.sample(held_out, min(count + 1, len(held_out)))):
            timed = workspace.session.call(winner, inference.measure, stage, max_items=count)
        measured.append(timed)
    return summary.pool(measured)


def _copy_figure(name: str, source: Measurement, target: Measurement) -> None:
    if name in source.metrics:
        target.record(
            source.metric(name), source.metrics[name], stats.interval_of(source.metrics, name)
        )
