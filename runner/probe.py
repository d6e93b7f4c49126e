"""A probe measures something beside the time: around each timed call, or after them all."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

from runner.channel import Alone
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

    def around_call(self) -> contextlib.AbstractContextManager[object]:
        """Entered before the clock starts and left after it stops. Warm-up calls get none."""
        return contextlib.nullcontext()

    def after_timing(self, job: Job, channel: Alone, measurement: Measurement) -> None:  # noqa: B027
        """May repeat the calls of `channel.timed`. All workers must `gather` equally often."""

    @abstractmethod
    def record(self, measurement: Measurement) -> None:
        """Adds its metrics to this worker's measurement, whose samples count the timed work."""
