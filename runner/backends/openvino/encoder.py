"""A forward pass in OpenVINO."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import scheme_choice
from runner.backends.harness import Harness
from runner.backends.openvino.model import OpenVinoModel
from runner.backends.scheme import OPENVINO_ENCODER
from runner.errors import UnsupportedError


class OpenVinoEncoder(OpenVinoModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness)
        self.open(harness.exported or self._export(head))
        self._inputs = {port.any_name: port for port in self.request.compiled.inputs}

    def _export(self, head: str) -> Path:
        from runner.backends import tracing
        from runner.backends.openvino import export

        harness = self.harness
        scheme = scheme_choice.choose(harness, OPENVINO_ENCODER)
        settings = tracing.settings(harness, head, bool(scheme and scheme.calibrates))
        sources = [*sorted(Path(__file__).parent.glob("*.py")), *tracing.SOURCES]
        settings["bf16"] = self.job.precision.format == "bf16"
        settings["scheme"] = scheme.identity if scheme else None
        return harness.export(export.export, *sources, **settings)

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        placed = super().place(inputs)
        if "token_type_ids" in self._inputs:
            placed.setdefault("token_type_ids", np.zeros_like(placed["input_ids"]))
        elif "token_type_ids" in placed:
            raise UnsupportedError(
                "The graph takes no token_type_ids, which this model needs for pairs. "
                "Use optimization=eager."
            )
        if (port := self._inputs.get("pixel_values")) is not None:
            shape = placed["pixel_values"].shape
            if [size.get_length() for size in list(port.partial_shape)[1:]] != list(shape[1:]):
                raise UnsupportedError(
                    f"The graph takes pixels of the shape {port.partial_shape}, and these are "
                    f"{list(shape)}. Use optimization=eager."
                )
        return placed

    def forward(self, inputs: dict[str, Any]) -> np.ndarray:
        return self.request({name: inputs[name] for name in self._inputs}).copy()
