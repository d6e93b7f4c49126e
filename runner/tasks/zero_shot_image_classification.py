"""task=zero-shot-image-classification: a model such as CLIP picks one of the user's labels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from runner.models import tables
from runner.models.files import Files
from runner.tasks.file_tasks import ImageTask
from runner.tasks.forward import Arrays
from runner.tasks.task import Match
from runner.tasks.zero_shot import ZeroShot

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

# SigLIP reads the last position, and was trained on texts that are padded to this length.
_SIGLIP_PADDING = {"padding": "max_length", "max_length": 64, "truncation": True}


class ZeroShotImageClassification(ZeroShot, ImageTask):
    """As a classifier. Each batch holds the labels' texts too, as a call of the pipeline does."""

    head = "ZeroShotImageClassification"
    has_tokenizer = True
    default_hypothesis = "This is a photo of {}."
    output_name = "logits_per_image"

    @classmethod
    def match(cls, files: Files) -> Match:
        is_listed = tables.holds(tables.IMAGE_TEXT_MATCHING, files.saved_config.get("model_type"))
        return Match.SAVED_FOR if is_listed and not files.heads else Match.NO

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        padding = _SIGLIP_PADDING if self._is_siglip else {"padding": True}
        self._texts: Arrays = dict(self.tokenizer(self.hypotheses, return_tensors="np", **padding))
        ids = self._texts["input_ids"]
        checkpoint.need_positions(ids.shape[1], f"The longest label's {ids.shape[1]:,} tokens")
        checkpoint.check_ids(int(ids.max()))

    def read_labels(self, config: Any) -> None:
        super().read_labels(config)
        self._is_siglip = "siglip" in config.model_type
        if not self._is_siglip:  # even a lone label gets a softmax
            self.kind = "single_label"

    def shared_arrays(self) -> Arrays:
        return self._texts

    def scores(self, logits: np.ndarray) -> list[float]:
        if self._is_siglip:  # it judges each label apart from the others, by a sigmoid
            return list(np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist())
        return super().scores(logits)
