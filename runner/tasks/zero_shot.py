"""What the zero-shot tasks share: the user names the labels, and each becomes a sentence."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

from runner.errors import UnsupportedError
from runner.schema import Rule
from runner.tasks.classification import Classification


def _are_labels(labels: list[Any]) -> bool:
    names = {str(label).strip().casefold() for label in labels if type(label) in (str, int)}
    return 0 < len(names - {""}) == len(labels)


Labels = Annotated[list[Any], Rule("a list of different texts, such as [sport,law]", _are_labels)]
Hypothesis = Annotated[str, Rule("a text with {} for the label", lambda text: "{}" in text)]


@dataclass
class ZeroShot(Classification):
    labels: Labels | None = None  # type: ignore[assignment]
    hypothesis: Hypothesis | None = None

    default_hypothesis: ClassVar[str]

    def read_labels(self, config: Any) -> None:
        if not self.labels:
            raise UnsupportedError("Zero-shot needs labels. Set them, as task.labels=[sport,law].")
        self.labels = [str(label) for label in self.labels]
        self.kind = "single_label" if len(self.labels) > 1 else "multi_label"
        template = self.hypothesis or self.default_hypothesis
        self.hypotheses = [template.replace("{}", label) for label in self.labels]

    def answer(self, prediction: np.ndarray) -> dict[str, Any]:
        scores = dict(zip(self.labels or (), self.scores(prediction), strict=True))
        return super().answer(prediction) | {"scores": scores}
