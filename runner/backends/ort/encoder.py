"""A forward pass in ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from runner.backends import scheme_choice
from runner.backends.converting import check_shape, output_name
from runner.backends.harness import Harness
from runner.backends.ort.model import FILE, OrtModel
from runner.backends.scheme import ONNX_ENCODER, OnnxScheme
from runner.errors import UnsupportedError

_TYPES = {
    "tensor(int64)": "int64",
    "tensor(int32)": "int32",
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
}
# Beside the arrays that a task pools with, `place` returns the graph's own inputs under this name.
_ON_DEVICE = "on_device"


class OnnxEncoder(OrtModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness)
        if file := self.job.model.file:
            session = self.open(self.ready_made(file))
        else:
            session = self.open((harness.exported or self._export(head)) / FILE)
        self.input_names = self._inputs = {node.name: node for node in session.get_inputs()}
        outputs = [node.name for node in session.get_outputs()]
        expected = output_name(harness.task, head)
        self._output = expected if expected in outputs else outputs[0]
        if self._output != expected and self._output.endswith(("last_hidden_state", "logits")):
            raise UnsupportedError(
                f"{file} gives {self._output}, but {harness.task.name} needs {expected}. "
                "Check model.file and task."
            )

    def _export(self, head: str) -> Path:
        from runner.backends import tracing
        from runner.backends.ort import export

        scheme = scheme_choice.choose(self.harness, ONNX_ENCODER, self._cannot_run)
        settings = tracing.settings(self.harness, head, bool(scheme and scheme.calibrates))
        settings["half"] = self.job.precision.format == "fp16"
        settings["scheme"] = scheme.identity if scheme else None
        sources = [*sorted(Path(__file__).parent.glob("*.py")), *tracing.SOURCES]
        return self.harness.export(export.export, *sources, **settings)

    def _cannot_run(self, scheme: OnnxScheme) -> str | None:
        if self.checkpoint.is_convolutional and not scheme.converts_convolutions:
            return (
                f"The recipe {scheme.name} converts no convolution. Use precision.recipe=static, "
                "on the CPU."
            )
        return None

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = self.completed(inputs)
        if unknown := self._inputs.keys() - arrays.keys():
            task = self.harness.task.name
            raise UnsupportedError(
                f"The graph needs {', '.join(unknown)}, which {task} lacks. Check model.file."
            )
        is_padded = "attention_mask" in arrays and not arrays["attention_mask"].all()
        if is_padded and "attention_mask" not in self._inputs:
            raise UnsupportedError("The graph takes no mask for padding. Use batch_size=1.")
        device_type, _, device_id = self.device.name.partition(":")
        on_device = {}
        for name, node in self._inputs.items():
            check_shape(name, arrays[name].shape, node.shape)
            array = np.ascontiguousarray(arrays[name], _TYPES[node.type])
            on_device[name] = onnxruntime.OrtValue.ortvalue_from_numpy(
                array, device_type, int(device_id or 0)
            )
        return {**arrays, _ON_DEVICE: on_device}

    def forward(self, inputs: dict[str, Any]) -> np.ndarray:
        (output,) = self.sessions[0].run([self._output], inputs[_ON_DEVICE])
        return np.asarray(output, np.float32)
