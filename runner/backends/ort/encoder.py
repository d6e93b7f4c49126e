"""Runs one ONNX graph, whose inputs and output are bound to our own arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import scheme_choice
from runner.backends.harness import Harness
from runner.backends.ort.model import FILE, OrtModel
from runner.backends.scheme import ONNX_ENCODER, OnnxScheme
from runner.errors import UnsupportedError
from runner.models.checkpoint import BASE_MODELS

_TYPES = {
    "tensor(int64)": "int64",
    "tensor(int32)": "int32",
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
}


class OnnxEncoder(OrtModel):
    def __init__(self, harness: Harness, head: str) -> None:
        # A job's workload gets torch's tensors, which a GPU pools itself. An export has no torch.
        in_job = not harness.exported
        self.namespace, self._place = ("torch", harness.device.name) if in_job else ("numpy", "cpu")
        super().__init__(harness)
        file, self._takes_images = self.job.model.file, harness.task.medium == "image"
        self.open(
            self.ready_made(file) if file else (harness.exported or self._export(head)) / FILE
        )
        self.input_names = self._types = {
            node.name: _TYPES[node.type] for node in self.sessions[0].get_inputs()
        }
        outputs = {output.name: output for output in self.sessions[0].get_outputs()}
        expected = "last_hidden_state" if head in BASE_MODELS else "logits"
        self._output = outputs.get(expected, next(iter(outputs.values())))
        name = self._output.name
        if name != expected and name.endswith(("last_hidden_state", "logits")):
            raise UnsupportedError(
                f"{file} gives {name}, but {harness.task.name} needs {expected}. "
                "Check model.file and task."
            )
        width = self._output.shape[-1]
        default = harness.config.hidden_size if head in BASE_MODELS else harness.config.num_labels
        self._width = width if isinstance(width, int) else default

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
        placed = self.completed(inputs)
        if unknown := set(self._types) - set(placed):
            task = self.harness.task.name
            raise UnsupportedError(
                f"The graph needs {', '.join(unknown)}, which {task} lacks. Check model.file."
            )
        if self._takes_images:
            self._check_size(list(placed["pixel_values"].shape))
        elif "attention_mask" not in self._types and not placed["attention_mask"].all():
            raise UnsupportedError("The graph takes no mask for padding. Use batch_size=1.")
        copies = {name: np.array(x, self._types.get(name), order="C") for name, x in placed.items()}
        return {name: self.xp.asarray(x, device=self._place) for name, x in copies.items()}

    def _check_size(self, shape: list[int]) -> None:
        fixed = self.sessions[0].get_inputs()[0].shape
        if any(isinstance(n, int) and n != given for n, given in zip(fixed, shape, strict=True)):
            raise UnsupportedError(
                f"The graph takes pixels of the shape {fixed}, and these are {shape}. "
                "Use optimization=eager."
            )

    def forward(self, inputs: dict[str, Any]) -> Any:
        ids, binding = next(iter(inputs.values())), self.sessions[0].io_binding()
        for name, kind in self._types.items():
            binding.bind_input(name, *self._buffer(inputs[name], kind))
        kind = _TYPES[self._output.type]
        shape = (*ids.shape[: len(self._output.shape) - 1], self._width)
        output = self.xp.empty(shape, dtype=getattr(self.xp, kind), device=self._place)
        binding.bind_output(self._output.name, *self._buffer(output, kind))
        self.sessions[0].run_with_iobinding(binding)
        return self.xp.asarray(output, dtype=self.xp.float32)

    def _buffer(self, array: Any, kind: str) -> tuple[Any, ...]:
        if isinstance(array, np.ndarray):
            return "cpu", 0, np.dtype(kind), array.shape, array.ctypes.data
        device = array.device
        return device.type, device.index or 0, np.dtype(kind), array.shape, array.data_ptr()

    def to_numpy(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else np.asarray(array.cpu().numpy())
