"""How fast Hugging Face tokenizers and tiktoken turn texts into ids."""

import time
from dataclasses import dataclass
from typing import Any, Literal

from runner.bench import Bench
from runner.channel import Channel
from runner.errors import Planned, RefusedError, UnsupportedError
from runner.inputs import batches, spool
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Text
from runner.session import Session
from runner.system import machine
from runner.workloads.timed import TimedCall, TimedWorkload


@dataclass(frozen=True)
class Tokenizer(TimedWorkload):
    library: Literal["huggingface", "tiktoken"]
    encoding: Text | None
    batch_size: Count

    libraries = ("tokenizers",)
    columns = ("bytes_per_s", "input_tokens_per_s", "items_per_s")
    tuning_keys = ("batch_size", "library")

    @property
    def builtin_texts(self) -> str:
        return "comments.csv"

    @property
    def default_model(self) -> str | None:
        return None if self.encoding else "openai-community/gpt2"

    def check(self, job: Job) -> None:
        if self.encoding and self.library != "tiktoken":
            raise RefusedError("workload.encoding is tiktoken's. Add workload.library=tiktoken.")
        if job.model.tokenizer:
            raise RefusedError(f"Name the tokenizer itself: model.name={job.model.tokenizer}.")
        if self.encoding and job.model.name:
            raise RefusedError("Set workload.encoding or a model, not both.")

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(*self.timed_call(job, session))

    def timed_call(self, job: Job, session: Session) -> TimedCall:
        hardware, backend = job.hardware, job.optimization
        if hardware.device == "cuda" or hardware.device_index is not None:
            raise UnsupportedError("Tokenizers run on the CPU. Use hardware=cpu.")
        if job.precision.format != "fp32" or not backend.is_default or backend.attention != "auto":
            raise UnsupportedError("A tokenizer has no precision or optimization. Unset them.")
        # `tokenizers` sizes its pool when the process starts.
        threads = hardware.threads or machine.usable_cores()
        return TimedCall(job.updated({"hardware.threads": threads}), measure)


def measure(job: Job, channel: Channel) -> Measurement:
    from runner.workloads.tokenizer import libraries

    workload, threads = job.workload, job.hardware.threads or 1
    assert isinstance(workload, Tokenizer)
    measurement, texts = Measurement(), list(spool.plain_texts(channel.scratch))
    if job.hardware.limit_bytes:
        machine.limit_data(job.hardware.limit_bytes)
    source = None
    if not workload.encoding:
        source = libraries.Source(job.model)
        channel.send(environment=source.files.version)
        if source.files.commit:
            measurement.observed["revision"] = source.files.commit
    start = time.perf_counter()
    encoder: libraries.HuggingFace | libraries.Tiktoken
    if source is None:
        encoder = libraries.Tiktoken.named(str(workload.encoding), threads)
    elif workload.library == "tiktoken":
        encoder = libraries.Tiktoken.like(source, threads)
    else:
        encoder = libraries.HuggingFace(source)
    if source:  # a named encoding may have been downloaded just now
        measurement.metrics["load_s"] = time.perf_counter() - start
    if job.dry_run:
        raise Planned

    def count(batch: list[str], rows: Any) -> dict[str, float]:
        size = sum(len(text.encode()) for text in batch)
        return {"items": len(batch), "input_tokens": sum(map(len, rows)), "bytes": size}

    groups = batches.chunks(texts, workload.batch_size)
    bench = Bench(job.timing, encoder.encode, count, team=channel)
    bench.warm_up(groups, after_first=machine.reset_peak_rss)
    measurement.samples = {name: [values] for name, values in bench.run(groups).items()}
    if peak := machine.peak_rss_bytes():
        measurement.metrics["peak_rss_bytes"] = peak
    measurement.observed |= {"device": "cpu", "threads": threads, **encoder.observe()}
    if threads > machine.usable_cores():
        measurement.warnings.append(f"There are fewer cores than the {threads} threads.")
    if source and isinstance(encoder, libraries.Tiktoken):
        machine.limit_data(None)
        encoder.check_ids(libraries.HuggingFace(source), groups)
        measurement.observed["same_ids_as_huggingface"] = True
    return measurement
