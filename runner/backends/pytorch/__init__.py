"""optimization=eager: a transformers model, run by PyTorch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.backends import scheme
from runner.backends.interface import TRANSFORMERS_SETTINGS, Setting, Target
from runner.backends.loaded import LoadedModel
from runner.backends.speculation import LOOKUP, SpeculatingBackend
from runner.errors import UnsupportedError
from runner.job import Job, Mode

if TYPE_CHECKING:
    from runner.backends.harness import Harness


@dataclass(frozen=True)
class PyTorchBackend(SpeculatingBackend):
    modes = ("forward", "generate", "train")
    is_pytorch = True

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return TRANSFORMERS_SETTINGS

    def check(self, job: Job) -> None:
        super().check(job)
        if job.model.file:
            raise UnsupportedError("model.file is an ONNX file. Use optimization=onnx.")


@dataclass(frozen=True)
class Eager(PyTorchBackend):
    media = ("image", "audio", "image_chat")
    tuning_order = 40

    def engine(self, mode: Mode) -> str:
        return scheme.EAGER

    def load(self, harness: "Harness", head: str) -> LoadedModel:
        from runner.backends.pytorch.model import EagerModel
        from runner.backends.pytorch.row import EagerRow
        from runner.backends.pytorch.whisper import EagerWhisper

        if self.decodes_one_row(harness):
            return EagerRow(harness, head)
        return (EagerWhisper if head == "SpeechSeq2Seq" else EagerModel)(harness, head)

    def candidates(self, target: Target) -> list[Setting]:
        if target.is_cuda:
            return target.settings("bf16", "fp16", "tf32", "fp32")
        return target.settings("fp32", "bf16", "fp16")

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        kernels = ["flash", "efficient", "cudnn"] if target.is_cuda else []
        return {"attention": [*kernels, "eager"]} | self.draft_axis(target, LOOKUP)

    def setup_cost(self, target: Target) -> float:
        return 1
