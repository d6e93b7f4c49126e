"""task=question-answering: a question and a context in, and the best span of the context out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs.records import Record
from runner.inputs.tokens import Row
from runner.result import Measurement
from runner.schema import Count, Index
from runner.tasks import scoring
from runner.tasks.encoding import EncoderTask
from runner.tasks.task import Comparison, Side

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_MIN_LENGTH = 16


@dataclass
class QuestionAnswering(EncoderTask):
    stride: Index = 128  # the tokens that a window shares with the next
    max_answer_tokens: Count = 30

    head = "QuestionAnswering"
    builtin_texts = "questions.json"
    takes = ("pair",)
    has_many_rows = uses_references = needs_offsets = True

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if self.max_length < _MIN_LENGTH:
            raise UnsupportedError(f"A window needs max_length={_MIN_LENGTH} or more. Raise it.")

    def default_max_length(self) -> int:
        return 384

    def encode(self, inputs: list[Any]) -> list[list[Row]]:
        return [
            [row._replace(is_truncated=is_truncated) for row in self.rows_of(windows)]
            for windows, is_truncated in map(self._windows, inputs)
        ]

    def _windows(self, pair: tuple[str, str]) -> tuple[Any, bool]:
        """Also says whether the question was cut, which may take half of a window."""
        question, context = pair
        spans = self.tokenizer(question, add_special_tokens=False).encodings[0].offsets
        kept = spans[: self.max_length // 2]
        if is_cut := len(kept) < len(spans):
            question = question[: kept[-1][1]]
        room = self.max_length - len(kept) - self.tokenizer.num_special_tokens_to_add(pair=True)
        windows = self.tokenizer(
            [question],
            [context],
            truncation="only_second",
            max_length=self.max_length,
            stride=min(self.stride, room // 2),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        return windows, is_cut

    def decode(self, text: tuple[str, str], output: list[np.ndarray]) -> dict[str, Any]:
        windows, best = self._windows(text)[0], -np.inf
        start, end, score = 0, 0, 0.0  # stands for a context with no tokens
        for window, logits in enumerate(output):
            tokens = [i for i, part in enumerate(windows.sequence_ids(window)) if part == 1]
            if not tokens:
                continue
            first, last, total = self._best_span(logits[tokens].astype(np.float64))
            if total > best:
                best, offsets = total, windows["offset_mapping"][window]
                start, end = offsets[tokens[first]][0], offsets[tokens[last]][1]
                # The first token stands for "no answer here".
                normalizer = np.logaddexp.reduce(logits[[0, *tokens]].astype(np.float64)).sum()
                score = float(np.exp(total - normalizer))
        # Some tokenizers count the space before a word.
        start = end - len(text[1][start:end].lstrip())
        return {"answer": text[1][start:end], "start": start, "end": end, "score": score}

    def _best_span(self, logits: np.ndarray) -> tuple[int, int, float]:
        """Returns its first and last token, and the sum of their logits."""
        width = min(self.max_answer_tokens, len(logits))
        padded = np.append(logits[:, 1], [-np.inf] * width)
        ends = np.lib.stride_tricks.sliding_window_view(padded, width)[: len(logits)]
        totals = logits[:, :1] + ends
        first, extra = divmod(int(totals.argmax()), width)
        return first, first + extra, float(totals.max())

    def describe(self, prediction: dict[str, Any]) -> str:
        return f"{prediction['answer']} (at {prediction['start']})"

    def labels_of(self, records: Iterable[Record]) -> list[list[str]] | None:
        references = [record.answers for record in records]
        return references if any(references) else None

    def quality(self, labels: list[list[str]], predictions: Iterable[Any]) -> Measurement:
        return scoring.answer_f1((prediction["answer"] for prediction in predictions), labels)

    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        pairs = zip(baseline.predictions, candidate.predictions, strict=True)
        same = [(old["start"], old["end"]) == (new["start"], new["end"]) for old, new in pairs]
        return Comparison.of_texts(same, "questions with the same span")
