"""precision.recipe=rotated: as `smooth`, with channels mixed so that a scale serves many values.

As in QuaRot, each group of input channels is mixed by a Hadamard matrix, in the weights and in the
activations. That spreads an outlier over its group, and in floats it changes nothing.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from runner.backends.base import Setting, Target
from runner.backends.scheme import INT8_OR_INT4, NATIVE_DECODER, ONNX_DECODER, Formats
from runner.schemes.smooth import Smooth


@dataclass(frozen=True)
class Rotated(Smooth):
    formats: ClassVar[Formats] = {
        NATIVE_DECODER: ("int10", *INT8_OR_INT4),
        ONNX_DECODER: INT8_OR_INT4,
    }

    @property
    def has_row_scales(self) -> bool:
        """Whether a whole row shares a scale, which allows a plain integer product."""
        return self.engine == ONNX_DECODER and self.format == "int8" and not self.block_size

    @property
    def may_overflow(self) -> bool:
        return self.has_row_scales

    def candidates(self, target: Target) -> list[Setting]:
        if self.engine == NATIVE_DECODER:
            return [
                self.setting("int8", 4, block_size=64),
                self.setting("int10", 3, block_size=64),
                self.setting("int4", -1, block_size=32),
            ]
        # Each keeps more of the answers than the one before, and is slower.
        return [
            self.setting("int8", 4),
            self.setting("int8", 2, block_size=32),
            self.setting("int8", 1, block_size=32, float_head=True),
        ]

    def round(self, linear: Any, bits: int) -> Any:
        from runner.backends.decoder import rotation

        if self.has_row_scales:
            return rotation.quantize(
                linear.weight, 7 if self.reduce_range else 8, None, linear.hessian
            )
        return rotation.quantize(linear.weight, bits, self.weights_per_block, linear.hessian)
