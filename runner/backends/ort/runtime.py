"""optimization=onnx: a forward pass, from a file or our export, and causal generation."""

from dataclasses import dataclass

from runner.backends.converting import ConvertingBackend
from runner.backends.harness import Harness
from runner.backends.interface import Backend, Setting, Target
from runner.backends.loaded import LoadedModel
from runner.job import Job


@dataclass(frozen=True)
class Onnx(ConvertingBackend):
    precisions = (*Backend.precisions, "int4")
    tuning_order = 10

    def load_encoder(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.ort.encoder import OnnxEncoder

        return OnnxEncoder(harness, head)

    def load_decoder(self, harness: Harness) -> LoadedModel:
        from runner.backends.ort.decoder.model import OnnxDecoder

        return OnnxDecoder(harness)

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        return ["onnxruntime-gpu[cuda,cudnn]" if is_cuda else "onnxruntime"]

    def candidates(self, target: Target) -> list[Setting]:
        weight_only = Setting("int8", "weight_only", Setting.SAVES_MEMORY)
        if target.mode == "generate":
            if target.is_cuda:
                return [Setting("fp16"), *(Setting(n, "weight_only") for n in ("int8", "int4"))]
            return [
                Setting("int8", "rotated"),
                # Each of these keeps more of the answers than the one before, and is slower.
                Setting("int8", "smooth", keys={"block_size": 64}),
                Setting("int8", "rotated", keys={"block_size": 32}),
                Setting("int8", "rotated", keys={"block_size": 32, "float_head": True}),
                Setting("fp32"),
                Setting("int4", "smooth", keys={"block_size": 32}),
            ]
        if target.is_cuda:
            return [*target.settings("fp16", "tf32", "fp32"), weight_only]
        other = Setting("int8", "static" if target.medium else "dynamic")
        return [Setting("int8", "smooth"), Setting("fp32"), other, weight_only]
