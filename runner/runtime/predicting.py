"""The half of a workload that answers inputs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

import numpy as np

from runner.backends import suitability
from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.job import Job, Workload
from runner.result import Measurement
from runner.tasks.task import Task

if TYPE_CHECKING:
    from runner.session import Session

TaskType = TypeVar("TaskType", bound=Task)


@dataclass(frozen=True)
class Predicting(Workload, Generic[TaskType]):
    """A subclass in `runner.runtime` has the keys that bear on the answers and on the batching.

    The workload that measures extends that subclass. An export holds the subclass alone.
    """

    task_type: ClassVar[type]
    other_workload: ClassVar[str]  # that runs the tasks of another type

    def check_before_imports(self, job: Job) -> None:
        self.checked(suitability.check(job))

    def checked(self, task: Task) -> TaskType:
        """Returns the task, or raises UnsupportedError where this workload cannot run it."""
        if not isinstance(task, self.task_type):
            raise UnsupportedError(
                f"This model's task is {task.name}, which workload={self.name} cannot run. "
                f"Use workload={self.other_workload}{'' if task.takes_files else ', or set task'}."
            )
        return cast(TaskType, task)

    def load_task(self, harness: Harness) -> TaskType:
        task = self.checked(harness.task)
        task.load(harness.checkpoint, self)
        harness.measurement.observed |= task.observe()
        return task

    @abstractmethod
    def predict(
        self, harness: Harness, inputs: list[Any], new_tokens: int | None = None
    ) -> dict[int, Any]:
        """Returns the answers to this worker's share of the inputs, by index."""

    @abstractmethod
    def raw_outputs(self, harness: Harness, inputs: list[Any]) -> list[np.ndarray]:
        """Returns the numbers that each answer is read from, before a label or token is chosen.

        Rounding can change an answer at a near-tie, but it moves these only a little.
        """

    def run(self, job: Job, session: "Session") -> Measurement:
        raise NotImplementedError(f"{type(self).__name__} only predicts.")
