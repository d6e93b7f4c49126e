"""optimization=onnx: a forward pass, from a file or our export, and causal generation."""

from dataclasses import dataclass
from typing import Any

from runner.backends import scheme
from runner.backends.converting import ConvertingBackend
from runner.backends.harness import Harness
from runner.backends.interface import Setting, Target
from runner.backends.loaded import LoadedModel
from runner.backends.speculation import LOOKUP, OWN_COPIES, SpeculatingBackend
from runner.errors import UnsupportedError
from runner.job import Job, Mode


@dataclass(frozen=True)
class Onnx(SpeculatingBackend, ConvertingBackend):
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8", "int4")
    tuning_order = 10

    def engine(self, mode: Mode) -> str:
        return scheme.ONNX_DECODER if mode == "generate" else scheme.ONNX_ENCODER

    def check(self, job: Job) -> None:
        super().check(job)
        if job.workload.mode == "generate" and job.model.file:
            raise UnsupportedError(
                "optimization=onnx builds a decoder's graph itself. Unset model.file, or use "
                "optimization=optimum."
            )
        if job.precision.format == "bf16" and not job.model.file:
            raise UnsupportedError("ONNX Runtime has no bf16 here. Use fp32, fp16 or int8.")

    def load_encoder(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.ort.encoder import OnnxEncoder, OnnxGpuEncoder

        if harness.device.is_cuda and not harness.exported:  # an export has no torch
            return OnnxGpuEncoder(harness, head)
        return OnnxEncoder(harness, head)

    def load_decoder(self, harness: Harness) -> LoadedModel:
        from runner.backends.ort.decoder.model import OnnxDecoder
        from runner.backends.ort.decoder.row import OnnxRow

        return OnnxRow(harness) if self.decodes_one_row(harness) else OnnxDecoder(harness)

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        return ["onnxruntime-gpu[cuda,cudnn]" if is_cuda else "onnxruntime"]

    def candidates(self, target: Target) -> list[Setting]:
        if not target.is_cuda:
            return [Setting("fp32")]
        if target.mode == "generate":  # its attention has no FP32 kernel on CUDA
            return [Setting("fp16")]
        return target.settings("fp16", "tf32", "fp32")

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        return self.draft_axis(target, LOOKUP, *OWN_COPIES)
