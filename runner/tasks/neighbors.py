"""Compares two sides' embeddings by what a search with them would find."""

import math
from collections.abc import Iterable

import numpy as np

from runner import stats
from runner.errors import IncomparableError
from runner.inputs import batches
from runner.tasks.scoring import blocks
from runner.tasks.task import Comparison

NEIGHBORS = 10
_MAX_SEARCHED = 2000
# Two neighbours are nearly tied within this share of the spread of a text's cosines.
_NEAR_TIE = 0.15
_SAME_TEXT = 1 - 1e-9  # the cosine of a text's vectors in two batches is higher
_COUNTS = "that find the same nearest neighbour among the baseline's vectors, near-ties aside"

Vectors = Iterable[np.ndarray]  # it is read several times, and is never all in memory


def compare(baseline: Vectors, candidate: Vectors, noun: str = "text") -> Comparison:
    counts = f"{noun}s {_COUNTS}"
    cosines = list(map(cosine, baseline, candidate))
    searched = _sample(baseline, len(cosines))
    repeats = np.triu(searched @ searched.T >= _SAME_TEXT, 1).any(0)
    if len(searched) - repeats.sum() < 3:
        comparison = Comparison(counts=counts, changed=[False] * len(cosines), is_vacuous=True)
        comparison.warn(f"Nearest neighbours take three {noun}s with different vectors. Give more.")
    else:
        same: list[bool] = []
        for old, new in zip(blocks(baseline), blocks(candidate), strict=True):
            same += _finds_the_same(unit_rows(old), unit_rows(new), searched)
        comparison = Comparison.of_texts(same, counts)
    comparison.metrics |= stats.mean_near_one("cosine_mean", cosines)
    comparison.details["cosine_mean"] = cosines
    if len(cosines) > NEIGHBORS + 1:  # or else all the others are every text's neighbours
        shares = _overlap(searched, _sample(candidate, len(cosines)))
        comparison.metrics |= stats.mean_of_shares("neighbor_overlap", shares)
    return comparison


def _finds_the_same(old: np.ndarray, new: np.ndarray, searched: np.ndarray) -> list[bool]:
    """Whether what each new vector finds is, by the old one, as good as the nearest."""
    before, after = old @ searched.T, new @ searched.T
    is_other = before < _SAME_TEXT  # a text is no neighbour of itself, or of its repeats
    found = np.where(is_other, after, -np.inf).argmax(1)
    lost = before.max(1, where=is_other, initial=-1) - before[np.arange(len(old)), found]
    return list((lost <= _NEAR_TIE * before.std(1, where=is_other)).tolist())


def _overlap(old: np.ndarray, new: np.ndarray) -> list[float]:
    """For each text, the share of the candidate's nearest neighbours that are the baseline's."""
    before, after = old @ old.T, new @ new.T
    for cosines in (before, after):
        np.fill_diagonal(cosines, -np.inf)
    # A repeat of the last neighbour is as near as that one, up to rounding.
    bound = np.partition(before, -NEIGHBORS)[:, -NEIGHBORS, None] - 1e-6
    found = np.argpartition(after, -NEIGHBORS)[:, -NEIGHBORS:]
    return list((np.take_along_axis(before, found, 1) >= bound).mean(1).tolist())


def _sample(vectors: Vectors, total: int) -> np.ndarray:
    """Returns the unit vectors of texts that are spread evenly over the file."""
    return unit_rows(list(batches.spread(vectors, total, _MAX_SEARCHED)))


def unit_rows(vectors: Vectors) -> np.ndarray:
    rows = np.array(vectors, np.float64)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30))


def cosine(old: np.ndarray, new: np.ndarray) -> float:
    if old.shape != new.shape:
        raise IncomparableError(
            f"The baseline gives {len(old)} values, and the candidate {len(new)}. "
            "Compare models with the same modules."
        )
    old, new = old.astype(np.float64), new.astype(np.float64)
    return max(-1.0, min(1.0, float(old @ new) / max(math.sqrt(old @ old * (new @ new)), 1e-30)))
