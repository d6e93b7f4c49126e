"""precision.recipe=dynamic: int8 arithmetic, with the activations' scales found at each call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from runner.backends import scheme
from runner.backends.base import Setting, Target
from runner.backends.scheme import INT8, INT8_OR_INT4, DecoderScheme, Formats, OnnxScheme


@dataclass(frozen=True)
class Dynamic(DecoderScheme, OnnxScheme):
    formats: ClassVar[Formats] = {
        scheme.ONNX_ENCODER: INT8,
        scheme.NATIVE_DECODER: ("int10", *INT8_OR_INT4),
        scheme.ONNX_DECODER: INT8_OR_INT4,
        scheme.OPENVINO_DECODER: INT8_OR_INT4,
    }
    int8_activations = True
    runs_on_cuda = False

    @property
    def may_overflow(self) -> bool:
        return self.engine == scheme.ONNX_ENCODER

    def candidates(self, target: Target) -> list[Setting]:
        if self.engine == scheme.ONNX_ENCODER and not target.has_fixed_shape:
            return [self.setting("int8", -1)]
        return []

    def convert_onnx(self, path: Path, samples: list[dict[str, Any]]) -> Any:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        target = path.with_name("int8.onnx")
        quantize_dynamic(
            path,
            target,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=self.reduce_range,
            use_external_data_format=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return onnx.load(target)
