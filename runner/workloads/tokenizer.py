"""How fast Hugging Face tokenizers and tiktoken turn texts into ids."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from runner import machine
from runner.bench import Bench
from runner.errors import JobError, Planned, RefusedError, UnsupportedError
from runner.inputs import batches, spool
from runner.job import Job, Optimization, Workload
from runner.result import Measurement
from runner.schema import Count, Text

if TYPE_CHECKING:
    from runner.backends.tokenizing import Tokenizing
    from runner.channel import Channel
    from runner.session import Session


@dataclass(frozen=True)
class Tokenizer(Workload):
    library: Literal["huggingface", "tiktoken"]
    encoding: Text | None
    batch_size: Count

    usual_model = "openai-community/gpt2"
    libraries = ("tokenizers",)

    @property
    def builtin_texts(self) -> str:
        return "comments.csv"

    @property
    def default_model(self) -> str | None:
        return None if self.encoding else self.usual_model

    def check(self, job: Job) -> None:
        if self.encoding and self.library != "tiktoken":
            raise RefusedError("workload.encoding is tiktoken's. Add workload.library=tiktoken.")
        if job.model.tokenizer:
            raise RefusedError(f"Name the tokenizer itself: model.name={job.model.tokenizer}.")
        if self.encoding and job.model.name:
            raise RefusedError("Set workload.encoding or a model, not both.")

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(_on_the_cpu(job), measure)

    def run(self, job: Job, session: Session) -> Measurement:
        return session.repeat(_on_the_cpu(job), measure)


def _on_the_cpu(job: Job) -> Job:
    """With its threads settled: the pool of `tokenizers` is sized as the process starts."""
    hardware = job.hardware
    if hardware.device == "cuda" or hardware.device_index is not None:
        raise UnsupportedError("Tokenizers run on the CPU. Use hardware=cpu.")
    if job.precision.format != "fp32" or job.optimization != Optimization():
        raise UnsupportedError("A tokenizer has no precision or optimization. Unset them.")
    threads = hardware.threads or machine.usable_cores()
    return dataclasses.replace(job, hardware=dataclasses.replace(hardware, threads=threads))


def measure(job: Job, channel: Channel) -> Measurement:
    from runner.backends import tokenizing

    workload, threads = job.workload, job.hardware.threads or 1
    assert isinstance(workload, Tokenizer)
    found, texts = Measurement(), [record.text for record in spool.read(channel.scratch)]
    if job.hardware.limit_bytes:
        machine.limit_data(job.hardware.limit_bytes)
    source = None
    if not workload.encoding:
        source = tokenizing.Source(job.model)
        channel.send(environment=source.files.version)
        found.observed |= {"revision": source.files.commit} if source.files.commit else {}
    start = time.perf_counter()
    tool: Tokenizing
    if source is None:
        tool = tokenizing.Tiktoken.named(str(workload.encoding), threads)
    elif workload.library == "tiktoken":
        tool = tokenizing.Tiktoken.like(source, threads)
    else:
        tool = tokenizing.HuggingFace(source)
    if source:  # a named encoding may have been downloaded just now
        found.metrics["load_s"] = time.perf_counter() - start
    if job.dry_run:
        raise Planned

    def count(some: list[str], rows: Any) -> dict[str, float]:
        size = sum(len(text.encode()) for text in some)
        return {"items": len(some), "input_tokens": sum(map(len, rows)), "bytes": size}

    groups = batches.chunks(texts, workload.batch_size)
    bench = Bench(job.timing, tool.encode, count, team=channel)
    bench.warm_up(groups, after_first=machine.reset_peak_rss)
    found.samples = {name: [values] for name, values in bench.run(groups).items()}
    if peak := machine.peak_rss_bytes():
        found.metrics["peak_rss_bytes"] = peak
    found.observed |= {"device": "cpu", "threads": threads, **tool.observe()}
    if threads > machine.usable_cores():
        found.warnings.append(f"There are fewer cores than the {threads} threads.")
    if source and workload.library == "tiktoken":
        machine.limit_data(None)
        _check_ids(tool, tokenizing.HuggingFace(source), groups)
        found.observed["same_ids_as_huggingface"] = True
    return found


def _check_ids(tool: Tokenizing, other: Tokenizing, groups: list[list[str]]) -> None:
    for some in groups:
        for text, ours, theirs in zip(some, tool.encode(some), other.encode(some), strict=True):
            if ours != theirs:
                raise JobError(
                    f"tiktoken gives other ids than this model's tokenizer for {text[:60]!r}, so "
                    "it would not do the same work. Use workload.library=huggingface.",
                    "unsupported",
                )
