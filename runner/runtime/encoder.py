"""Answers inputs with a task of one forward pass, in the batches that workload=encoder times."""

import functools
import io
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from runner.backends.harness import Harness
from runner.inputs import batches
from runner.models import padding
from runner.models.protocols import ForwardModel
from runner.runtime import rows as row_file
from runner.runtime.predicting import Predicting
from runner.runtime.rows import Rows
from runner.runtime.shapes import Shapes
from runner.schema import Count
from runner.tasks import selection
from runner.tasks.encoding import EncoderTask
from runner.tasks.forward import ForwardTask

RowOutputs = Iterator[tuple[int, np.ndarray]]


def default_token_budget(is_cuda: bool) -> int:
    """A CPU is fastest while a batch stays in its caches. A GPU needs far more to be busy."""
    return 8192 if is_cuda else 512


class Batch:
    """Some rows, which `place` puts on the device and `release` frees."""

    def __init__(
        self,
        harness: Harness,
        model: ForwardModel,
        rows: Rows,
        numbers: list[int],
        shapes: Shapes | None = None,
    ):
        self._harness, self._model, self._task = harness, model, rows.task
        self._rows, self.numbers = rows, numbers
        self.lengths = [rows.lengths[number] for number in numbers]
        self._shapes = shapes
        self._size = shapes.of(self.lengths) if shapes else (len(numbers), max(self.lengths))
        self.work: dict[str, float] = {}
        self.nbytes = 0
        self.inputs: dict[str, Any] | None = None

    @property
    def padded_tokens(self) -> int:
        return math.prod(self._size)

    @property
    def shape(self) -> Hashable:
        """What a kernel may be chosen by. A batch with no padding needs no mask."""
        is_padded = min(self.lengths) < self._size[1]
        key = self._rows.batch_keys[self.numbers[0]]
        return *self._size, key, is_padded

    def place(self) -> None:
        rows = [self._rows.read_row(number) for number in self.numbers]
        arrays = self._task.collate(rows)
        if self._shapes:
            arrays = self._shapes.pad(arrays, *self._size)
        self.nbytes = sum(array.nbytes for array in arrays.values())
        # An input counts in the batch that holds its first row.
        items = sum(self._rows.starts[self._rows.owners[n]] == n for n in self.numbers)
        self.work = {"items": items} | self._task.work_in(rows)
        self.inputs = self._model.place(arrays)

    def release(self) -> None:
        self.inputs = None

    def run(self) -> np.ndarray:
        """The timed call. It ends with the pooled output back on the CPU."""
        model, inputs = self._model, self.inputs
        assert inputs is not None, "call `place` first"
        return model.to_numpy(self._task.pool(model.forward(inputs), inputs, model.xp))

    def split(self, output: np.ndarray) -> RowOutputs:
        """Yields each row's number and its output, without padding."""
        if self._shapes:
            output = output[: len(self.numbers)]
        for number, length, padded in zip(self.numbers, self.lengths, output, strict=True):
            row = self._task.unpad(padded, length)
            if not np.isfinite(row).all():
                raise self._harness.not_finite()
            yield number, row

    def outputs(self) -> RowOutputs:
        """Places, runs and releases it, for work that is not timed."""
        self.place()
        output = self.run()
        self.release()
        return self.split(output)


@dataclass(frozen=True)
class EncoderKeys:
    batch_size: Count | None
    token_budget: Count | None
    sort_by_length: bool
    max_length: Count | None
    pooling: Literal["mean", "cls", "lasttoken"] | None
    workers: Count


@dataclass(frozen=True)
class ForwardPass(EncoderKeys, Predicting[ForwardTask]):
    task_type = ForwardTask
    other_workload = "generation"

    @property
    def worker_count(self) -> int:
        return self.workers

    def batches_of(self, harness: Harness, rows: Rows, inputs: Iterable[int]) -> list[Batch]:
        found, budget = [], self.token_budget or default_token_budget(harness.device.is_cuda)
        shapes, widths = None, rows.lengths
        if harness.loaded.records_shapes and isinstance(rows.task, EncoderTask):
            shapes = Shapes(rows.task, self.batch_size, budget)
            widths = list(map(functools.cache(shapes.width), rows.lengths))
        for group in padding.grouped(rows.of_inputs(inputs), rows.batch_keys.__getitem__):
            if self.sort_by_length:
                # Longest first, so that a lack of memory shows at once.
                group.sort(key=lambda number: -rows.lengths[number])
            if self.batch_size:
                found += batches.chunks(group, self.batch_size)
            else:
                found += batches.within_budget(group, widths, budget)
        model = harness.loaded.as_a(ForwardModel)
        return [Batch(harness, model, rows, numbers, shapes) for numbers in found]

    def predict(
        self, harness: Harness, inputs: list[Any], new_tokens: int | None = None
    ) -> dict[int, Any]:
        answers = {}
        for indices, rows in self._encode_share(harness, inputs):
            for number, prediction in rows.predictions(self._run_all(harness, rows)):
                answers[indices[number]] = rows.task.answer(prediction)
        return answers

    def raw_outputs(self, harness: Harness, inputs: list[Any]) -> list[np.ndarray]:
        outputs = {}
        for indices, rows in self._encode_share(harness, inputs):
            for number, own in rows.by_input(self._run_all(harness, rows)):
                outputs[indices[number]] = np.concatenate([row.ravel() for row in own])
        return [output for _, output in sorted(outputs.items())]

    def _encode_share(
        self, harness: Harness, inputs: list[Any]
    ) -> Iterator[tuple[list[int], Rows]]:
        """Encodes this worker's inputs: the pairs, which may have their own task, and the rest."""
        task = self.checked(harness.task)
        if task.takes_files:
            inputs = [Path(value) for value in inputs]
        lengths = [task.rough_length(value) for value in inputs]
        share = batches.shards(lengths, self.workers)[harness.channel.rank]

        def is_pair(index: int) -> bool:
            return isinstance(inputs[index], tuple | list)

        for indices in padding.grouped(share, is_pair):
            own_task = self._pair_task(harness) if is_pair(indices[0]) else task
            file = io.BytesIO()
            row_file.write(own_task, [inputs[index] for index in indices], file)
            yield indices, Rows(own_task, file)

    def _run_all(self, harness: Harness, rows: Rows) -> RowOutputs:
        for batch in self.batches_of(harness, rows, range(len(rows.starts) - 1)):
            yield from batch.outputs()

    def _pair_task(self, harness: Harness) -> ForwardTask:
        """`runner.load` has no file by which task=auto could have known of pairs."""
        if not harness.pair_task:
            task = selection.task_for(replace(harness.job, has_pairs=True), harness.checkpoint)
            if task.name == harness.task.name:
                task = harness.task
            else:
                task.load(harness.checkpoint, self)
            harness.pair_task = task
        return self.checked(harness.pair_task)
