"""Many tokenized texts in little memory: one array of ids, and each text's length."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

# No token is this long on average, so the rest of a longer text need not be read.
MAX_CHARS_PER_TOKEN = 64
_TEXTS_AT_ONCE = 2000


@dataclass
class Tokens:
    ids: np.ndarray
    lengths: np.ndarray
    truncated: int

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    def row(self, index: int) -> list[int]:
        return list(self.ids[self._ends[index] - self.lengths[index] : self._ends[index]].tolist())

    def save(self, path: Path) -> None:
        np.savez(path, ids=self.ids, lengths=self.lengths, truncated=self.truncated)

    @classmethod
    def load(cls, path: Path) -> "Tokens":
        with np.load(path) as saved:
            return cls(saved["ids"], saved["lengths"], int(saved["truncated"]))


def tokenize(
    encode: Callable[[list[str], int], list[list[int]]],
    texts: Iterable[str],
    max_length: int,
    progress: Callable[[str], None],
) -> Tokens:
    ids, lengths, truncated, texts = [], [], 0, iter(texts)
    while chunk := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
        rows = encode(chunk, max_length)
        # A text that fills the length exactly has lost nothing.
        full = [text for text, row in zip(chunk, rows, strict=True) if len(row) == max_length]
        truncated += (
            sum(len(row) > max_length for row in encode(full, max_length + 1)) if full else 0
        )
        ids.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
        lengths += [len(row) for row in rows]
        progress(f"tokenizing, {len(lengths):,} texts")
    return Tokens(np.concatenate(ids), np.array(lengths), truncated)
