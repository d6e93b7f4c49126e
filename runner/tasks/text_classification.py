"""task=text-classification: a text or a pair in, and a label, several labels or a score out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from runner import stats
from runner.errors import IncomparableError
from runner.inputs.records import Kind
from runner.metric import Metric
from runner.result import Measurement
from runner.tasks import labels, scoring
from runner.tasks.base import Comparison, EncoderTask, Side

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

SCORE_ERROR = Metric("score_error_mean", "score difference", better="lower", section="fidelity")

# Two scores are nearly tied within this share of the standard deviation of their side.
_NEAR_TIE = 0.05
_LARGE_ERROR = 0.25  # of that standard deviation
_MAX_PARTNERS = 2000  # that a text's score is compared with
_REORDERED = 0.05  # a text is listed as changed once this share of its pairs has


class TextClassification(EncoderTask):
    head = "SequenceClassification"
    takes: ClassVar[tuple[Kind, ...]] = ("text", "pair")

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        config = checkpoint.config
        self.labels = [str(config.id2label[index]) for index in range(config.num_labels)]
        # With one logit, the largest is always the same one: its sign is the label.
        is_multi = config.problem_type == "multi_label_classification" or config.num_labels == 1
        self.kind = "multi_label" if is_multi else "single_label"
        if config.problem_type == "regression":
            self.kind = "regression"

    def doubts(self, kind: Kind) -> list[str]:
        saved = self.checkpoint.saved_config.keys()
        is_cross_encoder = saved & {"sentence_transformers", "sbert_ce_default_activation_function"}
        is_nli = any(label.lower().startswith("entail") for label in self.labels)
        if kind != "text" or not (is_cross_encoder or is_nli):
            return []
        other = "task.labels for zero-shot" if is_nli else "task=text-ranking for built-in ones"
        return [
            "This model was trained on pairs, and was given single texts. Set data.pair_column, "
            f"or {other}."
        ]

    def observe(self) -> dict[str, Any]:
        return {"head": self.kind, "labels": self.labels}

    def scores(self, logits: np.ndarray) -> list[float]:
        if self.kind != "regression":
            logits = np.exp(_log_probabilities(logits[None], self.kind))[0, : len(self.labels)]
        return list(logits.tolist())

    def answer(self, prediction: np.ndarray) -> dict[str, Any]:
        scores = self.scores(prediction)
        answer = {"label": self.labels[prediction.argmax()], "score": max(scores)}
        if self.kind == "single_label":
            return answer
        return answer | {"scores": dict(zip(self.labels, scores, strict=True))}

    def describe(self, prediction: np.ndarray) -> str:
        if self.kind == "regression":
            return ", ".join(f"{value:.4g}" for value in prediction)
        chosen = np.flatnonzero(_chosen(prediction[None], self.kind))
        return ", ".join(self.labels[index] for index in chosen)

    def parse_labels(self, cells: Sequence[str | None]) -> np.ndarray | None:
        return None if self.kind == "regression" else labels.parse(cells, self.labels, self.kind)

    def quality(self, labels: np.ndarray, predictions: Iterable[np.ndarray]) -> Measurement:
        # With one label a text, a blank cell is unknown. With several, it means that none holds.
        known = labels.any(1) | (self.kind == "multi_label")
        right = (_chosen(np.array(list(predictions)), self.kind) == labels).all(1)[known]
        if not len(right):
            return Measurement(warnings=["Every label is blank, so there is no accuracy."])
        accuracy = stats.rate("accuracy", int(right.sum()), len(right))
        return Measurement(metrics={"labelled_items": len(right), **accuracy})

    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        old, new = (np.array(list(side.predictions)) for side in (baseline, candidate))
        kind, other_kind = baseline.observed["head"], candidate.observed["head"]
        if (kind, old.shape) != (other_kind, new.shape):
            raise IncomparableError(
                f"The baseline gives {old.shape[1]} values ({kind}), and the candidate "
                f"{new.shape[1]} ({other_kind}). Compare models with the same head."
            )
        # Two checkpoints may list the same labels in another order.
        ours, theirs = (
            [name.casefold() for name in side.observed["labels"]] for side in (baseline, candidate)
        )
        by_name = sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours)
        new = new[:, [theirs.index(name) for name in ours]] if by_name else new
        same = (_chosen(old, kind) == _chosen(new, kind)).all(1).tolist()
        counts = f"texts with the same {'set of labels' if kind == 'multi_label' else 'label'}"
        comparison = Comparison.of_texts(same, counts)
        if kind != "regression":
            p, q = _log_probabilities(old, kind), _log_probabilities(new, kind)
            kl = np.maximum(0, (np.exp(p) * (p - q)).sum(1))
            comparison.add_mean("kl_mean", kl.tolist(), 0, np.inf)
        if kind == "regression" or old.shape[1] == 1:
            _compare_order(comparison, old, new)
        elif len(old) > 1 and (_chosen(old, kind) == _chosen(old[:1], kind)).all():
            comparison.warn(
                "The baseline gives every text the same label, so a constant model would agree "
                "too. Use more varied texts."
            )
        if not by_name:
            comparison.warn("The two models name their labels differently; ids were compared.")
        return comparison


def _chosen(logits: np.ndarray, kind: str) -> np.ndarray:
    """Returns a row of flags for each text: the top label, or each that is over one half."""
    if kind == "multi_label":
        return logits > 0
    return np.asarray(np.arange(logits.shape[1]) == logits.argmax(1)[:, None])


def _log_probabilities(logits: np.ndarray, kind: str) -> np.ndarray:
    """Over all labels. Where several may hold: of yes for each label, and then of no for each."""
    logits = logits.astype(np.float64)
    if kind == "multi_label":
        return -np.logaddexp(0, np.concatenate([-logits, logits], axis=1))
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _compare_order(comparison: Comparison, old: np.ndarray, new: np.ndarray) -> None:
    """A scorer's labels can all stay the same while its ranking is lost."""
    comparison.counts = "texts with the same label or, if lower, pairs of texts ordered alike"
    comparison.details |= {
        "baseline_logit": old[:, 0].tolist(),
        "candidate_logit": new[:, 0].tolist(),
    }
    errors = np.abs(old.astype(np.float64) - new).mean(1).tolist()
    comparison.record(SCORE_ERROR, float(np.mean(errors)))
    comparison.metrics |= stats.mean_of_groups(SCORE_ERROR.name, errors, [1] * len(errors))
    if (error := np.mean(errors)) > _LARGE_ERROR * (spread := old.std(0).mean()):
        comparison.warn(
            f"The scores differ by {error:.3g} on average, and the baseline's standard deviation "
            f"is {spread:.3g}. Agreement counts labels and order, and not the scores' size."
        )
    correlations = [scoring.spearman(*scores) for scores in zip(old.T, new.T, strict=True)]
    comparison.metrics |= scoring.correlation_metrics(min(correlations), len(old))
    for old_scores, new_scores in zip(old.T, new.T, strict=True):
        alike, pairs = _ordered_alike(old_scores, new_scores)
        if not pairs.any():
            raise IncomparableError(
                "Both sides give all the texts the same score, so there is no order to compare. "
                "Use texts that the model tells apart."
            )
        reordered = pairs - alike > _REORDERED * pairs
        comparison.changed = (reordered | comparison.changed).tolist()
        # n texts make n / 2 independent pairs, which bounds the variance over all pairs.
        share = float(alike.sum() / pairs.sum())
        low, high = stats.wilson(share, len(old) / 2)
        for end, value in (("", share), ("_low", low), ("_high", high)):
            name = f"top1_agreement{end}"
            comparison.metrics[name] = min(comparison.metrics[name], value)


def _ordered_alike(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each text: its pairs that both sides order alike, and those that are no near-tie."""
    # The second term is rounding noise around a constant score.
    old_tie, new_tie = (_NEAR_TIE * s.std() + 1e-5 * np.abs(s).max() for s in (old, new))
    alike, pairs = np.zeros((2, len(old)), int)
    for partner in range(0, len(old), -(-len(old) // _MAX_PARTNERS)):
        old_gap, new_gap = old - old[partner], new - new[partner]
        counted = (np.abs(old_gap) > old_tie) | (np.abs(new_gap) > new_tie)
        alike += counted & (np.sign(old_gap) == np.sign(new_gap))
        pairs += counted
    return alike, pairs
