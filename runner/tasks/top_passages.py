"""An exact search that reads the corpus a block at a time, and keeps each query's best passages."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from runner.tasks.neighbors import unit_rows
from runner.tasks.scoring import blocks

DEPTH = 10
_QUERIES_AT_ONCE = 1024
_ROUNDING = 1e-5  # of a score. A repeated passage gets the same one, up to this


def _euclidean(queries: np.ndarray, passages: np.ndarray) -> np.ndarray:
    squares = (queries**2).sum(1)[:, None] - 2 * queries @ passages.T + (passages**2).sum(1)
    return np.asarray(-np.sqrt(squares.clip(0)))


def _manhattan(queries: np.ndarray, passages: np.ndarray) -> np.ndarray:
    return np.array([-np.abs(passages - query).sum(1) for query in queries])


# By sentence-transformers' names. Each gives a row of scores for each query.
SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": lambda queries, passages: unit_rows(queries) @ unit_rows(passages).T,
    "dot": lambda queries, passages: queries @ passages.T,
    "euclidean": _euclidean,
    "manhattan": _manhattan,
}


class Hits(NamedTuple):
    """A row for each query, best first. Of tied passages, the earlier one comes first."""

    numbers: np.ndarray  # positions in the corpus, and -1 where it has too few
    scores: np.ndarray

    def has_on_top(self, other: "Hits") -> list[bool]:
        """For each query, whether the other's top passage is this one's, or ties with it."""
        best = self.scores[:, :1]
        is_top = self.scores >= best - _ROUNDING * np.abs(best)
        return list((is_top & (self.numbers == other.numbers[:, :1])).any(1).tolist())


def search(queries: np.ndarray, passages: Iterable[np.ndarray], similarity: str) -> Hits:
    shape = len(queries), DEPTH
    hits, done = Hits(np.full(shape, -1), np.full(shape, -np.inf)), 0
    for block in blocks(passages):
        block = block.astype(np.float64)
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            scores = SIMILARITIES[similarity](queries[rows], block)
            _merge(Hits(hits.numbers[rows], hits.scores[rows]), scores, done)
        done += len(block)
    return hits


def _merge(hits: Hits, scores: np.ndarray, first_number: int) -> None:
    """Adds a block's scores to `hits`. Few queries gain from a late block, so only those sort."""
    gains = np.flatnonzero(scores.max(1) > hits.scores[:, -1])
    numbers = np.tile(first_number + np.arange(scores.shape[1]), (len(gains), 1))
    numbers = np.hstack([hits.numbers[gains], numbers])
    scores = np.hstack([hits.scores[gains], scores[gains]])
    best = np.argsort(-scores, axis=1, kind="stable")[:, :DEPTH]
    hits.numbers[gains] = np.take_along_axis(numbers, best, 1)
    hits.scores[gains] = np.take_along_axis(scores, best, 1)
