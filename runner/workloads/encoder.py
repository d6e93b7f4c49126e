"""How fast a classifier or an embedding model gets through texts."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from runner import machine, stats
from runner.bench import Bench
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches, spool, tokens
from runner.job import Job, Workload
from runner.result import Measurement
from runner.schema import Count
from runner.workloads import labels

if TYPE_CHECKING:
    from runner.backends import encoder as backend_encoder
    from runner.backends.base import Backend
    from runner.channel import Channel
    from runner.session import Session

MAX_OUTPUTS = 1000
_LIBRARIES_BYTES = 300 * 2**20


@dataclass(frozen=True)
class Encoder(Workload):
    batch_size: Count | None
    token_budget: Count
    sort_by_length: bool
    max_length: Count | None
    pooling: Literal["mean", "cls", "lasttoken"] | None
    workers: Count

    usual_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    @property
    def builtin_texts(self) -> str:
        return "comments.csv"

    @property
    def worker_count(self) -> int:
        return self.workers

    def plan(self, job: Job, session: Session) -> Measurement:
        self.check_workers(session)
        return session.rehearse(job, measure)

    def run(self, job: Job, session: Session) -> Measurement:
        self.check_workers(session)
        return session.repeat(job, measure)

    def groups(self, indices: list[int], lengths: list[int]) -> list[list[int]]:
        """The batches that these texts make."""
        if self.sort_by_length:
            # Longest first, so that a lack of memory shows at once.
            indices = sorted(indices, key=lambda index: -lengths[index])
        if self.batch_size:
            return batches.chunks(indices, self.batch_size)
        return batches.within_budget(indices, lengths, self.token_budget)

    def check_workers(self, session: Session) -> None:
        """Before they start: each takes hundreds of megabytes just to import its libraries."""
        if self.workers > session.data["data_texts"]:
            raise UnsupportedError("There are more workers than texts. Lower workload.workers.")
        if self.workers * _LIBRARIES_BYTES > machine.available_bytes():
            raise JobError(f"{self.workers} workers do not fit in memory. Use fewer.", "oom")


class Shard:
    """One worker's model and its share of the texts, batched and on the device."""

    def __init__(
        self, job: Job, channel: Channel, most: int | None = None, backend: Backend | None = None
    ) -> None:
        """With `most`, only so many texts, spread evenly over the file."""
        from runner.backends.base import open_backend
        from runner.backends.encoder import Encoder as Model

        workload = job.workload
        assert isinstance(workload, Encoder)
        self.channel, self.backend = channel, backend or open_backend(job, channel)
        self.model, self.most = Model(self.backend, workload.pooling), most
        max_length = self.model.max_length(workload.max_length)
        path = channel.scratch / f"tokens-{channel.side}.npz"
        with channel.turn():
            if channel.rank == 0:
                texts, start = (record.text for record in self.records()), time.perf_counter()
                made = tokens.tokenize(self.backend.tokenizer, texts, max_length, channel.progress)
                self.backend.found.metrics["tokenize_s"] = time.perf_counter() - start
                made.save(path)
        tokenized = tokens.Tokens.load(path)
        self.model.check(tokenized)
        lengths, self.count = tokenized.lengths.tolist(), len(tokenized.lengths)
        if self.count < workload.workers:
            raise UnsupportedError("There are more workers than timed texts. Time more of them.")
        self.truth = self._truth() if job.data.label_column is not None else None
        with channel.turn():
            if not self.backend.is_loaded:
                self.backend.load(self.model.task)

        channel.stage("batching")
        groups = workload.groups(batches.shards(lengths, workload.workers)[channel.rank], lengths)
        self.batches = [self.model.batch(tokenized, group) for group in groups]
        padded = sum(channel.gather_side(sum(b.inputs["input_ids"].numel() for b in self.batches)))
        largest = max(channel.gather_side(max(map(len, groups))))
        if largest < (workload.batch_size or 0):
            self.backend.warn(f"There are too few texts: the largest batch holds {largest}.")
        self.backend.found.metrics |= {
            "padding_share": 1 - sum(lengths) / padded,
            "truncated_items": tokenized.truncated,
        }
        self.backend.found.observed |= {
            "head": self.model.kind,
            "max_length": max_length,
            "batch_size": largest,
            "workers": len(channel.gather_side()),
        } | ({"pooling": self.model.pooling} if self.model.pooling else {})

    def records(self) -> Iterator[spool.Record]:
        if self.most is None:
            return spool.read(self.channel.scratch)
        total = sum(1 for _ in spool.read(self.channel.scratch))
        wanted = {i * total // self.most for i in range(self.most)}
        return (one for i, one in enumerate(spool.read(self.channel.scratch)) if i in wanted)

    def _truth(self) -> np.ndarray | None:
        if self.model.kind not in ("single_label", "multi_label"):
            self.backend.warn("This model gives no labels, so there is no accuracy.")
            return None
        cells = [record.label for record in self.records()]
        return labels.expected(cells, self.model.labels, self.model.kind)

    def checked(self, rows: np.ndarray) -> np.ndarray:
        if not np.isfinite(rows).all():
            raise self.backend.not_finite()
        return rows

    def accuracy(self, logits: np.ndarray) -> dict[str, float]:
        if self.truth is None:
            return {}
        # With one label a text, a blank cell is unknown. With several, it means that none holds.
        known = self.truth.any(1) | (self.model.kind == "multi_label")
        right = (labels.chosen(logits, self.model.kind) == self.truth).all(1)[known]
        if not len(right):
            self.backend.warn("Every label is blank, so there is no accuracy.")
            return {}
        return {"labelled_items": len(right)} | stats.rate("accuracy", int(right.sum()), len(right))

    def table(self, name: str, width: int) -> np.ndarray:
        """A row for each text, in a file that all the workers of this side write to."""
        path, shape = self.channel.scratch / f"{name}.npy", (self.count, width)
        if self.channel.rank == 0:
            np.lib.format.open_memmap(path, "w+", np.float32, shape).flush()
        self.channel.gather()
        return np.asarray(np.load(path, mmap_mode="r+"))


def measure(job: Job, channel: Channel, most: int | None = None) -> Measurement:
    return timed(Shard(job, channel, most))


def timed(shard: Shard, keep: str | None = None) -> Measurement:
    """With `keep`, all the answers are left in a table of that name."""
    model, backend, channel, job = shard.model, shard.backend, shard.channel, shard.backend.job
    # Embeddings are not kept unless asked for: a million of them would outweigh the model.
    width = len(model.labels) or (model.encode(shard.batches[-1]).shape[1] if keep else 1)
    logits = shard.table(keep or f"logits-{channel.side}", width)

    def count(batch: backend_encoder.Batch, rows: np.ndarray) -> dict[str, float]:
        shard.checked(rows)
        if model.labels or keep:
            logits[batch.indices] = rows
        return {"items": len(batch.indices), "input_tokens": batch.tokens}

    bench = Bench(
        job.timing, model.encode, count, synchronize=backend.device.synchronize, team=channel
    )
    shapes = {batch.inputs["input_ids"].shape: batch for batch in shard.batches}
    found = backend.measure(bench, shard.batches, list(shapes.values()))
    if channel.rank == 0 and model.labels:
        found.metrics |= shard.accuracy(logits)
        found.outputs = _outputs(shard, logits[:MAX_OUTPUTS])
    return found


def _outputs(shard: Shard, logits: np.ndarray) -> list[dict[str, Any]]:
    kind, names = shard.model.kind, shard.model.labels
    said: list[Any] = [labels.named(flags, names) for flags in labels.chosen(logits, kind)]
    if kind == "regression":
        said = [", ".join(f"{value:.4g}" for value in row) for row in logits]
    records = itertools.islice(shard.records(), len(logits))
    return [
        {"prompt": record.text, "output": output}
        | ({} if shard.truth is None else {"label": record.label})
        for record, output in zip(records, said, strict=True)
    ]
