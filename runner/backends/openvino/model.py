"""What an encoder and a decoder share in OpenVINO: compiling, reading back and profiling."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from runner.backends.harness import Harness
from runner.backends.loaded import LoadedModel
from runner.backends.openvino import graph
from runner.backends.openvino.library import Request, ov
from runner.errors import JobError, UnsupportedError
from runner.system import profiling

_TYPES = {"fp32": "f32", "bf16": "bf16"}


class OpenVinoModel(LoadedModel):
    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        if harness.device.is_cuda:
            raise UnsupportedError("OpenVINO has no CUDA. Use hardware=cpu, or optimization=onnx.")
        precision = self.job.precision
        dtype = precision.arithmetic("fp32")
        self.compute_type = _TYPES.get(dtype, "")
        has_bf16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if self.compute_type not in ("f32", "bf16" if has_bf16 else "f32"):
            fix = "Unset precision.compute_dtype" if precision.quantized else "Use fp32 or int8"
            raise UnsupportedError(f"OpenVINO cannot compute in {dtype} on this CPU. {fix}.")
        harness.channel.profiler = self._profile
        harness.device.rest_torch()

    def open(self, folder: Path, **properties: Any) -> None:
        harness = self.harness
        properties["INFERENCE_PRECISION_HINT"] = self.compute_type
        properties["INFERENCE_NUM_THREADS"] = harness.device.threads
        harness.channel.stage("loading the model")
        with harness.timed("load_s"):
            self.request = Request(folder / graph.FILE, **properties)
        if not harness.exported:
            self._read_back(folder)

    def _read_back(self, folder: Path) -> None:
        harness = self.harness
        self.contents = graph.inspect(ov.Core().read_model(folder / graph.FILE))
        self._kernels = graph.kernels(self.request.compiled)
        metrics = harness.measurement.metrics
        metrics["weights_bytes"] = sum(self.contents.bytes_by_dtype.values())
        metrics["bits_per_weight"] = 8 * metrics["weights_bytes"] / self.contents.parameters[1]
        if self.job.precision.quantized:
            if not self._kernels["quantized_layers"]:
                name = self.job.precision.format
                raise JobError(f"{name} converted no layer of this model. Use fp32.")
            harness.record_quantized(*self.contents.parameters)
        if (threads := self.request.read("INFERENCE_NUM_THREADS")) != harness.device.threads:
            raise UnsupportedError(
                f"OpenVINO would use {threads} threads here, not {harness.device.threads}. "
                f"Set hardware.threads={threads}."
            )

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:
        """The first call of each shape makes its kernels, which can treble its time."""
        for call in calls:
            self.harness.channel.progress("making kernels")
            call()

    def observe(self) -> dict[str, Any]:
        observed = {
            "engine": "OpenVINO",
            "device": "".join(self.request.read("EXECUTION_DEVICES")).lower(),
            "threads": self.request.read("INFERENCE_NUM_THREADS"),
            "dtype": self.request.read("INFERENCE_PRECISION_HINT"),
            "bytes_by_dtype": self.contents.bytes_by_dtype,
            "attention": "openvino fused"
            if self._kernels["fused_attention_layers"]
            else "openvino",
        } | self._kernels
        if self._kernels["quantized_layers"]:
            observed["quantization"] = "int4" if "uint4" in self.contents.bytes_by_dtype else "int8"
        return observed

    def _profile(self, calls: Callable[[], None], folder: Path) -> None:
        """Compiles again with counters, and makes a warm-up pass and a profiled one."""
        self.request.compile(PERF_COUNT=True)
        calls()
        warm_up_us, warm_up_calls = self.request.times_us(), self.request.calls
        calls()
        times = {
            node: max(0, us - warm_up_us[node]) for node, us in self.request.times_us().items()
        }
        profiling.save_totals(times, self.request.calls - warm_up_calls, folder)
