"""One encoder worker's share of the texts: tokenized, batched, run, and decoded."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends.harness import Harness
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches, spool, tokens
from runner.result import Measurement
from runner.tasks.base import EncoderTask
from runner.workloads.predictions import Entry, Predictions

if TYPE_CHECKING:
    from runner.workloads.encoder import Encoder

MAX_OUTPUTS = 1000


@dataclass
class Batch:
    indices: np.ndarray  # of its texts
    lengths: np.ndarray
    inputs: dict[str, Any]

    @classmethod
    def of(cls, harness: Harness, indices: Sequence[int], rows: list[list[int]]) -> Batch:
        harness.checkpoint.check_ids(max(map(max, rows)))
        inputs = harness.place(batches.pad(rows, harness.config.pad_token_id, left=False))
        return cls(np.array(indices), np.array(list(map(len, rows))), inputs)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), int(self.lengths.max())

    def run(self, harness: Harness) -> np.ndarray:
        """The timed call. It ends with the pooled output back on the CPU."""
        model, task = harness.loaded, harness.task
        assert isinstance(task, EncoderTask)
        return model.to_numpy(task.pool(model.forward(self.inputs), self.inputs, model.xp))

    def split(self, harness: Harness, output: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each text's index and its output, without padding."""
        for index, length, row in zip(self.indices.tolist(), self.lengths, output, strict=True):
            row = row[:length] if output.ndim == 3 else row
            if not np.isfinite(row).all():
                raise harness.not_finite()
            yield index, row


class Shard:
    def __init__(self, harness: Harness, workload: Encoder, max_items: int | None = None):
        """With `max_items`, it takes only so many texts, spread evenly over the file."""
        self.harness, self.channel, self.max_items = harness, harness.channel, max_items
        self.task: EncoderTask = workload.load_task(harness)
        channel, max_length = self.channel, self.task.max_length
        if workload.pooling and "pooling" not in self.task.observe():
            harness.warn(f"workload.pooling does nothing for {self.task.name}.")
        path = channel.scratch / f"tokens-{channel.side}.npz"
        with channel.turn():
            if channel.rank == 0:
                texts = (record.text for record in self._records())
                with harness.timed("tokenize_s"):
                    made = tokens.tokenize(self.task.tokenize, texts, max_length, channel.progress)
                made.save(path)
        tokenized = tokens.Tokens.load(path)
        lengths = tokenized.lengths.tolist()
        if 0 in lengths:
            raise JobError(f"Text {lengths.index(0) + 1} gives no tokens. Remove it.")
        if len(lengths) < workload.workers:
            raise UnsupportedError("There are more workers than timed texts. Time more of them.")
        self.labels = None
        if harness.job.data.label_column is not None:
            self.labels = self.task.parse_labels([record.label for record in self._records()])
            if self.labels is None:
                harness.warn("This model gives no labels, so there is no accuracy.")
        with channel.turn():
            harness.load()

        channel.stage("batching")
        groups = workload.batch(batches.shards(lengths, workload.workers)[channel.rank], lengths)
        self.batches = [
            Batch.of(harness, group, list(map(tokenized.row, group))) for group in groups
        ]
        padded = sum(channel.gather_side(sum(b.shape[0] * b.shape[1] for b in self.batches)))
        largest = max(channel.gather_side(max(map(len, groups))))
        if largest < (workload.batch_size or 0):
            harness.warn(f"There are too few texts: the largest batch holds {largest}.")
        self.workers = len(channel.gather_side())
        harness.measurement.metrics |= {
            "padding_share": 1 - sum(lengths) / padded,
            "truncated_items": tokenized.truncated,
        }
        facts = {"max_length": max_length, "batch_size": largest, "workers": self.workers}
        harness.measurement.observed |= facts

    def measure(self, side: str | None = None) -> Measurement:
        """With a side, it leaves all the predictions, as `answer` does."""
        harness, seen, kept = self.harness, set(), {}
        # Outputs are kept only where needed: a million embeddings would outweigh the model.
        keeps_all = side or self.labels is not None

        def count(batch: Batch, output: np.ndarray) -> dict[str, float]:
            if id(batch) not in seen:
                seen.add(id(batch))
                for index, row in batch.split(harness, output):
                    if keeps_all or index < MAX_OUTPUTS:
                        kept[index] = row.copy()
            return {"items": len(batch.indices), "input_tokens": int(batch.lengths.sum())}

        bench = harness.bench(lambda batch: batch.run(harness), count)
        # A batch with no padding needs no mask, and may take another kernel.
        shapes = {(b.shape, b.lengths.min() < b.lengths.max()): b for b in self.batches}
        measurement = harness.measure(bench, self.batches, list(shapes.values()))
        predictions = self._save(kept.items(), kept, side or f"timed{self.channel.side}")
        if self.channel.rank == 0:
            rows = itertools.islice(
                zip(self._records(), predictions.entries(), strict=False), MAX_OUTPUTS
            )
            measurement.outputs = [
                {"prompt": record.text, "output": entry.description}
                | ({} if self.labels is None else {"label": record.label})
                for record, entry in rows
                if entry.description is not None
            ]
        return measurement

    def answer(self, side: str) -> Measurement:
        def outputs() -> Iterator[tuple[int, np.ndarray]]:
            for number, batch in enumerate(self.batches, 1):
                self.channel.progress(f"comparing outputs, batch {number} of {len(self.batches)}")
                yield from batch.split(self.harness, batch.run(self.harness))

        self._save(outputs(), {i for batch in self.batches for i in batch.indices.tolist()}, side)
        return self.harness.finish({})

    def _save(
        self, outputs: Iterable[tuple[int, np.ndarray]], indices: Container[int], side: str
    ) -> Predictions:
        """Decodes this worker's outputs, waits for the other workers, and scores them all."""
        texts = {i: record.text for i, record in enumerate(self._records()) if i in indices}
        decoded = ((index, self.task.decode(texts[index], output)) for index, output in outputs)
        predictions = Predictions(self.channel.scratch, side, self.workers)
        entries = ((index, Entry(value, self.task.describe(value))) for index, value in decoded)
        predictions.write(self.channel.rank, entries)
        self.channel.gather()
        if self.channel.rank == 0 and self.labels is not None:
            quality = self.task.quality(self.labels, predictions)
            self.harness.measurement.include(quality)
            self.harness.warn(*quality.warnings)
        return predictions

    def _records(self) -> Iterator[spool.Record]:
        records = spool.read(self.channel.scratch)
        if self.max_items is None:
            return records
        total = sum(1 for _ in spool.read(self.channel.scratch))
        wanted = {index * total // self.max_items for index in range(self.max_items)}
        return (record for index, record in enumerate(records) if index in wanted)
