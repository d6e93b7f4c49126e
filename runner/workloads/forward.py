"""How fast one call of a model is, by batch and length."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.backends import resident
from runner.backends.harness import Harness, open_backend
from runner.channel import Channel
from runner.errors import UnsupportedError
from runner.inputs import batches, synthetic
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count
from runner.session import Session
from runner.tasks.encoding import ImageTask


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
    inputs = _pixels(harness, size) if harness.task.medium else _tokens(harness, size, length)
    resident.hold(harness, workload.resident)
    harness.load()
    placed = harness.place(inputs)

    def call(batch: dict[str, Any]) -> Any:
        with torch.inference_mode(), harness.arithmetic():
            return harness.model(**batch)[0]

    def count(_: Any, output: Any) -> dict[str, float]:
        if not math.isfinite(output.max()):
            raise harness.not_finite()
        return {"items": size} | ({} if harness.task.medium else {"input_tokens": size * length})

    return harness.measure(harness.bench(call, count), [placed])


def _tokens(harness: Harness, size: int, length: int) -> dict[str, Any]:
    checkpoint, seed = harness.checkpoint, harness.job.seed
    checkpoint.need_positions(length, f"{length:,} tokens")
    rows = batches.synthetic(harness.tokenizer, checkpoint.vocabulary, size, length, seed)
    decoder = {"decoder_input_ids": rows} if checkpoint.head == "Seq2SeqLM" else {}
    return batches.pad(rows, 0, left=False) | decoder


def _pixels(harness: Harness, size: int) -> dict[str, Any]:
    if not isinstance(task := harness.task, ImageTask):
        raise UnsupportedError(f"{task.name} is no single call. Use workload=generation.")
    task.load(harness.checkpoint, harness.job.workload)
    pixels = task.preprocess(synthetic.image(0))
    harness.measurement.observed["image_size"] = task.size_of(pixels)
    return {"pixel_values": np.broadcast_to(pixels, (size, *pixels.shape))}
