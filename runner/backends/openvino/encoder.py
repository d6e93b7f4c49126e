"""A forward pass in OpenVINO."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.backends import converting, scheme_choice
from runner.backends.harness import Harness
from runner.backends.openvino.model import OpenVinoModel
from runner.backends.scheme import OPENVINO_ENCODER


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
        from runner.backends.openvino.export import export

        scheme_choice.choose(self.harness, OPENVINO_ENCODER)
        bf16 = self.job.precision.format == "bf16"
        return self.harness.export(export, bf16=bf16, **tracing.settings(self.harness, head))

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = converting.completed(inputs, self._shapes)
        converting.check_shapes(arrays, self._shapes)
        return arrays

    def forward(self, inputs: dict[str, Any]) -> np.ndarray:
        return self.request({name: inputs[name] for name in self._shapes}).copy()
