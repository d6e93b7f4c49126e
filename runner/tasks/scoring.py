"""Measures that several tasks share: of rankings, and of answers against references."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from runner import stats
from runner.result import Measurement

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MIN_FOR_RANKS = 100  # with fewer, the coefficient is too far biased for an interval


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Ties share their mean rank. A constant side has no order, and gives 0."""
    a, b = (ranks - ranks.mean() for ranks in map(_ranks, (first, second)))
    return max(-1.0, min(1.0, float(a @ b) / (math.sqrt((a @ a) * (b @ b)) or 1)))


def rank_correlation(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Spearman's is 1 less a mean of squared rank differences, of which a few may be large."""
    a, b = ((ranks - ranks.mean()) / (ranks.std() or 1) for ranks in map(_ranks, (first, second)))
    if not (a.any() and b.any()):
        return {"rank_correlation": 0.0}
    return stats.mean_near_one("rank_correlation", (1 - (a - b) ** 2 / 2).tolist(), _MIN_FOR_RANKS)


def _ranks(values: np.ndarray) -> np.ndarray:
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(sizes) - (sizes - 1) / 2)[groups])


def ndcg(relevance: np.ndarray, scores: np.ndarray, depth: int = 10) -> float:
    """The gain is the relevance. Tied passages share theirs, so that file order earns nothing."""
    positions = np.arange(len(scores))
    discounts = (positions < depth) / np.log2(positions + 2)
    _, groups, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    gains = np.repeat(np.bincount(groups, relevance) / sizes, sizes)
    return min(1.0, float(gains @ discounts / (np.sort(relevance)[::-1] @ discounts)))


def answer_f1(answers: Iterable[str], references: Iterable[Sequence[str]]) -> Measurement:
    """SQuAD's: over words, against the nearest reference. Inputs that have none are left out."""
    pairs = zip(answers, references, strict=True)
    scores = [max(_f1(answer, other) for other in others) for answer, others in pairs if others]
    if not scores:
        return Measurement()
    metrics = stats.mean_of_shares("answer_f1", scores)
    return Measurement(metrics={"labelled_items": len(scores), **metrics})


def _f1(answer: str, reference: str) -> float:
    given, wanted = _words(answer), _words(reference)
    if not (given and wanted):
        return float(given == wanted)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def _words(text: str) -> Counter[str]:
    return Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())
