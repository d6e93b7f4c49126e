"""One row in ONNX Runtime, for a draft or a prefix cache."""

from runner.backends.decoder.row import DecoderRow
from runner.backends.harness import Harness
from runner.backends.ort.decoder.model import OnnxDecoder
from runner.backends.speculation import LOOKUP


class OnnxRow(DecoderRow, OnnxDecoder):
    def __init__(self, harness: Harness) -> None:
        if harness.is_draft or harness.job.get("optimization.draft") not in (None, LOOKUP):
            self.spin_us = 300  # or else the two models' threads spin against each other
        super().__init__(harness)
        if self.device.is_cuda:
            self.use_costs(checking=0.1, token=0.01)
        elif self.scheme:  # it reads fewer bytes for as much arithmetic
            self.use_costs(checking=0.15, token=0.2)
        else:
            self.use_costs(checking=0.2, token=0.08)
