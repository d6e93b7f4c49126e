"""How fast one call of a model is, by batch and length."""

import math
from dataclasses import dataclass
from typing import Any

from runner.backends import resident, suitability
from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count
from runner.session import Session
from runner.tasks.examples import examples_of
from runner.workloads.timed import TimedCall, TimedWorkload


@dataclass(frozen=True)
class Forward(TimedWorkload):
    batch_size: Count
    input_tokens: Count
    resident: list[str]

    default_model = "distilbert/distilgpt2"
    columns = ("input_tokens_per_s", "items_per_s", "latency_p50_ms")
    tuning_keys = ("batch_size", "resident")

    def check_before_imports(self, job: Job) -> None:
        suitability.check(job)

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(job, measure)

    def timed_call(self, job: Job, session: Session) -> TimedCall:
        return TimedCall(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    import torch

    workload = job.workload
    assert isinstance(workload, Forward)
    harness = open_backend(job, channel)
    examples = examples_of(harness.task, harness.checkpoint, job)
    timed = examples.to_time(workload.batch_size, workload.input_tokens, job.seed)
    harness.measurement.observed |= timed.observed
    resident.hold(harness, workload.resident)
    harness.load()

    def call(batch: dict[str, Any]) -> Any:
        with torch.inference_mode(), harness.arithmetic():
            return harness.model(**batch)[0]

    def count(_: Any, output: Any) -> dict[str, float]:
        if not math.isfinite(output.max()):
            raise harness.not_finite()
        return {"items": workload.batch_size} | timed.work

    return harness.measure(harness.bench(call, count), [harness.place(timed.batch)])
