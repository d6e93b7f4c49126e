"""task=text-classification: a text or a pair in, and a label, several labels or a score out."""

from typing import ClassVar

from runner.inputs.records import Kind
from runner.tasks.classification import Classification
from runner.tasks.encoding import EncoderTask


class TextClassification(Classification, EncoderTask):
    head = "SequenceClassification"
    takes: ClassVar[tuple[Kind, ...]] = ("text", "pair")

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
