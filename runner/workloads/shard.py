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
from runner.inputs.records import Record, kind_of
from runner.result import Measurement
from runner.tasks.base import EncoderTask
from runner.workloads.predictions import Entry, Predictions

if TYPE_CHECKING:
    from runner.workloads.encoder import Encoder

MAX_OUTPUTS = 1000


@dataclass
class Batch:
    indices: np.ndarray  # of its rows
    lengths: np.ndarray
    items: int  # the inputs whose first row it holds
    inputs: dict[str, Any]

    @classmethod
    def of(cls, harness: Harness, tokenized: tokens.Tokens, group: Sequence[int]) -> Batch:
        indices, rows = np.array(group), list(map(tokenized.row, group))
        harness.checkpoint.check_ids(max(max(row.ids) for row in rows))
        inputs = batches.pad([row.ids for row in rows], harness.config.pad_token_id, left=False)
        if types := [row.types for row in rows if row.types]:
            inputs["token_type_ids"] = batches.pad(types, 0, left=False)["input_ids"]
        items = int((tokenized.starts[tokenized.owners[indices]] == indices).sum())
        return cls(indices, tokenized.lengths[indices], items, harness.place(inputs))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), int(self.lengths.max())

    def run(self, harness: Harness) -> np.ndarray:
        """The timed call. It ends with the pooled output back on the CPU."""
        model, task = harness.loaded, harness.task
        assert isinstance(task, EncoderTask)
        return model.to_numpy(task.pool(model.forward(self.inputs), self.inputs, model.xp))

    def split(self, harness: Harness, output: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each row's index and its output, without padding."""
        for index, length, row in zip(self.indices.tolist(), self.lengths, output, strict=True):
            row = row[:length] if output.ndim == 3 else row
            if not np.isfinite(row).all():
                raise harness.not_finite()
            yield index, row


def place(
    harness: Harness, workload: Encoder, tokenized: tokens.Tokens, inputs: Iterable[int]
) -> Iterator[Batch]:
    for group in workload.batch(tokenized.rows_of(inputs), tokenized.lengths.tolist()):
        yield Batch.of(harness, tokenized, group)


def by_input(
    task: EncoderTask, tokenized: tokens.Tokens, outputs: Iterable[tuple[int, np.ndarray]]
) -> Iterator[tuple[int, Any]]:
    """Takes the outputs of rows, and yields each input's as soon as it has them all."""
    waiting: dict[int, dict[int, np.ndarray]] = {}
    for row, output in outputs:
        index = int(tokenized.owners[row])
        waiting.setdefault(index, {})[row] = output
        if len(waiting[index]) == tokenized.starts[index + 1] - tokenized.starts[index]:
            own = [output for _, output in sorted(waiting.pop(index).items())]
            yield index, own if task.has_many_rows else own[0]


class Shard:
    def __init__(self, harness: Harness, workload: Encoder, max_items: int | None = None):
        """With `max_items`, it takes only so many texts, spread evenly over the file."""
        self.harness, self.channel, self.max_items = harness, harness.channel, max_items
        self.task: EncoderTask = workload.load_task(harness)
        channel, max_length = self.channel, self.task.max_length
        if workload.pooling and "pooling" not in self.task.observe():
            harness.warn(f"workload.pooling does nothing for {self.task.name}.")
        path = channel.scratch / f"tokens-{channel.side}.npz"
        kind = kind_of(next(self._records()).input)
        self.task.check_kind(kind)
        harness.warn(*self.task.doubts(kind))
        with channel.turn():
            if channel.rank == 0:
                inputs = (record.input for record in self._records())
                with harness.timed("tokenize_s"):
                    made = tokens.tokenize(self.task.encode, inputs, channel.progress)
                made.save(path)
        tokenized = self.tokenized = tokens.Tokens.load(path)
        lengths = tokenized.sizes
        if 0 in lengths:
            raise JobError(f"Text {lengths.index(0) + 1} gives no tokens. Remove it.")
        if len(lengths) < workload.workers:
            raise UnsupportedError("There are more workers than timed texts. Time more of them.")
        self.labels = None
        has_labels = harness.job.data.label_column is not None
        # A part of the file would have another quality, and only parts of its queries.
        is_whole = max_items is None or max_items >= sum(1 for _ in spool.read(channel.scratch))
        if is_whole and (has_labels or self.task.uses_references):
            self.labels = self.task.labels_of(self._records())
            if has_labels and self.labels is None:
                harness.warn("This model gives no labels, so there is no accuracy.")
        with channel.turn():
            harness.load()

        channel.stage("batching")
        self.indices = batches.shards(lengths, workload.workers)[channel.rank]
        self.batches = list(place(harness, workload, tokenized, self.indices))
        padded = sum(channel.gather_side(sum(b.shape[0] * b.shape[1] for b in self.batches)))
        largest = max(channel.gather_side(max(batch.shape[0] for batch in self.batches)))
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
                    if keeps_all or self.tokenized.owners[index] < MAX_OUTPUTS:
                        kept[index] = row.copy()
            return {"items": batch.items, "input_tokens": int(batch.lengths.sum())}

        bench = harness.bench(lambda batch: batch.run(harness), count)
        # A batch with no padding needs no mask, and may take another kernel.
        shapes = {(b.shape, b.lengths.min() < b.lengths.max()): b for b in self.batches}
        measurement = harness.measure(bench, self.batches, list(shapes.values()))
        indices = set(self.tokenized.owners[list(kept)].tolist())
        predictions = self._save(kept.items(), indices, side or f"timed{self.channel.side}")
        if self.channel.rank == 0:
            rows = itertools.islice(
                zip(self._records(), predictions.entries(), strict=False), MAX_OUTPUTS
            )
            measurement.outputs = [
                {**record.cells(), "output": entry.description}
                | ({} if self.labels is None else {"label": " | ".join(record.answers) or None})
                for record, entry in rows
                if entry.description is not None
            ]
        return measurement

    def answer(self, side: str) -> Measurement:
        def outputs() -> Iterator[tuple[int, np.ndarray]]:
            for number, batch in enumerate(self.batches, 1):
                self.channel.progress(f"comparing outputs, batch {number} of {len(self.batches)}")
                yield from batch.split(self.harness, batch.run(self.harness))

        self._save(outputs(), set(self.indices), side)
        return self.harness.finish({})

    def _save(
        self, outputs: Iterable[tuple[int, np.ndarray]], indices: Container[int], side: str
    ) -> Predictions:
        """Decodes this worker's outputs, waits for the other workers, and scores them all."""
        inputs = {i: record.input for i, record in enumerate(self._records()) if i in indices}
        whole = by_input(self.task, self.tokenized, outputs)
        decoded = ((index, self.task.decode(inputs[index], output)) for index, output in whole)
        predictions = Predictions(self.channel.scratch, side, self.workers)
        entries = ((index, Entry(value, self.task.describe(value))) for index, value in decoded)
        predictions.write(self.channel.rank, entries)
        self.channel.gather()
        if self.channel.rank == 0 and self.labels is not None:
            quality = self.task.quality(self.labels, predictions)
            self.harness.measurement.include(quality)
            self.harness.warn(*quality.warnings)
        return predictions

    def _records(self) -> Iterator[Record]:
        records = spool.read(self.channel.scratch)
        if self.max_items is None:
            return records
        total = sum(1 for _ in spool.read(self.channel.scratch))
        wanted = {index * total // self.max_items for index in range(self.max_items)}
        return (record for index, record in enumerate(records) if index in wanted)
