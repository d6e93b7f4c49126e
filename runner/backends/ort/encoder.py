"""Runs one ONNX graph, whose inputs and output are bound to torch tensors."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from runner.backends import tracing
from runner.backends.harness import Harness
from runner.backends.ort import export
from runner.backends.ort.model import OrtModel
from runner.errors import UnsupportedError
from runner.models.checkpoint import BASE_MODELS
from runner.system import machine

_TYPES = {
    "tensor(int64)": (torch.int64, np.int64),
    "tensor(int32)": (torch.int32, np.int32),
    "tensor(float)": (torch.float32, np.float32),
    "tensor(float16)": (torch.float16, np.float16),
}


class OnnxEncoder(OrtModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness)
        file, self._takes_images = self.job.model.file, harness.task.medium == "image"
        path = self.ready_made(file) if file else self._export(head)
        self.check_precision([path])
        self.channel.stage("loading the model")
        with harness.timed("load_s"):
            providers = [(self.provider, self.provider_options)]
            self.sessions = [onnxruntime.InferenceSession(path, self.options, providers)]
        self.check_sessions()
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
        precision, recipe = self.job.precision.format, None
        if precision not in ("fp32", "tf32", "fp16", "int8"):
            raise UnsupportedError(f"ONNX Runtime has no {precision} here. Use fp32, fp16 or int8.")
        if precision == "int8":
            # The other recipes convert matrix products, and no convolution.
            is_cnn = self._takes_images and not self.checkpoint.has_attention
            default = "weight_only" if self.device.is_cuda else "static" if is_cnn else "smooth"
            recipe = self.job.precision.recipe or default
            if recipe == "bitsandbytes" or (self.device.is_cuda and recipe != "weight_only"):
                raise UnsupportedError(f"ONNX Runtime cannot run {recipe} here. Unset the recipe.")
            if recipe == "rotated":
                raise UnsupportedError("The recipe rotated is for generation. Unset the recipe.")
            if recipe == "static" and not self._takes_images:
                raise UnsupportedError("The recipe static is for images. Unset precision.recipe.")
            if is_cnn and recipe != "static":
                raise UnsupportedError(
                    f"The recipe {recipe} converts no convolution. Use precision.recipe=static, "
                    "on the CPU."
                )
            self.harness.measurement.observed["recipe"] = recipe
        settings = tracing.settings(self.harness, head, calibrates=recipe in ("smooth", "static"))
        settings |= {"half": precision == "fp16", "recipe": recipe}
        settings["reduce_range"] = bool(recipe) and machine.int8_overflows()
        sources = [*sorted(Path(__file__).parent.glob("*.py")), *tracing.SOURCES]
        return self.harness.export(export.export, *sources, **settings) / export.FILE

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        placed = super().place(inputs)
        if unknown := set(self._types) - set(placed):
            task = self.harness.task.name
            raise UnsupportedError(
                f"The graph needs {', '.join(unknown)}, which {task} lacks. Check model.file."
            )
        if self._takes_images:
            self._check_size(list(placed["pixel_values"].shape))
        elif "attention_mask" not in self._types and not placed["attention_mask"].all():
            raise UnsupportedError("The graph takes no mask for padding. Use batch_size=1.")
        return placed | {name: placed[name].to(types[0]) for name, types in self._types.items()}

    def _check_size(self, shape: list[int]) -> None:
        fixed = self.sessions[0].get_inputs()[0].shape
        if any(isinstance(n, int) and n != given for n, given in zip(fixed, shape, strict=True)):
            raise UnsupportedError(
                f"The graph takes pixels of the shape {fixed}, and these are {shape}. "
                "Use optimization=eager."
            )

    def forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Binds torch's buffers, so that on a GPU nothing is copied through the host."""
        ids, binding = next(iter(inputs.values())), self.sessions[0].io_binding()
        where = (ids.device.type, ids.device.index or 0)
        for name, (_, kind) in self._types.items():
            binding.bind_input(name, *where, kind, inputs[name].shape, inputs[name].data_ptr())
        dtype, kind = _TYPES[self._output.type]
        shape = (*ids.shape[: len(self._output.shape) - 1], self._width)
        output = torch.empty(shape, dtype=dtype, device=ids.device)
        binding.bind_output(self._output.name, *where, kind, shape, output.data_ptr())
        self.sessions[0].run_with_iobinding(binding)
        return output.float()
