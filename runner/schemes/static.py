"""precision.recipe=static: a calibrated scale for each activation, which can so stay in int8."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from runner.backends.base import Harness, Setting, Target
from runner.backends.scheme import (
    INT8,
    ONNX_ENCODER,
    OPENVINO_ENCODER,
    Formats,
    OnnxScheme,
    OpenVinoScheme,
)


@dataclass(frozen=True)
class Static(OnnxScheme, OpenVinoScheme):
    formats: ClassVar[Formats] = {ONNX_ENCODER: INT8, OPENVINO_ENCODER: INT8}
    calibrates = True
    converts_convolutions = True
    runs_on_cuda = False

    @property
    def may_overflow(self) -> bool:
        return True

    def cannot_convert(self, harness: Harness) -> str | None:
        if self.engine == ONNX_ENCODER and not harness.task.has_fixed_shape:
            return "The recipe static is for images. Unset precision.recipe."
        return None

    def candidates(self, target: Target) -> list[Setting]:
        if self.engine == OPENVINO_ENCODER:
            return [self.setting("int8", 1)]
        return [self.setting("int8", -1)] if target.has_fixed_shape else []

    def convert_onnx(self, path: Path, samples: list[dict[str, Any]]) -> Any:
        import onnx
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            left = iter(samples)

            def get_next(self) -> dict[str, Any] | None:
                return next(self.left, None)

        target = path.with_name("int8.onnx")
        quantization.quantize_static(
            path,
            target,
            Reader(),
            op_types_to_quantize=["Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool"],
            per_channel=True,
            reduce_range=self.reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            use_external_data_format=True,
            extra_options={"QDQOpTypePerChannelSupportToAxis": {"MatMul": 1}},
        )
        return onnx.load(target)

    def convert_openvino(self, graph: Any, samples: list[dict[str, Any]], is_cnn: bool) -> Any:
        from runner.backends.openvino.library import import_nncf

        nncf = import_nncf()
        fix = nncf.OverflowFix.ENABLE if self.reduce_range else nncf.OverflowFix.DISABLE
        return nncf.quantize(
            graph,
            nncf.Dataset(samples),
            subset_size=len(samples),
            # For a transformer, it smooths the activations, and leaves the attention in floats.
            model_type=None if is_cnn else nncf.ModelType.TRANSFORMER,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        )
