"""How fast one call of a model is, by batch and length."""

import math
from dataclasses import dataclass
from typing import Any

from runner.backends import resident
from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.inputs import batches
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count
from runner.session import Session


@dataclass(frozen=True)
class Forward(Workload):
    batch_size: Count
    input_tokens: Count
    resident: list[str]

    usual_model = "distilbert/distilgpt2"
    columns = ("input_tokens_per_s", "items_per_s", "latency_p50_ms")
    tuning_keys = ("batch_size", "resident")

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(job, measure)

    def run(self, job: Job, session: Session) -> Measurement:
        return session.repeat(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    import torch

    workload = job.workload
    assert isinstance(workload, Forward)
    harness, size, length = open_backend(job, channel), workload.batch_size, workload.input_tokens
    checkpoint = harness.checkpoint
    checkpoint.need_positions(length, f"{length:,} tokens")
    resident.hold(harness, workload.resident)
    harness.load()
    rows = batches.synthetic(harness.tokenizer, checkpoint.vocabulary, size, length, job.seed)
    inputs = batches.pad(rows, 0, left=False)
    if checkpoint.head == "Seq2SeqLM":
        inputs["decoder_input_ids"] = rows
    placed = harness.place(inputs)

    def call(batch: dict[str, Any]) -> Any:
        with torch.inference_mode(), harness.arithmetic():
            return harness.model(**batch)[0]

    def count(_: Any, output: Any) -> dict[str, float]:
        if not math.isfinite(output.max()):
            raise harness.not_finite()
        return {"items": size, "input_tokens": size * length}

    return harness.measure(harness.bench(call, count), [placed])
