"""optimization=eager: a transformers model, run by PyTorch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.backends.interface import TRANSFORMERS_SETTINGS, Backend, Setting, Target
from runner.backends.loaded import LoadedModel

if TYPE_CHECKING:
    from runner.backends.harness import Harness


@dataclass(frozen=True)
class Eager(Backend):
    modes = ("forward", "generate", "train")
    media = ("image", "audio", "image_chat")
    is_pytorch = True
    tuning_order = 40

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return TRANSFORMERS_SETTINGS

    def load(self, harness: "Harness", head: str) -> LoadedModel:
        from runner.backends.pytorch.model import EagerModel
        from runner.backends.pytorch.whisper import EagerWhisper

        return (EagerWhisper if head == "SpeechSeq2Seq" else EagerModel)(harness, head)

    def candidates(self, target: Target) -> list[Setting]:
        floats = ("bf16", "fp16", "tf32", "fp32") if target.is_cuda else ("fp32", "bf16", "fp16")
        recipe = "bitsandbytes" if target.is_cuda else "weight_only"
        int8 = [Setting("int8", recipe, Setting.SAVES_MEMORY)] if target.mode == "generate" else []
        return [*target.settings(*floats), *int8, Setting("nf4", skip_reason=Setting.SAVES_MEMORY)]

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        kernels = ["flash", "efficient", "cudnn"] if target.is_cuda else []
        return {"attention": [*kernels, "eager"]}

    def setup_cost(self, target: Target) -> float:
        return 1
