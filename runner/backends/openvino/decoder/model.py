"""A causal model that generates in OpenVINO."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import scheme_choice
from runner.backends.decoder.model import DecoderModel
from runner.backends.harness import Harness
from runner.backends.openvino.decoder.engine import Engine
from runner.backends.openvino.library import Request, ops, ov
from runner.backends.openvino.model import OpenVinoModel
from runner.backends.scheme import OPENVINO_DECODER, DecoderScheme

_GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"


class OpenVinoDecoder(DecoderModel, OpenVinoModel):
    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        scheme = self.scheme = scheme_choice.choose(harness, OPENVINO_DECODER, self._cannot_run)
        folder = harness.exported or self._export()
        properties = {_GROUP: scheme.weights_per_block if scheme and scheme.int8_activations else 0}
        self.open(folder, KV_CACHE_PRECISION=self.compute_type, **properties)
        self.use(Engine(self.request), folder)

    def _export(self) -> Path:
        from runner.backends.openvino.decoder import builder

        return self.export(builder.export, bf16=self.job.precision.format == "bf16")

    def _cannot_run(self, scheme: DecoderScheme) -> str | None:
        if scheme.int8_activations and not self._quantizes_activations(scheme.weights_per_block):
            return (
                f"optimization=openvino cannot generate with {scheme.name} here: it needs VNNI, "
                "and FP32 as the compute_dtype. Set precision.recipe to weight_only."
            )
        return None

    def _quantizes_activations(self, size: int) -> bool:
        """Without VNNI, or in bf16, OpenVINO ignores the property. So see whether it rounds."""
        import torch

        from runner.backends.decoder.blocks import to_blocks
        from runner.backends.openvino.decoder import builder

        x = ops.parameter([-1, -1, 4 * size], np.float32)
        weight = builder.decompressed(to_blocks(torch.ones(64, 4 * size), 8, size))
        model = ov.Model([ops.matmul(x, weight, False, True)], [x])
        values = np.random.default_rng(0).random((1, 1, 4 * size), np.float32)
        plain, asked = (
            Request(model, INFERENCE_PRECISION_HINT=self.compute_type, **{_GROUP: group})([values])
            for group in (0, size)
        )
        return not np.array_equal(plain, asked)

    def observe(self) -> dict[str, Any]:
        observed = super().observe() | {"cache_dtype": self.request.read("KV_CACHE_PRECISION")}
        if self.scheme:
            observed["block_size"] = self.scheme.weights_per_block
        return observed

    def decoder_bytes(self) -> tuple[int, int]:
        return self.contents.step_bytes, 2 if self.compute_type == "bf16" else 4
