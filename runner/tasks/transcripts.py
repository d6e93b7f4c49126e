"""Scores transcripts against their references, word by word."""

import unicodedata

from runner import stats
from runner.result import Measurement


def review(outputs: list[str], references: list[str]) -> Measurement:
    """The word error rate, with warnings. A recording with no reference has an empty one."""
    scores = word_error_rate(outputs, references)
    empty = scores.metrics["empty_outputs"] = sum(not text.strip() for text in outputs)
    if empty:
        scores.warn(f"{empty} of {len(outputs)} transcripts are empty.")
    if 0 < (scored := scores.metrics.get("labelled_items", 0)) < len(outputs):
        scores.warn(f"WER covers the {scored} of {len(outputs)} recordings that have a reference.")
    return scores


def word_error_rate(outputs: list[str], references: list[str]) -> Measurement:
    """All the errors over all the references' words. Recordings with no reference are left out."""
    errors, lengths = [], []
    for output, reference in zip(map(words_of, outputs), map(words_of, references), strict=True):
        if reference:
            errors.append(_errors(output, reference))
            lengths.append(len(reference))
    if not lengths:
        return Measurement()
    rate = stats.error_rate("wer", errors, lengths)
    return Measurement(metrics={"labelled_items": len(lengths), **rate})


def words_of(text: str) -> list[str]:
    """In lower case, with no apostrophes. Any other punctuation parts two words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split()


def _errors(output: list[str], reference: list[str]) -> int:
    import jiwer  # an export has no need of it

    counts = jiwer.process_words(" ".join(reference), " ".join(output))
    return int(counts.substitutions + counts.deletions + counts.insertions)
