"""Stores many tokenized inputs compactly: one flat array of ids, and each row's length."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.inputs.records import Input

_CHUNK_INPUTS = 1000


class Row(NamedTuple):
    """What the model sees at once. An input may take several, such as a context's windows."""

    ids: list[int]
    types: list[int] | None = None  # which text of a pair each token belongs to
    is_truncated: bool = False


@dataclass
class Tokens:
    ids: np.ndarray
    types: np.ndarray  # one for each id, or none at all
    lengths: np.ndarray  # of each row
    owners: np.ndarray  # the index of each row's input, ascending
    truncated: int  # inputs

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """Each input's first row, and then the number of rows."""
        return np.searchsorted(self.owners, np.arange(self.owners[-1] + 2))

    @property
    def sizes(self) -> list[int]:
        """The tokens of each input."""
        return list(np.add.reduceat(self.lengths, self.starts[:-1]).tolist())

    def rows_of(self, inputs: Iterable[int]) -> list[int]:
        starts = self.starts.tolist()
        return [row for index in inputs for row in range(starts[index], starts[index + 1])]

    def row(self, index: int) -> Row:
        span = slice(self._ends[index] - self.lengths[index], self._ends[index])
        return Row(self.ids[span].tolist(), self.types[span].tolist() or None)

    def save(self, path: Path) -> None:
        arrays = (self.ids, self.types, self.lengths, self.owners)
        np.savez(path, *arrays, truncated=self.truncated)

    @classmethod
    def load(cls, path: Path) -> "Tokens":
        with np.load(path) as saved:
            ids, types, lengths, owners = (saved[f"arr_{index}"] for index in range(4))
            return cls(ids, types, lengths, owners, int(saved["truncated"]))


def tokenize(
    encode: Callable[[list[Input]], list[list[Row]]],
    inputs: Iterable[Input],
    progress: Callable[[str], None] = lambda _: None,
) -> Tokens:
    ids, types, lengths, counts, truncated, inputs = [], [], [], [], 0, iter(inputs)
    while chunk := list(itertools.islice(inputs, _CHUNK_INPUTS)):
        encoded = encode(chunk)
        rows = [row for own in encoded for row in own]
        truncated += sum(any(row.is_truncated for row in own) for own in encoded)
        ids.append(_flat((row.ids for row in rows), np.int32))
        types.append(_flat((row.types or () for row in rows), np.int8))
        lengths += [len(row.ids) for row in rows]
        counts += [len(own) for own in encoded]
        progress(f"tokenizing, {len(counts):,} texts")
    owners = np.repeat(np.arange(len(counts)), counts)
    return Tokens(np.concatenate(ids), np.concatenate(types), np.array(lengths), owners, truncated)


def _flat(rows: Iterable[Iterable[int]], dtype: type) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), dtype)
