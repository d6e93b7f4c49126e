"""How fast one call of a model is, by batch and length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.bench import Bench
from runner.inputs import batches
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count

if TYPE_CHECKING:
    from runner.channel import Channel
    from runner.session import Session


@dataclass(frozen=True)
class Forward(Workload):
    batch_size: Count
    input_tokens: Count
    resident: list[str]

    usual_model = "distilbert/distilgpt2"

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(job, measure)

    def run(self, job: Job, session: Session) -> Measurement:
        return session.repeat(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    import torch

    from runner.backends import resident
    from runner.backends.base import open_backend

    workload = job.workload
    assert isinstance(workload, Forward)
    backend, size, length = open_backend(job, channel), workload.batch_size, workload.input_tokens
    checkpoint = backend.checkpoint
    checkpoint.need_positions(length, f"{length:,} tokens")
    resident.hold(backend, workload.resident)
    backend.load(checkpoint.task)
    rows = batches.synthetic(backend.tokenizer, checkpoint.vocabulary, size, length, job.seed)
    inputs = batches.pad(rows, 0, left=False)
    if checkpoint.task == "Seq2SeqLM":
        inputs["decoder_input_ids"] = rows
    placed = backend.place(inputs)

    def call(batch: dict[str, Any]) -> Any:
        with torch.inference_mode(), backend.arithmetic():
            return backend.model(**batch)[0]

    def count(_: Any, output: Any) -> dict[str, float]:
        if not output.amax().isfinite():
            raise backend.not_finite()
        return {"items": size, "input_tokens": size * length}

    bench = Bench(job.timing, call, count, synchronize=backend.device.synchronize, team=channel)
    return backend.measure(bench, [placed])
