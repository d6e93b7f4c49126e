"""task=token-classification: the entities of transformers' pipeline, with `simple` aggregation."""

from __future__ import annotations

from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runner import stats
from runner.errors import IncomparableError, UnsupportedError
from runner.metric import Metric
from runner.tasks.base import Comparison, EncoderTask, Side

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

ENTITIES = Metric("compared_entities", "entities", section="fidelity")

Entity = dict[str, Any]


class _Token(NamedTuple):
    label: str
    score: float
    piece: str
    start: int
    end: int


class TokenClassification(EncoderTask):
    head = "TokenClassification"
    builtin_texts = "entities.txt"

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if not self.tokenizer.is_fast:
            raise UnsupportedError(
                "This tokenizer gives no offsets for entities. Name another with model.tokenizer."
            )

    def default_max_length(self) -> int:
        return self.longest_input

    def observe(self) -> dict[str, Any]:
        labels = self.checkpoint.config.id2label.values()
        return {"entity_groups": sorted({_group(label) for label in labels} - {"O"})}

    def decode(self, text: str, output: np.ndarray) -> list[Entity]:
        groups: list[list[_Token]] = []
        for token in self._tokens(text, output):
            begins = token.label.startswith("B-")
            if begins or not groups or _tag(token.label) != _tag(groups[-1][-1].label):
                groups.append([])
            groups[-1].append(token)
        return [
            {
                "entity_group": name,
                "word": self.tokenizer.convert_tokens_to_string([token.piece for token in group]),
                "start": group[0].start,
                "end": group[-1].end,
                "score": fmean(token.score for token in group),
            }
            for group in groups
            if (name := _group(group[0].label)) != "O"
        ]

    def _tokens(self, text: str, logits: np.ndarray) -> list[_Token]:
        wanted = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
        encoded = self.tokenizer(text, truncation=True, max_length=self.max_length, **wanted)
        scores = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        tokens = []
        for index, (start, end) in enumerate(encoded["offset_mapping"]):
            if not encoded["special_tokens_mask"][index]:
                token_id = encoded["input_ids"][index]
                is_unknown = token_id == self.tokenizer.unk_token_id
                piece = self.tokenizer.convert_ids_to_tokens(token_id)
                piece = text[start:end] if is_unknown else piece
                label = self.checkpoint.config.id2label[int(logits[index].argmax())]
                tokens.append(_Token(label, float(scores[index]), piece, start, end))
        return tokens

    def describe(self, prediction: list[Entity]) -> str:
        return ", ".join(f"{entity['word']} ({entity['entity_group']})" for entity in prediction)

    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        ours, theirs = (side.observed["entity_groups"] for side in (baseline, candidate))
        mismatch = f"The baseline tags {', '.join(ours)}, and the candidate {', '.join(theirs)}."
        if ours and theirs and set(ours).isdisjoint(theirs):
            raise IncomparableError(f"{mismatch} Give both the same id2label.")
        spans = zip(
            map(_spans, baseline.predictions), map(_spans, candidate.predictions), strict=True
        )
        counts = [(len(old & new), len(old | new)) for old, new in spans]
        if not any(either for _, either in counts):
            raise IncomparableError(
                "Neither side finds an entity in these texts. Set data.path to texts with some."
            )
        hits, sizes = zip(*(pair for pair in counts if pair[1]), strict=True)
        comparison = Comparison(
            counts="entities that both sides find, among those that either finds",
            changed=[both < either for both, either in counts],
            metrics=stats.share_of_groups("top1_agreement", hits, sizes),
        )
        if ours != theirs:
            comparison.warn(f"{mismatch} Entities are matched by those names.")
        comparison.record(ENTITIES, sum(sizes))
        return comparison


def _group(label: str) -> str:
    return label.split("-", 1)[-1]


def _tag(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label


def _spans(entities: list[Entity]) -> set[tuple[str, int, int]]:
    return {(entity["entity_group"], entity["start"], entity["end"]) for entity in entities}
