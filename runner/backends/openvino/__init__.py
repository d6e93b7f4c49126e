"""optimization=openvino: forward passes and causal generation, on the CPU."""

from dataclasses import dataclass
from importlib.util import find_spec

from runner.backends import scheme
from runner.backends.converting import ConvertingBackend
from runner.backends.harness import Harness
from runner.backends.interface import Setting, Target
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.job import Job, Mode


@dataclass(frozen=True)
class OpenVino(ConvertingBackend):
    precisions = ("fp32", "bf16", "int8", "int4")
    tuning_order = 20

    def engine(self, mode: Mode) -> str:
        return scheme.OPENVINO_DECODER if mode == "generate" else scheme.OPENVINO_ENCODER

    def suits(self, target: Target) -> bool:
        return super().suits(target) and not target.is_cuda

    def check(self, job: Job) -> None:
        super().check(job)
        if job.model.file:
            raise UnsupportedError(
                "OpenVINO converts the PyTorch weights itself. Unset model.file."
            )
        if not (find_spec("openvino") and find_spec("nncf")):
            raise UnsupportedError("OpenVINO is missing. Run pip install openvino nncf.")

    def load_encoder(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.openvino.encoder import OpenVinoEncoder

        return OpenVinoEncoder(harness, head)

    def load_decoder(self, harness: Harness) -> LoadedModel:
        from runner.backends.openvino.decoder.model import OpenVinoDecoder

        return OpenVinoDecoder(harness)

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        return ["openvino"]

    def candidates(self, target: Target) -> list[Setting]:
        if "bf16" in target.emulated:
            return [Setting("fp32")]
        return [Setting("bf16"), Setting("fp32")]
