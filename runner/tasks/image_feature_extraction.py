"""task=image-feature-extraction: an image in, and the model's pooled vector out."""

from typing import Any

from runner.errors import UnsupportedError
from runner.models.files import Files
from runner.tasks import neighbors
from runner.tasks.file_tasks import ImageTask
from runner.tasks.task import Comparison, Match, Side


class ImageFeatureExtraction(ImageTask):
    """As transformers' pipeline with `pool=True`."""

    head = ""
    output_name = "pooler_output"

    @classmethod
    def match(cls, files: Files) -> Match:
        is_encoder_decoder = "encoder" in files.saved_config
        if files.medium != "image" or files.is_timm or is_encoder_decoder:
            return Match.NO
        return Match.ON_REQUEST if files.heads else Match.SAVED_FOR

    def observe(self) -> dict[str, Any]:
        return {"head": "embedding"}

    def pool(self, output: Any, inputs: dict[str, Any], xp: Any) -> Any:
        if output.ndim == 3:  # from a back end that does not read `output_name`
            raise UnsupportedError("This back end gives no pooled vector. Use optimization=eager.")
        # A convolutional network's has two more axes, of size 1.
        return output.reshape(len(output), -1)

    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        return neighbors.compare(baseline.predictions, candidate.predictions, self.noun)
