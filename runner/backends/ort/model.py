"""What the two ONNX Runtime back ends share: the provider, its options and the checks."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import onnxruntime

from runner.backends.harness import Harness
from runner.backends.loaded import LoadedModel
from runner.errors import JobError, UnsupportedError
from runner.system import profiling

FILE = "model.onnx"


class OrtModel(LoadedModel):
    sessions: list[Any]
    spin_us = 0  # how long its threads stay awake for the next call

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self.device, self.channel = harness.device, harness.channel
        kind, _, index = self.device.name.partition(":")
        self.location = kind, int(index or 0)
        if not harness.is_draft:
            self.channel.profiler = self._profile
        onnxruntime.disable_telemetry_events()
        if self.job.hardware.device_map and self.device.is_cuda:
            raise UnsupportedError("ONNX Runtime uses one GPU. Set hardware.device_index instead.")
        self.provider = "CUDAExecutionProvider" if self.device.is_cuda else "CPUExecutionProvider"
        self.check_provider(onnxruntime.get_available_providers())
        if self.device.is_cuda and harness.exported:  # in a job, torch has loaded CUDA and cuDNN
            onnxruntime.preload_dlls()
        # ONNX Runtime ignores torch's setting and OMP_NUM_THREADS.
        self.options = onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = self.device.threads
        self.options.inter_op_num_threads = 1
        # Between calls, its threads would spin on the cores that other work needs.
        spinning = "session.force_spinning_stop", "1"
        if self.spin_us:
            spinning = "session.intra_op.spin_duration_us", str(self.spin_us)
        self.options.add_session_config_entry(*spinning)
        self.options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self.device.rest_torch()

    def open(self, path: Path) -> Any:
        self.check_precision([path])
        self.channel.stage("loading the model")
        with self.harness.timed("load_s"):
            providers = [(self.provider, self.provider_options)]
            self.sessions = [onnxruntime.InferenceSession(path, self.options, providers)]
        self.check_sessions()
        return self.sessions[0]

    @property
    def provider_options(self) -> dict[str, Any]:
        if not self.device.is_cuda:
            return {}
        # TF32 is on unless it is switched off.
        tf32 = int(self.job.precision.format == "tf32")
        options = {"device_id": self.location[1], "use_tf32": tf32}
        return options | ({"gpu_mem_limit": self.device.limit} if self.device.limit else {})

    def check_provider(self, obtained: Sequence[str]) -> None:
        """With no usable GPU, ONNX Runtime falls back to the CPU without an error."""
        if self.provider not in obtained:
            raise UnsupportedError(
                f"ONNX Runtime gave {obtained[-1]}, not {self.provider}. Install onnxruntime-gpu "
                "for this CUDA version in place of onnxruntime, or use hardware=cpu."
            )

    def ready_made(self, file: str) -> Path:
        if self.harness.exported:
            return self.checkpoint.fetch(file)
        from runner.backends.ort import graph

        self.harness.stop_if_dry_run()
        path = self.checkpoint.find(file)
        if not path:
            raise JobError(f"Cannot find {file} in '{self.checkpoint.name}'. Check model.file.")
        for name in graph.inspect([path]).data_files:
            self.checkpoint.fetch(str(PurePosixPath(file).parent / name))
        return path

    def check_precision(self, paths: Sequence[Path]) -> None:
        if self.harness.exported:
            return
        from runner.backends.ort import graph

        self.contents, requested = graph.inspect(paths), self.job.precision.format
        stored = self.contents.format
        if requested == "int8" and stored != requested and not self.job.model.file:
            raise JobError("int8 converted no layer of this model. Use fp32.")
        if stored != requested.replace("tf32", "fp32"):
            raise UnsupportedError(
                f"The file holds {stored} weights, so it cannot run as {requested}. "
                "Match precision and model.file."
            )
        if stored == "fp16" and not self.device.is_cuda:
            self.harness.warn(
                "On the CPU, ONNX Runtime computes most of fp16 in FP32, so it is emulated."
            )
        weights_bytes = sum(self.contents.bytes_by_dtype.values())
        metrics = self.harness.measurement.metrics
        metrics["weights_bytes"] = weights_bytes
        if count := self.contents.parameters[1]:
            metrics["bits_per_weight"] = 8 * weights_bytes / count
        if self.contents.quantized_layers:
            self.harness.record_quantized(*self.contents.parameters)

    def check_sessions(self) -> None:
        for session in self.sessions:
            session.disable_fallback()
            self.check_provider(session.get_providers())
            # Single nodes fall back too, where the provider has no kernel for them.
            for subgraph in session.get_provider_graph_assignment_info():
                kinds = (node.op_type for node in subgraph.get_nodes())
                heavy = [kind for kind in kinds if "MatMul" in kind or "GroupQuery" in kind]
                if heavy and subgraph.ep_name != self.provider:
                    raise UnsupportedError(
                        f"{heavy[0]} would run on {subgraph.ep_name}. Use fp16, or hardware=cpu."
                    )

    def _profile(self, calls: Callable[[], None], folder: Path) -> None:
        """Reopens the sessions with profiling on, and makes a warm-up pass and a profiled one."""
        self.options.enable_profiling = True
        for number, session in enumerate(self.sessions):
            # Sessions that start within a second would write to one file.
            name = f"onnx-{self.channel.side}-{number}"
            self.options.profile_file_prefix = str(self.channel.scratch / name)
            # This opens the session again, in place, with the options as they are now.
            session.set_providers([(self.provider, self.provider_options)])
        calls()
        calls()
        profiling.save_onnx([Path(session.end_profiling()) for session in self.sessions], folder)

    def observe(self) -> dict[str, Any]:
        session = self.sessions[0]
        provider = session.get_providers()[0]
        options = session.get_provider_options()[provider]
        observed = {
            "provider": provider,
            "device": f"cuda:{options['device_id']}" if "CUDA" in provider else "cpu",
            "threads": session.get_session_options().intra_op_num_threads,
            "dtype": self.contents.dtype,
            "bytes_by_dtype": self.contents.bytes_by_dtype,
            "quantized_layers": self.contents.quantized_layers,
            "fused_attention_layers": self.contents.fused_attention_layers,
            "attention": "onnx fused" if self.contents.fused_attention_layers else "onnx",
        }
        if self.contents.quantized_layers:
            observed["quantization"] = self.contents.format
        if "use_tf32" in options:
            observed["tf32"] = options["use_tf32"] == "1"
        return observed
