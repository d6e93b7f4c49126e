"""A forward pass in OpenVINO."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import scheme_choice
from runner.backends.converting import check_shape
from runner.backends.harness import Harness
from runner.backends.openvino.model import OpenVinoModel
from runner.backends.scheme import OPENVINO_ENCODER
from runner.errors import UnsupportedError


class OpenVinoEncoder(OpenVinoModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness)
        self.open(harness.exported or self._export(head))
        self._shapes = {}
        for port in self.request.compiled.inputs:
            shape = [size.get_length() if size.is_static else None for size in port.partial_shape]
            self._shapes[port.get_node().get_friendly_name()] = shape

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
        if "token_type_ids" in self._shapes:
            placed.setdefault("token_type_ids", np.zeros_like(placed["input_ids"]))
        elif "token_type_ids" in placed:
            raise UnsupportedError(
                "The graph takes no token_type_ids, which this model needs for pairs. "
                "Use optimization=eager."
            )
        for name, shape in self._shapes.items():
            check_shape(name, placed[name].shape, shape)
        return placed

    def forward(self, inputs: dict[str, Any]) -> np.ndarray:
        return self.request({name: inputs[name] for name in self._shapes}).copy()
