"""A workload in a package of one's own: python -m runner workload=sorting"""

import random
from dataclasses import dataclass

from runner.bench import Bench
from runner.channel import Channel
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count
from runner.session import Session


@dataclass(frozen=True)
class Sorting(Workload):
    size: Count  # a field for each key of conf/workload/sorting.yaml

    libraries = ()  # it needs no torch

    def run(self, job: Job, session: Session) -> Measurement:
        return session.repeat(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    """Runs in a fresh process."""
    numbers = random.Random(job.seed).choices(range(10**9), k=job.workload.size)
    bench = Bench(job.timing, sorted, lambda batch, _: {"items": len(batch)}, team=channel)
    bench.warm_up([numbers])
    samples = {name: [values] for name, values in bench.run([numbers]).items()}
    return Measurement(samples=samples, observed={"device": "cpu"})
