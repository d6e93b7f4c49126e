"""A forward pass in OpenVINO."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.backends.harness import Harness
from runner.backends.openvino.model import OpenVinoModel
from runner.errors import UnsupportedError
from runner.system import machine


class OpenVinoEncoder(OpenVinoModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness)
        self.open(harness.exported or self._export(head))
        self._inputs = {port.any_name: port for port in self.request.compiled.inputs}

    def _export(self, head: str) -> Path:
        from runner.backends import tracing
        from runner.backends.openvino import export

        harness, precision = self.harness, self.job.precision
        if precision.format == "int4":
            raise UnsupportedError("OpenVINO has int4 only for generation. Use precision=int8.")
        if precision.quantized:
            if precision.recipe not in (None, "static"):
                raise UnsupportedError(
                    "OpenVINO has only the recipe static for a forward pass. "
                    "Unset precision.recipe."
                )
            harness.measurement.observed["recipe"] = "static"
        settings = tracing.settings(harness, head, calibrates=precision.quantized)
        sources = [*sorted(Path(__file__).parent.glob("*.py")), *tracing.SOURCES]
        settings["bf16"] = precision.format == "bf16"
        settings["reduce_range"] = precision.quantized and machine.int8_overflows()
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
