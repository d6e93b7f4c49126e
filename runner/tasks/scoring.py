"""Measures that several tasks share: of rankings, and of answers against references."""

import itertools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from runner import stats
from runner.result import Measurement
from runner.scores import Scores

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MIN_FOR_RANKS = 100  # with fewer, the coefficient is too far biased for an interval


def blocks(predictions: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Stacks a few hundred at a time, so that they are never all in memory."""
    rows = iter(predictions)
    while block := list(itertools.islice(rows, 256)):
        yield np.array(block)


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Ties share their mean rank. A constant side has no order, and gives 0."""
    return float(np.mean(_standard_ranks(first) * _standard_ranks(second)).clip(-1, 1))


def rank_correlation(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Spearman's is 1 less a mean of squared rank differences, of which a few may be large."""
    a, b = _standard_ranks(first), _standard_ranks(second)
    if not (a.any() and b.any()):
        return {"rank_correlation": 0.0}
    return stats.mean_near_one("rank_correlation", (1 - (a - b) ** 2 / 2).tolist(), _MIN_FOR_RANKS)


def _standard_ranks(values: np.ndarray) -> np.ndarray:
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(sizes) - (sizes - 1) / 2)[groups]
    return np.asarray((ranks - ranks.mean()) / (ranks.std() or 1))


def ndcg(relevance: np.ndarray, scores: np.ndarray, depth: int = 10) -> float:
    """The gain is the relevance. Tied passages share theirs, so that file order earns nothing."""
    positions = np.arange(len(scores))
    discounts = (positions < depth) / np.log2(positions + 2)
    _, groups, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    gains = np.repeat(np.bincount(groups, relevance) / sizes, sizes)
    return min(1.0, float(gains @ discounts / (np.sort(relevance)[::-1] @ discounts)))


def answer_f1(answers: Iterable[str], references: Iterable[Sequence[str]]) -> Measurement:
    """SQuAD's: over words, against the nearest reference. Inputs that have none are left out."""
    values = {
        index: max(_f1(answer, other) for other in others)
        for index, (answer, others) in enumerate(zip(answers, references, strict=True))
        if others
    }
    return quality_of(Scores.of("answer_f1", values))


def quality_of(scores: Scores) -> Measurement:
    """What a task's `quality` returns: the figure, and the scores that a gate pairs."""
    if not scores.inputs:
        return Measurement()
    metrics = {"labelled_items": len(scores.inputs), **scores.figure()}
    return Measurement(metrics=metrics, scores=vars(scores))


def _f1(answer: str, reference: str) -> float:
    given, wanted = _words(answer), _words(reference)
    if not (given and wanted):
        return float(given == wanted)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def _words(text: str) -> Counter[str]:
    return Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())


def review_transcripts(outputs: list[str], references: list[list[str]]) -> Measurement:
    """The word error rate against each recording's first reference, with warnings."""
    scores = word_error_rate(outputs, [texts[0] if texts else "" for texts in references])
    empty = scores.metrics["empty_outputs"] = sum(not text.strip() for text in outputs)
    if empty:
        scores.warn(f"{empty} of {len(outputs)} transcripts are empty.")
    if 0 < (scored := scores.metrics.get("labelled_items", 0)) < len(outputs):
        scores.warn(f"WER covers the {scored} of {len(outputs)} recordings that have a reference.")
    return scores


def word_error_rate(outputs: list[str], references: list[str]) -> Measurement:
    """All the errors over all the references' words. Recordings with no reference are left out."""
    import jiwer  # an export has no need of it

    inputs, errors, lengths = [], [], []
    for index, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        if wanted := _spoken_words(reference):
            counts = jiwer.process_words(" ".join(wanted), " ".join(_spoken_words(output)))
            errors.append(counts.substitutions + counts.deletions + counts.insertions)
            lengths.append(len(wanted))
            inputs.append(index)
    if not lengths:
        return Measurement()
    rate = stats.error_rate("wer", errors, lengths)
    scores = Scores("wer", inputs, list(map(float, errors)), lengths)
    return Measurement(metrics={"labelled_items": len(lengths), **rate}, scores=vars(scores))


def _spoken_words(text: str) -> list[str]:
    """In lower case, with no apostrophes. Any other punctuation parts two words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split()
