"""optimization=openvino: forward passes and causal generation, on the CPU."""

from dataclasses import dataclass
from importlib.util import find_spec

from runner.backends.harness import Harness
from runner.backends.interface import Backend, LoadedModel, Setting, Target
from runner.errors import UnsupportedError
from runner.job import Job
from runner.system import machine


@dataclass(frozen=True)
class OpenVino(Backend):
    modes = ("forward", "generate")
    precisions = ("fp32", "bf16", "int8", "int4")
    media = ("image",)

    def check(self, job: Job) -> None:
        super().check(job)
        if job.model.file:
            raise UnsupportedError(
                "OpenVINO converts the PyTorch weights itself. Unset model.file."
            )
        if not (find_spec("openvino") and find_spec("nncf")):
            raise UnsupportedError("OpenVINO is missing. Run pip install openvino nncf.")

    def load(self, harness: Harness, head: str) -> LoadedModel:
        generates = harness.job.workload.mode == "generate"
        if head == "CausalLM" and generates:
            from runner.backends.openvino.decoder.model import OpenVinoDecoder

            return OpenVinoDecoder(harness)
        if generates:
            raise UnsupportedError(
                "optimization=openvino generates with causal models only. "
                "Use optimization=ctranslate2, compile or optimum."
            )
        if head in ("CausalLM", "Seq2SeqLM"):
            raise UnsupportedError(
                "optimization=openvino runs a decoder only to generate. Use optimization=eager."
            )
        from runner.backends.openvino.encoder import OpenVinoEncoder

        return OpenVinoEncoder(harness, head)

    def has_blocks(self, job: Job) -> bool:
        return job.workload.mode == "generate" and job.precision.quantized

    def candidates(self, target: Target) -> list[Setting]:
        if target.is_cuda:
            return []
        has_bf16 = "bf16" not in target.emulated
        floats = [Setting("bf16")] * has_bf16 + [Setting("fp32")]
        if target.mode == "forward":
            return [Setting("int8", "static"), *floats]
        in_bf16 = [Setting("int8", "weight_only", block_size=64, compute_dtype="bf16")] * has_bf16
        has_vnni = any("vnni" in flag for flag in machine.instruction_sets())
        in_int8 = [Setting("int8", "smooth", block_size=64)] * has_vnni
        return [*in_bf16, *in_int8, Setting("int8", "weight_only", block_size=32), *floats]
