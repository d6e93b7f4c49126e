"""task=zero-shot-classification: an NLI model picks one of the user's labels for a text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs.batches import chunks
from runner.inputs.records import Kind
from runner.inputs.tokens import Row
from runner.job import Job
from runner.models.files import Files
from runner.tasks.task import Match
from runner.tasks.text_classification import TextClassification
from runner.tasks.zero_shot import ZeroShot

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint


class ZeroShotClassification(ZeroShot, TextClassification):
    """As a classifier whose logits are those of entailment, with a row for each label."""

    default_hypothesis = "This example is {}."
    takes = ("text",)
    has_many_rows = True

    @classmethod
    def match(cls, files: Files) -> Match:
        return min(super().match(files), Match.ON_REQUEST)

    def suits(self, job: Job, files: Files) -> Match:
        return Match.IMPLIED if job.task.get("labels") and self.match(files) else self.match(files)

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if max(map(len, self.tokenize(self.hypotheses, self.max_length))) + 3 > self.max_length:
            raise UnsupportedError(
                "A label leaves no room for the text. Raise workload.max_length."
            )

    def read_labels(self, config: Any) -> None:
        names = {index: str(name).lower() for index, name in config.id2label.items()}
        entails = [index for index, name in names.items() if name.startswith("entail")]
        if not entails:
            raise UnsupportedError(
                f"Zero-shot needs an NLI model, and this one's labels are "
                f"{', '.join(list(names.values())[:10])}. Use one with the label 'entailment'."
            )
        super().read_labels(config)
        self._entailment = entails[0]
        denials = (index for index, name in names.items() if name.startswith(("contra", "not")))
        self._denial = next(denials, -1 if self._entailment == 0 else 0)

    def doubts(self, kind: Kind) -> list[str]:
        return []

    def encode(self, inputs: list[Any]) -> list[list[Row]]:
        pairs = [(text, hypothesis) for text in inputs for hypothesis in self.hypotheses]
        return chunks(self.encode_pairs(pairs, "only_first"), len(self.hypotheses))

    def decode(self, text: str, output: list[np.ndarray]) -> np.ndarray:
        logits = np.stack(output)
        # A lone label has no rival but its own denial.
        return logits[:, self._entailment] - (0 if len(output) > 1 else logits[:, self._denial])
