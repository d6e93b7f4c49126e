"""optimization=openvino: forward passes and causal generation, on the CPU."""

from dataclasses import dataclass
from importlib.util import find_spec

from runner.backends.converting import ConvertingBackend
from runner.backends.harness import Harness
from runner.backends.interface import Setting, Target
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.job import Job
from runner.system import machine


@dataclass(frozen=True)
class OpenVino(ConvertingBackend):
    precisions = ("fp32", "bf16", "int8", "int4")
    tuning_order = 20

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
        if target.is_cuda:
            return []
        has_bf16 = "bf16" not in target.emulated
        floats = [Setting("bf16")] * has_bf16 + [Setting("fp32")]
        if target.mode == "forward":
            return [Setting("int8", "static"), *floats]
        in_bf16 = [
            Setting("int8", "weight_only", keys={"block_size": 64, "compute_dtype": "bf16"})
        ] * has_bf16
        in_int8 = [Setting("int8", "smooth", keys={"block_size": 64})] * machine.has_vnni()
        return [
            *in_bf16,
            *in_int8,
            Setting("int8", "weight_only", keys={"block_size": 32}),
            *floats,
        ]
