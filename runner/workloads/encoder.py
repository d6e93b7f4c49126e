"""How fast a model gets through its inputs, for every task that is one forward pass."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from runner.backends.harness import Harness
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches, spool, tokens
from runner.inputs.records import kind_of, noun
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count
from runner.session import Session
from runner.system import machine
from runner.tasks import selection
from runner.tasks.encoding import EncoderTask
from runner.tasks.task import Comparison, Side
from runner.workloads import inference, rounding, text_shard
from runner.workloads.predictions import Predictions
from runner.workloads.shard import Shard

MAX_LISTED = 10_000
TIMED_TEXTS = 512
_LIBRARIES_BYTES = 300 * 2**20


@dataclass(frozen=True)
class EncoderKeys:
    batch_size: Count | None
    token_budget: Count
    sort_by_length: bool
    max_length: Count | None
    pooling: Literal["mean", "cls", "lasttoken"] | None
    workers: Count


@dataclass(frozen=True)
class Encoder(EncoderKeys, inference.Inference):
    task_type = EncoderTask
    for_media: ClassVar[dict[str, str]] = {"image": "runner.workloads.image_encoder.ImageEncoder"}
    usual_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    columns = (
        *("items_per_s", "items_per_s_per_thread", "input_tokens_per_s", "latency_p50_ms"),
        "padding_share",
    )
    tuning_keys = ("batch_size", "token_budget", "sort_by_length", "workers")

    @property
    def builtin_texts(self) -> str:
        return "comments.csv"

    @property
    def worker_count(self) -> int:
        return self.workers

    def check_workers(self, session: Session) -> None:
        """Each takes hundreds of megabytes just to import its libraries."""
        if self.workers > session.data["data_texts"]:
            raise UnsupportedError("There are more workers than inputs. Lower workload.workers.")
        if self.workers * _LIBRARIES_BYTES > machine.available_bytes():
            raise JobError(f"{self.workers} workers do not fit in memory. Use fewer.", "oom")

    def batch(self, indices: list[int], lengths: list[int]) -> list[list[int]]:
        if self.sort_by_length:
            # Longest first, so that a lack of memory shows at once.
            indices = sorted(indices, key=lambda index: -lengths[index])
        if self.batch_size:
            return batches.chunks(indices, self.batch_size)
        return batches.within_budget(indices, lengths, self.token_budget)

    def open_shard(self, harness: Harness, max_items: int | None = None) -> Shard:
        return text_shard.TextShard(harness, self, max_items)

    def measure(
        self, harness: Harness, max_items: int | None = None, fill: bool = False
    ) -> Measurement:
        return self.open_shard(harness, max_items).measure()

    def answer(self, harness: Harness, side: str) -> Measurement:
        return self.open_shard(harness).answer(side)

    def trial(self, harness: Harness, side: str | None) -> Measurement:
        return self.open_shard(harness).measure(side)

    def predict(self, harness: Harness, texts: list[Any]) -> dict[int, Any]:
        task: Any = harness.task
        # Sharded by characters, so that each worker tokenizes only its own texts.
        sizes = [min(len("".join(text)), 4 * task.max_length) + 8 for text in texts]
        indices = batches.shards(sizes, self.workers)[harness.channel.rank]
        answers = {}

        def encode(task: EncoderTask, inputs: list[Any]) -> list[list[tokens.Row]]:
            blank = tokens.Row(harness.checkpoint.never_empty([[]])[0])
            return [[row if row.ids else blank for row in own] for own in task.encode(inputs)]

        for kind in {kind_of(texts[index]) for index in indices}:
            own = [index for index in indices if kind_of(texts[index]) == kind]
            inputs = [texts[index] for index in own]
            task = self._for_pairs(harness) if kind == "pair" else harness.task
            tokenized = tokens.tokenize(functools.partial(encode, task), inputs)
            placed = text_shard.place(harness, self, tokenized, range(len(own)))
            rows = (row for batch in placed for row in batch.split(harness, batch.run(harness)))
            for index, output in text_shard.by_input(task, tokenized, rows):
                answers[own[index]] = task.answer(task.decode(inputs[index], output))
        return answers

    def _for_pairs(self, harness: Harness) -> Any:
        """`runner.load` has no file by which task=auto could have known of them."""
        if not harness.pair_task:
            task: Any = selection.task_for(replace(harness.job, has_pairs=True), harness.checkpoint)
            if task.name != harness.task.name:
                task.load(harness.checkpoint, self)
            harness.pair_task = harness.task if task.name == harness.task.name else task
        return harness.pair_task

    def compare(
        self, task: EncoderTask, scratch: Path, baseline: Measurement, candidate: Measurement
    ) -> Comparison:
        """Its outputs are the texts whose answer changed."""
        old = Predictions(scratch, "baseline", baseline.observed["workers"])
        new = Predictions(scratch, "candidate", candidate.observed["workers"])
        comparison = task.compare(Side(baseline.observed, old), Side(candidate.observed, new))
        comparison.inputs = comparison.inputs or f"{noun(next(spool.read(scratch)).kind)}s"
        if math.isfinite(difference := rounding.largest_difference(old, new)):
            comparison.metrics["output_difference_max"] = difference
        changed = int(sum(comparison.changed))
        counts = {"compared_items": len(comparison.changed), "changed_items": changed}
        comparison.metrics = counts | comparison.metrics
        rows = enumerate(zip(spool.read(scratch), old.entries(), new.entries(), strict=True))
        listed = itertools.islice(itertools.compress(rows, comparison.changed), MAX_LISTED)
        for index, (record, before, after) in listed:
            row: dict[str, Any] = {**record.cells(), "baseline": before.description}
            row |= {"candidate": after.description, "label": record.label}
            row |= {name: values[index] for name, values in comparison.details.items()}
            comparison.outputs.append({key: cell for key, cell in row.items() if cell is not None})
        if changed > MAX_LISTED:
            comparison.warn(f"Only the first {MAX_LISTED:,} texts that changed are listed.")
        if (
            len(limits := {side.observed.get("max_length", 0) for side in (baseline, candidate)})
            > 1
        ):
            comparison.warn(
                f"One side cuts texts at {min(limits)} tokens, and the other at {max(limits)}. "
                "Set workload.max_length for both."
            )
        return comparison

    def for_timing(
        self, jobs: dict[str, Job], items: int | None, tokens: int | None
    ) -> tuple[dict[str, Job], int]:
        return jobs, max(items or TIMED_TEXTS, *(j.workload.worker_count for j in jobs.values()))
