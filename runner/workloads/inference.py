"""What `agreement`, `tune` and `runner.load` ask of the workload that runs a task."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from runner.backends.harness import Harness, open_backend
from runner.channel import Channel
from runner.errors import UnsupportedError
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import build
from runner.session import Session
from runner.tasks import selection
from runner.tasks.base import Comparison, Task


@dataclass(frozen=True)
class Inference(Workload):
    """A workload that runs every task of one type. A method that takes a harness is a worker's."""

    task_type: ClassVar[type]

    def plan(self, job: Job, session: Session) -> Measurement:
        self.prepare(job, session)
        return session.rehearse(job, measure)

    def run(self, job: Job, session: Session) -> Measurement:
        self.prepare(job, session)
        return session.repeat(job, measure)

    def prepare(self, job: Job, session: Session) -> None:
        """Runs in the parent, before any worker starts."""

    def check_workers(self, session: Session) -> None:
        """Raises JobError where the texts or the memory do not suffice for the workers."""

    def load_task(self, harness: Harness) -> Any:
        if not isinstance(harness.task, self.task_type):
            other = "encoder" if self.mode == "generate" else "generation"
            raise UnsupportedError(
                f"This model's task is {harness.task.name}, which workload={self.name} cannot "
                f"run. Use workload={other}, or set task."
            )
        task: Any = harness.task
        task.load(harness.checkpoint, self)
        harness.measurement.observed |= task.observe()
        return task

    @abstractmethod
    def measure(
        self, harness: Harness, max_items: int | None = None, fill: bool = False
    ) -> Measurement:
        """Times all the inputs, or so many. With `fill`, whole batches may take repeats."""

    @abstractmethod
    def answer(self, harness: Harness, side: str) -> Measurement:
        """Answers every input, untimed, and leaves what `compare` needs. The baseline is first."""

    @abstractmethod
    def trial(self, harness: Harness, side: str | None) -> Measurement:
        """A tune's quick `measure`. With a side, it does the work of `answer` too."""

    @abstractmethod
    def predict(self, harness: Harness, texts: list[Any]) -> dict[int, Any]:
        """For `runner.load`: the answers to this worker's share of the texts, by index."""

    @abstractmethod
    def compare(
        self, task: Any, scratch: Path, baseline: Measurement, candidate: Measurement
    ) -> Comparison:
        """Compares what the two sides' `answer` or `trial` returned."""

    @abstractmethod
    def for_timing(
        self, jobs: dict[str, Job], items: int | None, tokens: int | None
    ) -> tuple[dict[str, Job], int]:
        """Returns the sides of a comparison with equal work, and the `max_items` of each."""


def measure(job: Job, channel: Channel, **options: Any) -> Measurement:
    return of(job).measure(open_backend(job, channel), **options)


def answer(job: Job, channel: Channel, side: str) -> Measurement:
    return of(job).answer(open_backend(job, channel), side)


def of(job: Job) -> Inference:
    assert isinstance(job.workload, Inference)
    return job.workload


def read_inputs(job: Job, task: Task, session: Session) -> None:
    """Reads the task's own built-in inputs, or the user's as the task takes them."""
    session.read_texts(job, task.builtin_texts, pairs="pair" in task.takes)


def task_of(job: Job, session: Session) -> Task:
    """Reads the model's config in a worker, where a time-out or an interrupt can end the wait."""
    key = repr(("task", job.model, job.reference, job.task, job.has_pairs, type(job.workload)))
    if key not in session.memo:
        session.memo[key] = session.call(job, _choose_task, light=True).observed
    return build(Task, session.memo[key], "task")


def _choose_task(job: Job, _: Channel) -> Measurement:
    from runner.models.files import Files

    task = selection.task_for(job, Files(job.model))
    if job.reference and job.reference.model != job.model:
        other = selection.task_for(job, Files(job.reference.model))
        if other.name != task.name:
            raise UnsupportedError(
                f"The baseline's task is {other.name}, and the candidate's {task.name}. "
                "Compare models of one task."
            )
    return Measurement(observed=vars(task))
