"""optimization=ctranslate2: causal and encoder-decoder models, and Whisper."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from runner.backends.ctranslate2 import search
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.interface import Backend, Setting, Target
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.job import DTYPE_NAMES, Job
from runner.system import cublas

if TYPE_CHECKING:
    from runner.models.files import Files


@dataclass(frozen=True)
class CTranslate2(Backend):
    modes = ("generate",)
    media = ("audio",)
    precisions = ("fp32", "fp16", "bf16", "int8")
    tuning_order = 30

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return search.SETTINGS

    def check_decoding(self, decoding: Decoding) -> None:
        super().check_decoding(decoding)
        search.check_beams(decoding)

    def check(self, job: Job) -> None:
        super().check(job)
        if job.model.file or (job.precision.format == "int8" and job.precision.recipe):
            raise UnsupportedError(
                "CTranslate2 converts and quantizes the PyTorch weights itself. "
                "Unset model.file and precision.recipe."
            )
        if not find_spec("ctranslate2"):
            raise UnsupportedError("CTranslate2 is missing. Run pip install ctranslate2.")

    def check_files(self, job: Job, files: "Files") -> None:
        from runner.backends.ctranslate2 import architectures

        kind, has_own_code = files.saved_config.get("model_type"), "auto_map" in files.saved_config
        if kind not in architectures.KNOWN and not has_own_code:
            raise UnsupportedError(
                f"CTranslate2 generates with no {kind} models. Use optimization=eager."
            )

    def load(self, harness: Harness, head: str) -> LoadedModel:
        import ctranslate2

        from runner.backends.ctranslate2.model import CTranslate2Model, location
        from runner.backends.ctranslate2.whisper import CTranslate2Whisper

        device, hardware, precision = harness.device, harness.job.hardware, harness.job.precision
        if device.is_cuda and (hardware.device_map or hardware.memory_limit):
            raise UnsupportedError(
                "CTranslate2 takes one GPU, with no limit. Unset device_map and memory_limit."
            )
        if device.is_cuda:
            cublas.load()
        dtype = precision.arithmetic(str(device.compute_dtype).removeprefix("torch."))
        compute_type = DTYPE_NAMES.get(dtype, dtype)
        if precision.quantized:
            compute_type = f"int8_{compute_type}"
        if compute_type not in ctranslate2.get_supported_compute_types(*location(harness)):
            raise UnsupportedError(
                f"CTranslate2 has no {compute_type} on {device.name}. Use fp32 or int8."
            )
        if not (folder := harness.exported):
            from runner.backends.ctranslate2 import converter  # imports torch

            folder = harness.export(converter.convert)
        kind = CTranslate2Whisper if harness.config.model_type == "whisper" else CTranslate2Model
        harness.channel.stage("loading the model")
        with harness.timed("load_s"):
            model = kind(harness, folder, compute_type)
        model.record_sizes()
        return model

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        return ["ctranslate2", cublas.PACKAGE] if is_cuda else ["ctranslate2"]

    def needs_vnni(self, harness: Harness) -> bool:
        return harness.job.precision.quantized

    def candidates(self, target: Target) -> list[Setting]:
        halves = ("bf16", "fp16") if target.is_cuda else ()
        return target.settings(*halves, "int8", "fp32")
