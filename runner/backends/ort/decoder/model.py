"""A causal model that generates in ONNX Runtime."""

from pathlib import Path
from typing import Any

from runner.backends import layer_settings, scheme_choice
from runner.backends.decoder.model import DecoderModel
from runner.backends.harness import Harness
from runner.backends.ort.decoder.engine import Engine
from runner.backends.ort.model import FILE, OrtModel
from runner.backends.scheme import ONNX_DECODER
from runner.errors import UnsupportedError


class OnnxDecoder(DecoderModel, OrtModel):
    engine: Engine
    spin_us = 1000  # longer than choosing a token takes

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self.scheme = scheme_choice.choose(harness, ONNX_DECODER)
        folder = harness.exported or self._export()
        self.use(Engine(self.open(folder / FILE), self.location, folder), folder)

    def _export(self) -> Path:
        from runner.backends.ort.decoder import builder

        self._check_heads()
        return self.export(builder.export, half=self._is_half())

    def _check_heads(self) -> None:
        size = layer_settings.head_size(self.harness.config.get_text_config())
        if size % 8:
            raise UnsupportedError(
                f"optimization=onnx has no attention heads of size {size}, which is no multiple "
                "of 8. Use optimization=native or openvino."
            )

    def _is_half(self) -> bool:
        precision = self.job.precision
        dtype = precision.arithmetic("fp16" if self.device.is_cuda else "fp32")
        if dtype not in (("fp16",) if self.device.is_cuda else ("fp16", "fp32")):
            fix = "Unset precision.compute_dtype" if self.scheme else "Use fp16, int8 or int4"
            raise UnsupportedError(
                f"ONNX Runtime cannot generate in {dtype} on {self.device.name}. {fix}."
            )
        return dtype == "fp16"

    def observe(self) -> dict[str, Any]:
        size = self.contents.block_size
        return super().observe() | ({"block_size": size} if size else {})

    def decoder_bytes(self) -> tuple[int, int]:
        return self.engine.notes["step_bytes"], self.engine.dtype.itemsize

    def further_expert_bytes(self, rows: int) -> int:
        return self.engine.expert_reads.further_bytes(rows)
