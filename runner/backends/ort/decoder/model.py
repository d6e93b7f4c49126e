"""A causal model that generates in ONNX Runtime."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import layer_settings
from runner.backends.decoder.model import DecoderModel
from runner.backends.harness import Harness
from runner.backends.ort.decoder.engine import NOTES, Engine, Rotary
from runner.backends.ort.model import FILE, OrtModel
from runner.errors import UnsupportedError
from runner.system import machine


class OnnxDecoder(DecoderModel, OrtModel):
    spin_us = 1000  # longer than choosing a token takes

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        folder = harness.exported or self._export()
        notes = json.loads((folder / NOTES).read_bytes())
        self._step_bytes, rotary = notes["step_bytes"], notes["rotary"] and Rotary(*notes["rotary"])
        self.use(Engine(self.open(folder / FILE), self.device.name, rotary), folder)

    def _export(self) -> Path:
        from runner.backends.ort.decoder import export

        self.check_convertible()
        self._check_heads()
        on_cpu = [] if self.device.is_cuda else ["smooth", "dynamic", "rotated"]
        recipe = self.choose_recipe([*on_cpu, "weight_only"])
        settings: dict[str, Any] = {"half": self._is_half(), "recipe": recipe, "row_bits": None}
        precision = self.job.precision
        if recipe == "rotated" and precision.format == "int8" and not precision.block_size:
            settings["row_bits"] = 7 if machine.int8_overflows() else 8
        return self.export(export.export, recipe, **settings)

    def _check_heads(self) -> None:
        config = self.harness.config
        size = layer_settings.head_size(config)
        if size % (unit := 8 if config.model_type == "gpt2" else 16):
            raise UnsupportedError(
                f"optimization=onnx has no attention heads of size {size}, which is no multiple "
                f"of {unit}. Use optimization=openvino."
            )
        share = layer_settings.rotary(config).get("partial_rotary_factor") or 1
        if config.model_type == "phi3" and int(size * share) % unit:
            raise UnsupportedError(
                f"optimization=onnx cannot reproduce partial_rotary_factor={share}, which turns "
                f"{int(size * share)} channels, no multiple of {unit}. Use optimization=openvino."
            )

    def _is_half(self) -> bool:
        precision, is_cuda = self.job.precision, self.device.is_cuda
        dtype: str = precision.format
        if is_integer := dtype in ("int8", "int4"):
            dtype = precision.compute_dtype or ("fp16" if is_cuda else "fp32")
        half = dtype in ("fp16", "float16")
        if not half and (is_cuda or dtype not in ("fp32", "float32")):
            fix = "Unset precision.compute_dtype" if is_integer else "Use fp16, int8 or int4"
            raise UnsupportedError(
                f"ONNX Runtime cannot generate in {dtype} on {self.device.name}. {fix}."
            )
        return half

    def observe(self) -> dict[str, Any]:
        size = self.contents.block_size
        return super().observe() | ({"block_size": size} if size else {})

    def decoder_bytes(self) -> tuple[int, int]:
        return self._step_bytes, np.dtype(self.contents.dtype).itemsize
