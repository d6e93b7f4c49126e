"""What `agreement` and `tune` ask of the workload that runs a task."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.backends import served, suitability
from runner.backends.harness import Harness, open_backend
from runner.backends.interface import backend_of
from runner.channel import Channel
from runner.errors import UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.runtime.predicting import Predicting
from runner.session import Session
from runner.tasks.task import Comparison, Task
from runner.workloads import answers, score
from runner.workloads.timed import TimedCall, TimedWorkload


@dataclass(frozen=True)
class Inference(TimedWorkload, Predicting):
    """A workload that runs every task of one type. A method that takes a harness is a worker's."""

    takes_media = takes_scorer = True

    def timed_call(self, job: Job, session: Session) -> TimedCall:
        check_servers(job, session)
        if task := settle_inputs(job, session):
            session.result.layout["columns"] = list(task.columns or self.columns)
        self.check_workers(session)
        return TimedCall(job, measure)

    def plan(self, job: Job, session: Session) -> Measurement:
        call = self.timed_call(job, session)
        score.check_scorer(job, session)
        return session.rehearse(*call)

    def run(self, job: Job, session: Session) -> Measurement:
        call = self.timed_call(job, session)
        score.check_scorer(job, session)
        measurement = session.repeat(*call)
        score.add_score(job, session, answers.TIMED, measurement)
        return measurement

    def check_workers(self, session: Session) -> None:
        """Raises JobError where the inputs or the memory do not suffice for the workers."""

    @abstractmethod
    def measure(
        self, harness: Harness, max_items: int | None = None, fill: bool = False
    ) -> Measurement:
        """Times all the inputs, or so many. With `fill`, whole batches may take repeats."""

    @abstractmethod
    def answer(self, harness: Harness, side: str, in_bulk: bool = False) -> Measurement:
        """Answers every input, untimed, and leaves what `compare` needs. The baseline is first.

        With `in_bulk`, a baseline may take larger batches than those that it is timed on.
        """

    @abstractmethod
    def trial(self, harness: Harness, side: str | None) -> Measurement:
        """A tune's quick `measure`. With a side, it does the work of `answer` too."""

    @abstractmethod
    def compare(
        self, task: Any, scratch: Path, baseline: Measurement, candidate: Measurement
    ) -> Comparison:
        """Compares what the two sides' `answer` or `trial` returned. `task` is a `task_type`."""

    @abstractmethod
    def for_timing(
        self, jobs: dict[str, Job], items: int | None, tokens: int | None
    ) -> tuple[dict[str, Job], int]:
        """Returns the sides of a comparison with equal work, and the `max_items` of each."""


def measure(job: Job, channel: Channel, **options: Any) -> Measurement:
    return of(job).measure(open_backend(job, channel), **options)


def answer(job: Job, channel: Channel, side: str, in_bulk: bool = False) -> Measurement:
    return of(job).answer(open_backend(job, channel), side, in_bulk)


def of(job: Job) -> Inference:
    assert isinstance(job.workload, Inference)
    return job.workload


def check_servers(job: Job, session: Session) -> None:
    """Finds a wrong address, key or name before any library is imported or any baseline runs."""
    for name, side in {"": job, "baseline": job.reference and job.as_baseline()}.items():
        if side and backend_of(side).is_served:
            session.call_sides({name: side}, _preflight, light=True)


def _preflight(job: Job, channel: Channel) -> Measurement:
    served.backend_of(job).preflight(job, channel)
    return Measurement()


def check_candidate(job: Job, session: Session) -> None:
    """Tells what the config rules out before the baseline runs."""
    try:
        backend_of(job).check(job)
    except UnsupportedError:  # its worker has the last word, and may have other packages
        session.call_sides({"candidate": job}, _check, light=True)


def _check(job: Job, _: Channel) -> Measurement:
    backend_of(job).check(job)
    return Measurement()


def settle_inputs(job: Job, session: Session) -> Task | None:
    """Reads the inputs again where they depend on the task, and then returns that."""
    if job.data.path and not session.reading.needs_task:
        return None
    task = task_of(job, session)
    session.read_inputs(job, task.takes, task.builtin_texts)
    return task


def task_of(job: Job, session: Session) -> Task:
    """Reads the model's config in a worker, where a time-out or an interrupt can end the wait."""
    sections = (job.model, job.reference, job.task, job.optimization.name, type(job.workload))
    key = repr(("task", *sections, job.has_pairs, job.has_images))
    if key not in session.memo:
        session.memo[key] = session.call(job, _choose_task, light=True)
    task: Task = session.memo[key]
    return task


def _choose_task(job: Job, _: Channel) -> Task:
    from runner.models.files import Files

    task = suitability.task_for(job, files := Files(job.model))
    if job.reference:
        if job.reference.model != job.model:
            files = Files(job.reference.model)
        other = suitability.task_for(job.as_baseline(), files)
        if (other.name, type(other)) != (task.name, type(task)):
            candidate = "another kind of it" if other.name == task.name else task.name
            raise UnsupportedError(
                f"The baseline's task is {other.name}, and the candidate's {candidate}. "
                "Compare models of one task."
            )
    return task
