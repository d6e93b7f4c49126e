"""A workload that says what its timed call is, so that `confirm` can interleave it at once."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from runner.job import Job, Workload
from runner.result import Measurement
from runner.session import Session


class TimedCall(NamedTuple):
    """A fresh worker calls `function(job, channel)`, which times the work with a Bench."""

    job: Job
    function: Callable[..., Measurement]


@dataclass(frozen=True)
class TimedWorkload(Workload):
    @abstractmethod
    def timed_call(self, job: Job, session: Session) -> TimedCall:
        """Runs in the parent, and does all that must come before the first worker starts."""

    def run(self, job: Job, session: Session) -> Measurement:
        return session.repeat(*self.timed_call(job, session))
