"""precision.recipe=smooth: as `dynamic`, once outlying channels have been moved into the weights.

A few channels of an activation are far larger than the rest, and would take up its whole range.
As in SmoothQuant, each is divided by a factor, and the weights that read it are multiplied.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.backends import scheme
from runner.backends.base import Setting, Target
from runner.schemes.dynamic import Dynamic
from runner.system import machine


@dataclass(frozen=True)
class Smooth(Dynamic):
    calibrates = True

    def candidates(self, target: Target) -> list[Setting]:
        if self.engine == scheme.ONNX_ENCODER:
            return [self.setting("int8", 1)]
        int8 = self.setting("int8", 3, block_size=64)
        if self.engine == scheme.NATIVE_DECODER:
            return []  # `rotated` is as fast there, and keeps more of the answers
        if self.engine == scheme.ONNX_DECODER:
            return [int8, self.setting("int4", -1, block_size=32)]
        return [int8] if machine.has_vnni() else []

    def prepare(self, decoder: Any, original: Any, calibration: list[list[int]]) -> None:
        from runner.backends.decoder import smoothing

        smoothing.smooth(decoder, original, calibration)

    def convert_onnx(self, path: Path, samples: list[dict[str, Any]]) -> Any:
        from runner.backends.ort import smoothing

        return smoothing.quantize(path, 63 if self.reduce_range else 127, samples)
