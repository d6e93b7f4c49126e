"""optimization=onnx: one forward pass, from a ready-made file or from our own export."""

from dataclasses import dataclass

from runner.backends.harness import Harness
from runner.backends.interface import Backend, LoadedModel, Setting, Target
from runner.errors import UnsupportedError


@dataclass(frozen=True)
class Onnx(Backend):
    modes = ("forward",)
    media = ("image",)

    def load(self, harness: Harness, head: str) -> LoadedModel:
        if head in ("CausalLM", "Seq2SeqLM"):
            raise UnsupportedError("optimization=onnx exports no decoder. Use optimization=eager.")
        from runner.backends.ort.encoder import OnnxEncoder

        return OnnxEncoder(harness, head)

    def candidates(self, target: Target) -> list[Setting]:
        weight_only = Setting("int8", "weight_only", Setting.SAVES_MEMORY)
        if target.is_cuda:
            return [*target.settings("fp16", "tf32", "fp32"), weight_only]
        other = Setting("int8", "static" if target.medium else "dynamic")
        return [Setting("int8", "smooth"), Setting("fp32"), other, weight_only]
