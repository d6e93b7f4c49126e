"""Imports OpenVINO with its telemetry off. Take it, and NNCF, only from here."""

import sys
from collections import Counter
from typing import Any

import numpy as np

# OpenVINO reports its own import, and has no variable against that. Without this package, it and
# NNCF use stubs.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
import openvino.opset15 as ops  # noqa: E402

__all__ = ["DTYPES", "Request", "import_nncf", "ops", "ov"]

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_IDLE = ("Constant", "Parameter", "Result")
# Left alone, it computes in bf16 where the CPU can, keeps the cache in int8, quantizes the
# activations of int8 layers, and pins the threads of every worker to the same cores.
_PLAIN = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "ENABLE_CPU_PINNING": False,
}


class Request:
    """A compiled graph, ready to call. All is in FP32, but for what `properties` ask."""

    def __init__(self, graph: Any, **properties: Any) -> None:
        self._graph, self._properties = graph, _PLAIN | properties
        self.compile()

    def compile(self, **more: Any) -> None:
        self.compiled = ov.Core().compile_model(self._graph, "CPU", self._properties | more)
        self._request, self.calls = self.compiled.create_infer_request(), 0

    def __call__(self, feed: Any) -> np.ndarray:
        """The next call overwrites what it returns."""
        self.calls += 1
        return self._request.infer(feed, share_inputs=True, share_outputs=True)[0]

    def reset_state(self) -> None:
        self._request.reset_state()

    def read(self, name: str) -> Any:
        value = self.compiled.get_property(name)
        return DTYPES[value.get_type_name()] if isinstance(value, ov.Type) else value

    def times_us(self) -> Counter[tuple[str, str]]:
        """By each node's name and type, over all calls. It needs PERF_COUNT, which keeps means."""
        times: Counter[tuple[str, str]] = Counter()
        for node in self._request.profiling_info:
            mean_us = round(node.real_time.total_seconds() * 1e6)
            if node.node_type not in _IDLE and node.exec_type != "undef":  # or fused away
                times[node.node_name, node.node_type] += mean_us * self.calls
        return times


def import_nncf() -> Any:
    """It takes seconds, and only calibration needs it."""
    import nncf

    return nncf
