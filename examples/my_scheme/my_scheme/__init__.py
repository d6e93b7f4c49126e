"""precision.recipe=clipped: cuts off each block's largest weights, for finer steps in the rest."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from runner.backends.scheme import ONNX_DECODER, OPENVINO_DECODER, DecoderScheme, Formats
from runner.schema import Share


@dataclass(frozen=True)
class Clipped(DecoderScheme):
    clip: Share = 0.95  # a field for each key of conf/scheme/clipped.yaml

    formats: ClassVar[Formats] = {ONNX_DECODER: ("int4",), OPENVINO_DECODER: ("int4",)}

    def round(self, linear: Any, bits: int) -> Any:
        import torch  # here, since the parent imports this module too

        if bits == 8:  # the head, whose steps are fine enough
            return super().round(linear, bits)
        blocks = linear.weight.split(self.weights_per_block, dim=1)
        limits = [self.clip * block.abs().amax(1, keepdim=True) for block in blocks]
        clipped = [block.clamp(-limit, limit) for block, limit in zip(blocks, limits, strict=True)]
        return super().round(replace(linear, weight=torch.cat(clipped, 1)), bits)
