"""precision.recipe=weight_only: integer weights, and arithmetic in floats."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from runner.backends import scheme
from runner.backends.base import Harness, Setting, Target
from runner.backends.scheme import (
    INT8,
    INT8_OR_INT4,
    DecoderScheme,
    Formats,
    OnnxScheme,
    TorchScheme,
)


@dataclass(frozen=True)
class WeightOnly(DecoderScheme, OnnxScheme, TorchScheme):
    formats: ClassVar[Formats] = {
        scheme.EAGER: INT8,
        scheme.COMPILE: INT8,
        scheme.ONNX_ENCODER: INT8,
        scheme.ONNX_DECODER: INT8_OR_INT4,
        scheme.OPENVINO_DECODER: INT8_OR_INT4,
    }

    def cannot_convert(self, harness: Harness) -> str | None:
        if self.engine not in (scheme.EAGER, scheme.COMPILE):
            return super().cannot_convert(harness)
        from runner.backends.pytorch import packed

        return packed.cannot_run(harness)

    def candidates(self, target: Target) -> list[Setting]:
        generates_on_cpu = target.mode == "generate" and not target.is_cuda
        if self.engine == scheme.COMPILE and target.mode == "generate":
            return [self.setting("int8", -1 if target.is_cuda else 1)]
        if self.engine == scheme.ONNX_ENCODER or (self.engine == scheme.EAGER and generates_on_cpu):
            return [self.setting("int8", -2, Setting.SAVES_MEMORY)]
        if self.engine == scheme.ONNX_DECODER and target.is_cuda:
            return [self.setting("int8"), self.setting("int4")]
        if self.engine != scheme.OPENVINO_DECODER:
            return []
        settings = [self.setting("int8", 1, block_size=32)]
        if "bf16" not in target.emulated:
            settings.append(self.setting("int8", 4, block_size=64, compute_dtype="bf16"))
        return settings

    def convert(self, model: Any, harness: Harness) -> None:
        from runner.backends.pytorch import packed

        packed.convert(model, self.format)

    def convert_onnx(self, path: Path, samples: list[dict[str, Any]]) -> Any:
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(path), bits=8, block_size=128, is_symmetric=True)
        quantizer.process()
        return quantizer.model.model
