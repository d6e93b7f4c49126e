"""Stores many tokenized texts compactly: one flat array of ids, and each text's length."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

# Tokens average far fewer characters, so a text can be cut by this bound before tokenizing.
MAX_CHARS_PER_TOKEN = 64
_CHUNK_TEXTS = 2000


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
    while chunk := list(itertools.islice(texts, _CHUNK_TEXTS)):
        rows = encode(chunk, max_length)
        # A text of exactly `max_length` tokens is not truncated, so encode those with one more.
        full = [text for text, row in zip(chunk, rows, strict=True) if len(row) == max_length]
        if full:
            truncated += sum(len(row) > max_length for row in encode(full, max_length + 1))
        ids.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
        lengths += [len(row) for row in rows]
        progress(f"tokenizing, {len(lengths):,} texts")
    return Tokens(np.concatenate(ids), np.array(lengths), truncated)
