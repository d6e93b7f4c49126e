"""How fast a model generates text."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, TypeVar

from runner.backends import resident
from runner.backends.decoding import Decoding, DecodingKeys
from runner.backends.harness import Harness
from runner.backends.loaded import Generated
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches, spool
from runner.inputs.records import kind_of
from runner.job import Job
from runner.models import padding
from runner.result import Measurement
from runner.schema import Count
from runner.session import Session
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Comparison
from runner.workloads import completion, inference, teacher_forcing
from runner.workloads.teacher_forcing import Prompts

TIMED_PROMPTS = 4
T = TypeVar("T")


@dataclass(frozen=True)
class GenerationKeys(DecodingKeys):
    batch_size: Count
    input_tokens: Count | None
    resident: list[str]


@dataclass(frozen=True)
class Generation(GenerationKeys, inference.Inference):
    task_type = GenerativeTask
    usual_model = "distilbert/distilgpt2"
    mode = "generate"
    takes_server: ClassVar[bool] = True
    for_media: ClassVar[dict[str, str]] = {"audio": "runner.workloads.transcription.Transcription"}
    columns: ClassVar[tuple[str, ...]] = (
        *("output_tokens_per_s", "ms_per_token", "latency_p50_ms", "ttft_ms", "inter_token_ms"),
        *("bandwidth_share", "load_s"),
    )
    tuning_keys = ("batch_size", "resident")

    @property
    def builtin_texts(self) -> str | None:
        return None if self.input_tokens else "prompts.txt"

    def run(self, job: Job, session: Session) -> Measurement:
        return with_bandwidth_share(super().run(job, session))

    def measure(
        self, harness: Harness, max_items: int | None = None, fill: bool = False
    ) -> Measurement:
        """Times the first `max_items` prompts. With `fill`, fewer are repeated to make so many."""
        prompts = self._load(harness)
        rows = itertools.cycle(prompts.rows) if fill else prompts.rows
        prompts.rows = list(itertools.islice(rows, max_items))
        measurement = self._time(harness, prompts, probes_bandwidth=max_items is None)
        if max_items is None:
            outputs = [row["output"] for row in measurement.outputs]
            teacher_forcing.score(harness, prompts, outputs, self.fixed_length, self.batch_size)
        return measurement

    def answer(self, harness: Harness, side: str) -> Measurement:
        prompts, decoding = self._load(harness), self.decoding(harness)
        pairs = teacher_forcing.answer(harness, prompts, decoding, self.batch_size, side)
        return dataclasses.replace(harness.finish({}), outputs=pairs)

    def trial(self, harness: Harness, side: str | None) -> Measurement:
        """Times one batch at a fixed length, and then answers all the prompts."""
        prompts = self._load(harness)
        first = Prompts(prompts.texts, prompts.rows[: self.batch_size])
        measurement = dataclasses.replace(self, fixed_length=True)._time(harness, first)
        prompts.references = []  # a search goes by agreement alone
        if not side:
            return dataclasses.replace(measurement, outputs=[])
        decoding = self.decoding(harness)
        pairs = teacher_forcing.answer(harness, prompts, decoding, self.batch_size, side)
        return dataclasses.replace(measurement, outputs=pairs)

    def predict(
        self, harness: Harness, texts: list[Any], new_tokens: int | None = None
    ) -> dict[int, Any]:
        return dict(
            enumerate(completion.complete(harness, self, texts, self.batch_size, new_tokens))
        )

    def decoding(self, harness: Harness) -> Decoding:
        """What is measured. A text that is free to end keeps to a saved limit that is lower."""
        if self.new_tokens or self.fixed_length:
            return harness.decoding(self)
        saved = harness.checkpoint.saved_limit(None) or self.default_new_tokens
        return harness.decoding(self, min(saved, self.default_new_tokens))

    def compare(
        self, task: GenerativeTask, scratch: Path, baseline: Measurement, candidate: Measurement
    ) -> Comparison:
        comparison = task.compare(candidate.outputs)
        comparison.metrics.setdefault("compared_items", len(candidate.outputs))
        if self.do_sample:
            comparison.warn("Sampled texts diverge by chance; judge by top-1 agreement and KL.")
        return comparison

    def for_timing(
        self, jobs: dict[str, Job], items: int | None, tokens: int | None
    ) -> tuple[dict[str, Job], int]:
        """Whole batches at one fixed length, since one side may generate more than the other."""
        rows = math.lcm(*(job.get("workload.batch_size") for job in jobs.values()))
        length = min(tokens or self.measured_tokens, self.measured_tokens)
        fixed = {"workload.new_tokens": length, "workload.fixed_length": True}
        jobs = {side: job.updated(fixed) for side, job in jobs.items()}
        return jobs, math.ceil((items or TIMED_PROMPTS) / rows) * rows

    def prompts(self, harness: Harness, task: GenerativeTask) -> Prompts:
        if not self.input_tokens:
            records = list(spool.read(harness.channel.scratch))
            inputs = [task.prompt_of(record, not harness.job.data.path) for record in records]
            task.check_kind(kind_of(inputs[0]))
            harness.measurement.observed["chat_template"] = task.is_templated(inputs[0])
            texts, references = [r.text for r in records], [r.answers for r in records]
            return Prompts(texts, task.tokenize(inputs), inputs, references)
        sizes = harness.checkpoint.vocabulary, self.batch_size, self.input_tokens
        rows = batches.synthetic(harness.tokenizer, *sizes, harness.job.seed)
        return Prompts(task.detokenize(rows), rows)

    def timed_call(
        self, harness: Harness, prompts: Prompts, on_step: Callable[[], None]
    ) -> Callable[[list[list[int]]], Callable[[], Generated]]:
        """Returns a function that turns a batch of prompts into the call that is timed."""
        model, decoding = harness.loaded, self.decoding(harness)
        return lambda rows: functools.partial(
            model.generate, model.place_prompts(rows), decoding, on_step, False
        )

    def groups(self, harness: Harness, inputs: list[T], name: str = "prompts") -> list[list[T]]:
        size = self.batch_size
        if len(inputs) < size:
            harness.warn(f"The {len(inputs)} {name} were repeated to fill one batch of {size}.")
            inputs = list(itertools.islice(itertools.cycle(inputs), size))
        elif rest := len(inputs) % size:
            harness.warn(
                f"The last batch holds {rest} of {size} {name}, and counts like the others."
            )
        return batches.chunks(inputs, size)

    def _load(self, harness: Harness) -> Prompts:
        prompts, checkpoint = self.prompts(harness, self.load_task(harness)), harness.checkpoint
        if not all(prompts.rows):
            raise JobError("A prompt gives no tokens with this tokenizer. Remove it.")
        checkpoint.check_ids(max(map(max, prompts.rows)))
        decoding = self.decoding(harness)
        longest, new = max(map(len, prompts.rows)), decoding.new_tokens
        needed = longest + new if checkpoint.is_causal else max(longest, new + 1)
        checkpoint.need_positions(needed, f"{longest:,} prompt tokens and {new:,} new ones")
        if self.batch_size > 1 and not harness.backend.is_served:
            lengths = list(map(len, prompts.rows)) * 2  # a single prompt is repeated
            if len(padding.prompt_groups(harness.config, lengths, new)) > 1:
                raise UnsupportedError(
                    "In a batch of these prompts, this model gives other texts than for each "
                    "alone. Use workload.batch_size=1."
                )
        if not self.do_sample and (self.top_k or self.top_p or self.temperature):
            harness.warn("top_k, top_p and temperature do nothing unless do_sample is true.")
        harness.measurement.observed["decoding"] = decoding.describe()
        with harness.channel.turn():
            if not harness.resident:
                resident.hold(harness, self.resident)
            harness.load()
        return prompts

    def _time(
        self, harness: Harness, prompts: Prompts, probes_bandwidth: bool = False
    ) -> Measurement:
        groups, size = self.groups(harness, prompts.rows), self.batch_size
        latest = [Generated([]) for _ in groups]

        def count(index: int, generated: Generated) -> dict[str, float]:
            latest[index] = generated
            return {
                "items": len(groups[index]),
                "input_tokens": sum(map(len, groups[index])),
                "output_tokens": sum(map(len, generated.tokens)),
                **(generated.counts or {}),
            }

        bench = harness.bench(lambda index: calls[index](), count)
        bench.prepare = lambda _: harness.loaded.seed(harness.job.seed)
        calls = list(map(self.timed_call(harness, prompts, bench.on_token), groups))
        widths = [max(map(len, group)) for group in groups]
        # On CUDA, each length of the cache is a shape, and only a call shows how far a text goes.
        may_differ = harness.device.is_cuda and not self.fixed_length
        # Longest first, since a static cache keeps the largest size that it has had.
        shapes = {
            (-width, len(group), min(map(len, group)) < width, index if may_differ else 0): index
            for index, (width, group) in enumerate(zip(widths, groups, strict=True))
        }
        by_shape = [shapes[shape] for shape in sorted(shapes)]
        measurement = harness.measure(bench, range(len(groups)), by_shape)
        pairs = zip(prompts.texts, teacher_forcing.texts_of(harness, latest), strict=False)
        measurement.outputs = [{"prompt": prompt, "output": output} for prompt, output in pairs]
        measurement.observed["batch_size"] = len(groups[0])
        # Not beside another side, whose own reading would take half of the bandwidth.
        is_alone = probes_bandwidth and harness.channel.sides == 1
        if is_alone and not harness.backend.is_served and "inter_token_ms" in measurement.samples:
            from runner.workloads import bandwidth

            cached = fmean(widths) + fmean(max(map(len, batch.tokens)) for batch in latest) / 2
            rows = size * self.decoding(harness).num_beams
            measurement.metrics |= bandwidth.figures(harness, rows, cached)
        return measurement


def with_bandwidth_share(measurement: Measurement) -> Measurement:
    metrics = measurement.metrics
    if {"step_bytes", "inter_token_ms"} <= metrics.keys():
        reached = metrics["step_bytes"] / metrics["inter_token_ms"] * 1000
        metrics["bandwidth_share"] = reached / metrics["memory_bandwidth_bytes_per_s"]
    return measurement
