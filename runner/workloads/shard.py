"""One encoder worker's share of the inputs: what texts and images have in common."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends.harness import Harness
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches, spool
from runner.inputs.records import Record
from runner.result import Measurement
from runner.tasks.encoding import EncoderTask
from runner.workloads.predictions import Predictions

if TYPE_CHECKING:
    from runner.workloads.encoder import Encoder

MAX_OUTPUTS = 1000


def pooled(harness: Harness, inputs: dict[str, Any]) -> np.ndarray:
    """The timed call. It ends with the pooled output back on the CPU."""
    model, task = harness.loaded, harness.task
    assert isinstance(task, EncoderTask)
    return model.to_numpy(task.pool(model.forward(inputs), inputs, model.xp))


class Shard(ABC):
    def __init__(self, harness: Harness, workload: Encoder, max_items: int | None = None):
        """With `max_items`, it takes only so many inputs, spread evenly over the file."""
        self.harness, self.channel, self.workload = harness, harness.channel, workload
        self.task: EncoderTask = workload.load_task(harness)
        self._total = spool.count(self.channel.scratch)
        self._count = min(self._total, max_items or self._total)
        if workload.pooling and "pooling" not in self.task.observe():
            harness.warn(f"workload.pooling does nothing for {self.task.name}.")
        kind = next(self.records()).kind
        self.task.check_kind(kind)
        harness.warn(*self.task.doubts(kind))
        if self._count < workload.workers:
            raise UnsupportedError("There are more workers than timed inputs. Time more of them.")
        # A part of the file would have another quality, and only parts of its queries.
        self.labels = self._labels() if self._count == self._total else None

    @abstractmethod
    def measure(self, side: str | None = None) -> Measurement:
        """With a side, it leaves all the predictions, as `answer` does."""

    @abstractmethod
    def answer(self, side: str) -> Measurement: ...

    def records(self) -> Iterator[Record]:
        records = spool.read(self.channel.scratch)
        is_whole = self._count == self._total
        return records if is_whole else batches.spread(records, self._total, self._count)

    def load_model(self) -> None:
        with self.channel.turn():
            self.harness.load()

    def record_batches(self, largest: int, inputs: str) -> None:
        """Takes the rows of this worker's largest batch."""
        sizes = self.channel.gather_side(largest)
        if max(sizes) < (self.workload.batch_size or 0):
            self.harness.warn(f"There are too few {inputs}: the largest batch holds {max(sizes)}.")
        self.workers = len(sizes)
        self.harness.measurement.observed |= {"batch_size": max(sizes), "workers": self.workers}

    def predictions(self, side: str) -> Predictions:
        return Predictions(self.channel.scratch, side, self.workers)

    def score(self, side: str) -> Predictions:
        """Waits until every worker has written its predictions, and scores them all."""
        self.channel.gather()
        predictions = self.predictions(side)
        if self.channel.rank == 0 and self.labels is not None:
            quality = self.task.quality(self.labels, predictions)
            self.harness.measurement.include(quality)
            self.harness.warn(*quality.warnings)
        return predictions

    def outputs(self, predictions: Predictions) -> list[dict[str, Any]]:
        if self.channel.rank:
            return []
        rows = zip(self.records(), predictions.entries(), strict=False)
        return [
            {**record.cells(), "output": entry.description}
            | ({} if self.labels is None else {"label": " | ".join(record.answers) or None})
            for record, entry in itertools.islice(rows, MAX_OUTPUTS)
            if entry.description is not None
        ]

    def _labels(self) -> Any:
        if self.harness.job.data.label_column is not None:
            if (labels := self.task.labels_of(self.records())) is None:
                self.harness.warn("This model gives no labels, so there is no accuracy.")
            return labels
        if not (self.task.medium and any(record.label for record in self.records())):
            return self.task.labels_of(self.records()) if self.task.uses_references else None
        try:
            return self.task.labels_of(self.records())
        except JobError as error:  # nobody asked for these, and subfolders may mean anything
            self.harness.warn(f"There is no accuracy. {error}")
            return None
