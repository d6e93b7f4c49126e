"""How fast a model generates text."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from runner.bench import Bench
from runner.inputs import batches, spool
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count, Index, Positive, Rule

if TYPE_CHECKING:
    from runner.backends.generator import Answer, Batch, Generator
    from runner.channel import Channel
    from runner.session import Session

TopP = Annotated[float, Rule("a number above 0, and at most 1", lambda x: 0 < x <= 1)]


@dataclass(frozen=True)
class Generation(Workload):
    batch_size: Count
    new_tokens: Count
    input_tokens: Count | None
    fixed_length: bool
    num_beams: Count
    do_sample: bool
    top_k: Index | None
    top_p: TopP | None
    temperature: Positive | None
    resident: list[str]

    usual_model = "distilbert/distilgpt2"
    mode = "generate"

    @property
    def builtin_texts(self) -> str | None:
        return None if self.input_tokens else "prompts.txt"

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(job, measure)

    def run(self, job: Job, session: Session) -> Measurement:
        return with_bandwidth_share(session.repeat(job, measure))


def with_bandwidth_share(found: Measurement) -> Measurement:
    metrics = found.metrics
    if {"step_bytes", "inter_token_ms"} <= metrics.keys():
        reached = metrics["step_bytes"] / metrics["inter_token_ms"] * 1000
        metrics["bandwidth_share"] = reached / metrics["memory_bandwidth_bytes_per_s"]
    return found


@dataclass
class Prompts:
    texts: list[str]
    rows: list[list[int]]


def load(job: Job, workload: Generation, channel: Channel) -> tuple[Generator, Prompts]:
    from runner.backends.base import open_backend
    from runner.backends.generator import Generator

    generator = Generator(open_backend(job, channel))
    prompts = prompts_for(generator, workload)
    load_model(generator, workload)
    return generator, prompts


def prompts_for(generator: Generator, workload: Generation) -> Prompts:
    tokenizer, job, channel = generator.tokenizer, generator.backend.job, generator.backend.channel
    if length := workload.input_tokens:
        size = workload.batch_size
        rows = batches.synthetic(
            tokenizer, generator.backend.checkpoint.vocabulary, size, length, job.seed
        )
        texts = generator.decode(rows)
    else:
        texts = [record.text for record in spool.read(channel.scratch)]
        rows = tokenizer(texts)["input_ids"]
    generator.check(rows, workload.new_tokens)
    if not workload.do_sample and (workload.top_k or workload.top_p or workload.temperature):
        generator.backend.warn("top_k, top_p and temperature do nothing unless do_sample is true.")
    return Prompts(texts, rows)


def load_model(generator: Generator, workload: Generation) -> None:
    from runner.backends import resident

    with generator.backend.channel.turn():
        if not generator.backend.is_loaded:
            resident.hold(generator.backend, workload.resident)
        generator.load()


def measure(job: Job, channel: Channel, most: int | None = None, fill: bool = False) -> Measurement:
    """With `most`, only the first so many prompts are timed. With `fill`, fewer are repeated."""
    workload = job.workload
    assert isinstance(workload, Generation)
    generator, prompts = load(job, workload, channel)
    if fill:
        prompts.rows = list(itertools.islice(itertools.cycle(prompts.rows), most))
    return timed(generator, prompts, workload, most)


def timed(
    generator: Generator,
    prompts: Prompts,
    workload: Generation,
    most: int | None = None,
    call: Callable[[Batch], Answer] | None = None,
) -> Measurement:
    from runner.workloads import bandwidth

    job, channel = generator.backend.job, generator.backend.channel
    backend, rows, size = generator.backend, prompts.rows[:most], workload.batch_size
    if len(rows) < size:
        backend.warn(f"The {len(rows)} prompts were repeated to fill one batch of {size}.")
        rows = list(itertools.islice(itertools.cycle(rows), size))
    elif rest := len(rows) % size:
        backend.warn(f"The last batch holds {rest} of {size} prompts, and counts like the others.")
    placed = [generator.batch(chunk) for chunk in batches.chunks(rows, size)]
    call = call or functools.partial(generator.generate, settings=generator.settings(workload))
    said: dict[int, list[list[int]]] = {}

    def count(batch: Batch, answer: Answer) -> dict[str, float]:
        said[id(batch)] = generator.new_tokens(batch, answer)
        return {
            "items": len(batch.rows),
            "input_tokens": sum(map(len, batch.rows)),
            "output_tokens": sum(map(len, said[id(batch)])),
        }

    bench = Bench(job.timing, call, count, generator.seed, backend.device.synchronize, channel)
    generator.on_token = bench.on_token
    # Longest first, since a static cache keeps the largest size that it has had.
    shapes = {batch.inputs["input_ids"].shape: batch for batch in placed}
    longest_first = [shapes[shape] for shape in sorted(shapes, key=lambda shape: -shape[1])]
    found = backend.measure(bench, placed, longest_first)
    texts = generator.decode([row for batch in placed for row in said[id(batch)]])
    pairs = zip(prompts.texts, texts, strict=False)
    found.outputs = [{"prompt": prompt, "output": output} for prompt, output in pairs]
    found.observed["batch_size"] = len(placed[0].rows)
    # Not beside another side, whose own reading would take half of the bandwidth.
    if most is None and channel.sides == 1 and "inter_token_ms" in found.samples:
        steps = fmean(max(map(len, said[id(batch)])) for batch in placed)
        cached = fmean(batch.inputs["input_ids"].shape[1] for batch in placed) + steps / 2
        found.metrics |= bandwidth.figures(backend, size * workload.num_beams, cached)
    return found
