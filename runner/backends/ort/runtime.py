"""optimization=onnx: a forward pass, from a file or our export, and causal generation."""

from dataclasses import dataclass

from runner.backends.harness import Harness
from runner.backends.interface import Backend, LoadedModel, Setting, Target
from runner.errors import UnsupportedError
from runner.job import Job


@dataclass(frozen=True)
class Onnx(Backend):
    modes = ("forward", "generate")
    precisions = (*Backend.precisions, "int4")
    media = ("image",)

    def load(self, harness: Harness, head: str) -> LoadedModel:
        generates = harness.job.workload.mode == "generate"
        if head == "CausalLM" and generates:
            from runner.backends.ort.decoder.model import OnnxDecoder

            return OnnxDecoder(harness)
        if generates:
            raise UnsupportedError(
                "optimization=onnx generates with causal models only. "
                "Use optimization=ctranslate2, compile or optimum."
            )
        if head in ("CausalLM", "Seq2SeqLM"):
            raise UnsupportedError(
                "optimization=onnx runs a decoder only to generate. Use optimization=eager."
            )
        from runner.backends.ort.encoder import OnnxEncoder

        return OnnxEncoder(harness, head)

    def has_blocks(self, job: Job) -> bool:
        return job.workload.mode == "generate" and job.precision.quantized

    def candidates(self, target: Target) -> list[Setting]:
        weight_only = Setting("int8", "weight_only", Setting.SAVES_MEMORY)
        if target.mode == "generate":
            if target.is_cuda:
                return [Setting("fp16"), *(Setting(n, "weight_only") for n in ("int8", "int4"))]
            # Larger blocks are faster, and smaller ones keep more of the answers.
            int8 = [Setting("int8", "smooth", block_size=size) for size in (64, 32)]
            return [*int8, Setting("int4", "smooth", block_size=32), Setting("fp32")]
        if target.is_cuda:
            return [*target.settings("fp16", "tf32", "fp32"), weight_only]
        other = Setting("int8", "static" if target.medium else "dynamic")
        return [Setting("int8", "smooth"), Setting("fp32"), other, weight_only]
