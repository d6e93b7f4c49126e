"""A forward pass in ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from runner.backends import converting, scheme_choice
from runner.backends.harness import Harness
from runner.backends.ort.model import FILE, OrtModel
from runner.backends.scheme import ONNX_ENCODER, OnnxScheme
from runner.errors import UnsupportedError

# Beside the arrays that a task pools with, `place` returns the graph's own inputs under this name.
_FEED = "feed"


class OnnxEncoder(OrtModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness)
        if file := self.job.model.file:
            session = self.open(self.ready_made(file))
        else:
            session = self.open((harness.exported or self._export(head)) / FILE)
        self._shapes = {node.name: node.shape for node in session.get_inputs()}
        self._types = {node.name: _numpy_type(node.type) for node in session.get_inputs()}
        outputs = [node.name for node in session.get_outputs()]
        expected = converting.output_name(harness.task, head)
        self._output = expected if expected in outputs else outputs[0]
        if self._output != expected and self._output.endswith(("last_hidden_state", "logits")):
            raise UnsupportedError(
                f"{file} gives {self._output}, but {harness.task.name} needs {expected}. "
                "Check model.file and task."
            )

    def _export(self, head: str) -> Path:
        from runner.backends import tracing
        from runner.backends.ort.export import export

        scheme_choice.choose(self.harness, ONNX_ENCODER, self._cannot_run)
        half = self.job.precision.format == "fp16"
        return self.harness.export(export, half=half, **tracing.settings(self.harness, head))

    def _cannot_run(self, scheme: OnnxScheme) -> str | None:
        if self.checkpoint.is_convolutional and not scheme.converts_convolutions:
            return (
                f"The recipe {scheme.name} converts no convolution. Use precision.recipe=static, "
                "on the CPU."
            )
        return None

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = converting.completed(inputs, self._shapes)
        if unknown := self._shapes.keys() - arrays.keys():
            task = self.harness.task.name
            raise UnsupportedError(
                f"The graph needs {', '.join(unknown)}, which {task} lacks. Check model.file."
            )
        is_padded = "attention_mask" in arrays and not arrays["attention_mask"].all()
        if is_padded and "attention_mask" not in self._shapes:
            raise UnsupportedError("The graph takes no mask for padding. Use batch_size=1.")
        converting.check_shapes(arrays, self._shapes)
        feed = {}
        for name, dtype in self._types.items():
            array = np.ascontiguousarray(arrays[name], dtype)
            feed[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array, *self.location)
        return {**arrays, _FEED: feed}

    def forward(self, inputs: dict[str, Any]) -> Any:
        (output,) = self.sessions[0].run([self._output], inputs[_FEED])
        return np.asarray(output, np.float32)


class OnnxGpuEncoder(OnnxEncoder):
    """Hands its output to torch on the GPU, so that only what the task has pooled is copied."""

    namespace = "torch"

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = super().place(inputs)
        feed = arrays.pop(_FEED)
        tensors = {name: self.xp.tensor(x, device=self.device.name) for name, x in arrays.items()}
        return {**tensors, _FEED: feed}

    def forward(self, inputs: dict[str, Any]) -> Any:
        binding = self.sessions[0].io_binding()
        for name, value in inputs[_FEED].items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(self._output, *self.location)
        self.sessions[0].run_with_iobinding(binding)
        return self.xp.from_dlpack(binding.get_outputs()[0]).float()

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array.cpu().numpy())


def _numpy_type(onnx_type: str) -> str:
    """Takes a name such as tensor(int64)."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return "float32" if name == "float" else name
