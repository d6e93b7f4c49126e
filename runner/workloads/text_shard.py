"""One encoder worker's share of the texts: tokenized, batched, run, and decoded."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends.harness import Harness
from runner.errors import JobError
from runner.inputs import batches, tokens
from runner.models import padding
from runner.result import Measurement
from runner.tasks.encoding import EncoderTask
from runner.workloads.predictions import Entry, Predictions
from runner.workloads.shard import MAX_OUTPUTS, Shard, pooled

if TYPE_CHECKING:
    from runner.workloads.encoder import Encoder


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
        return pooled(harness, self.inputs)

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
    lengths = tokenized.lengths.tolist()
    for rows in padding.groups(harness.config, tokenized.rows_of(inputs), lengths):
        for group in workload.batch(rows, lengths):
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


class TextShard(Shard):
    def __init__(self, harness: Harness, workload: Encoder, max_items: int | None = None):
        super().__init__(harness, workload, max_items)
        channel = self.channel
        path = channel.scratch / f"tokens-{channel.side}.npz"
        with channel.turn():
            if channel.rank == 0:
                inputs = (record.input for record in self.records())
                with harness.timed("tokenize_s"):
                    made = tokens.tokenize(self.task.encode, inputs, channel.progress)
                made.save(path)
        tokenized = self.tokenized = tokens.Tokens.load(path)
        lengths = tokenized.sizes
        if 0 in lengths:
            raise JobError(f"Text {lengths.index(0) + 1} gives no tokens. Remove it.")
        self.load_model()

        channel.stage("batching")
        self.indices = batches.shards(lengths, workload.workers)[channel.rank]
        self.batches = list(place(harness, workload, tokenized, self.indices))
        padded = sum(channel.gather_side(sum(b.shape[0] * b.shape[1] for b in self.batches)))
        self.record_batches(max(batch.shape[0] for batch in self.batches), "texts")
        harness.measurement.metrics |= {
            "padding_share": 1 - sum(lengths) / padded,
            "truncated_items": tokenized.truncated,
        }
        harness.measurement.observed["max_length"] = self.task.max_length
        if padding.reads_padding(harness.config):
            harness.warn(
                "Padding would change this model's answers, so only texts of one length share a "
                "batch."
            )

    def measure(self, side: str | None = None) -> Measurement:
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
        measurement.outputs = self.outputs(predictions)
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
        inputs = {i: record.input for i, record in enumerate(self.records()) if i in indices}
        with self.predictions(side).writer(self.channel.rank) as add:
            for index, output in by_input(self.task, self.tokenized, outputs):
                prediction = self.task.decode(inputs[index], output)
                add(index, Entry(prediction, self.task.describe(prediction)))
        return self.score(side)
