"""Many tokenized texts in little memory: one array of ids, and each text's length."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

_TEXTS_AT_ONCE = 2000


@dataclass
class Tokens:
    ids: np.ndarray
    lengths: np.ndarray
    truncated: int

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    @classmethod
    def of(cls, rows: list[list[int]]) -> "Tokens":
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return cls(ids, np.array([len(row) for row in rows]), 0)

    def row(self, index: int) -> list[int]:
        return list(self.ids[self._ends[index] - self.lengths[index] : self._ends[index]].tolist())

    def save(self, path: Path) -> None:
        np.savez(path, ids=self.ids, lengths=self.lengths, truncated=self.truncated)

    @classmethod
    def load(cls, path: Path) -> "Tokens":
        with np.load(path) as saved:
            return cls(saved["ids"], saved["lengths"], int(saved["truncated"]))


def tokenize(
    tokenizer: Any, texts: Iterable[str], max_length: int, progress: Callable[[str], None]
) -> Tokens:
    def cut(some: list[str], length: int) -> list[list[int]]:
        return tokenizer(some, truncation=True, max_length=length)["input_ids"] if some else []

    ids, lengths, truncated, texts = [], [], 0, iter(texts)
    while chunk := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
        rows = cut(chunk, max_length)
        # A text that fills the length exactly has lost nothing.
        full = [text for text, row in zip(chunk, rows, strict=True) if len(row) == max_length]
        truncated += sum(len(row) > max_length for row in cut(full, max_length + 1))
        ids.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
        lengths += [len(row) for row in rows]
        progress(f"tokenizing, {len(lengths):,} texts")
    return Tokens(np.concatenate(ids), np.array(lengths), truncated)
