"""Keeps inputs and their rows in a file, so that memory does not grow with their contents."""

import itertools
import pickle
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from runner.tasks.forward import ForwardTask

_CHUNK_INPUTS = 1000


def write(
    task: ForwardTask,
    inputs: Iterable[Any],
    file: IO[bytes],
    progress: Callable[[str], None] = lambda _: None,
) -> float:
    """Encodes the inputs into a file that `Rows` reads. Returns the seconds that `encode` took."""
    inputs, encode_s, done = iter(inputs), 0.0, 0
    while chunk := list(itertools.islice(inputs, _CHUNK_INPUTS)):
        start = time.perf_counter()
        encoded = task.encode(chunk)
        encode_s += time.perf_counter() - start
        for value, rows in zip(chunk, encoded, strict=True):
            pickle.dump((value, len(rows)), file)
            for row in rows:
                pickle.dump(row, file)
        done += len(chunk)
        progress(f"encoding, {done:,} {task.noun}s")
    return encode_s


class Rows:
    """Inputs and rows are each numbered from 0, in the order of the file."""

    def __init__(self, task: ForwardTask, file: IO[bytes]) -> None:
        self.task, self._file = task, file
        self.lengths: list[int] = []  # of each row
        self.batch_keys: list[Hashable] = []
        self.owners: list[int] = []  # each row's input
        self.starts = [0]  # each input's first row, and then the number of rows
        self.truncated_inputs = 0
        self._row_offsets: list[int] = []
        self._input_offsets: list[int] = []
        size = file.seek(0, 2)
        file.seek(0)
        while file.tell() < size:
            self._index_next_input()

    def _index_next_input(self) -> None:
        owner, is_truncated = len(self._input_offsets), False
        self._input_offsets.append(self._file.tell())
        _, count = pickle.load(self._file)
        for _ in range(count):
            self._row_offsets.append(self._file.tell())
            row = pickle.load(self._file)
            self.lengths.append(row.length)
            self.batch_keys.append(self.task.batch_key(row))
            self.owners.append(owner)
            is_truncated |= row.is_truncated
        self.starts.append(len(self.lengths))
        self.truncated_inputs += is_truncated

    def input_lengths(self) -> list[int]:
        return [sum(self.lengths[start:end]) for start, end in itertools.pairwise(self.starts)]

    def of_inputs(self, inputs: Iterable[int]) -> list[int]:
        """Returns the numbers of these inputs' rows."""
        return [row for i in inputs for row in range(self.starts[i], self.starts[i + 1])]

    def read_row(self, row: int) -> Any:
        self._file.seek(self._row_offsets[row])
        return pickle.load(self._file)

    def by_input(
        self, outputs: Iterable[tuple[int, np.ndarray]]
    ) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Takes the outputs of rows, and yields each input's as soon as it has them all."""
        waiting: dict[int, dict[int, np.ndarray]] = {}
        for row, output in outputs:
            owner = self.owners[row]
            waiting.setdefault(owner, {})[row] = output
            if len(waiting[owner]) == self.starts[owner + 1] - self.starts[owner]:
                yield owner, [output for _, output in sorted(waiting.pop(owner).items())]

    def predictions(self, outputs: Iterable[tuple[int, np.ndarray]]) -> Iterator[tuple[int, Any]]:
        """As `by_input`, with each input's outputs decoded."""
        for index, own in self.by_input(outputs):
            output = own if self.task.has_many_rows else own[0]
            self._file.seek(self._input_offsets[index])
            value, _ = pickle.load(self._file)
            yield index, self.task.decode(value, output)
