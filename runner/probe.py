"""A probe measures something beside the time, around each timed call."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

from runner.job import Job
from runner.result import Measurement


@dataclass
class Probe(ABC):
    """Each worker builds every installed one, from its file in conf/probe/."""

    _target_: str
    name: str

    def applies(self, job: Job) -> bool:
        """False where it has nothing to read, such as on a machine without its counter."""
        return True

    @abstractmethod
    def around_call(self) -> AbstractContextManager[object]:
        """Entered before the clock starts and left after it stops. Warm-up calls get none."""

    @abstractmethod
    def record(self, measurement: Measurement) -> None:
        """Adds its metrics to this worker's measurement, whose samples count the timed work."""
