"""The half of a workload that answers inputs."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.job import Job, Workload

if TYPE_CHECKING:
    import numpy as np

    from runner.backends.harness import Harness
    from runner.result import Measurement
    from runner.session import Session
    from runner.tasks.task import Task


@dataclass(frozen=True)
class Predicting(Workload):
    """A subclass in `runner.runtime` has the keys that bear on the answers and on the batching.

    The workload that measures extends that subclass. An export holds the subclass alone.
    """

    @abstractmethod
    def load_task(self, harness: Harness) -> Task:
        """Loads `harness.task`. Raises UnsupportedError where this workload cannot run it."""

    @abstractmethod
    def predict(
        self, harness: Harness, inputs: list[Any], new_tokens: int | None = None
    ) -> dict[int, Any]:
        """Returns the answers to this worker's share of the inputs, by index."""

    def raw_outputs(self, harness: Harness, inputs: list[Any]) -> list[np.ndarray]:
        """Returns the numbers that each answer is read from, before a label or token is chosen.

        Rounding can change an answer at a near-tie, but it moves these only a little.
        """
        raise NotImplementedError

    def takes_new_tokens(self, task: Task) -> bool:
        """Whether a call may set `new_tokens`. If not, `predict` gets None."""
        return False

    def repeatable(self, harness: Harness) -> contextlib.AbstractContextManager[None]:
        """Within this block, `predict` gives the same answers on any day: it samples nothing."""
        return contextlib.nullcontext()

    def run(self, job: Job, session: Session) -> Measurement:
        raise NotImplementedError(f"{type(self).__name__} only predicts.")
