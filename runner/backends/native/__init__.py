"""optimization=native: causal generation in our own C++ kernels, on an x86 CPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.backends import rules, scheme, stepping
from runner.backends.candidates import Tried
from runner.backends.decoder import check_model_type
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.interface import Target
from runner.backends.loaded import LoadedModel
from runner.backends.native import library
from runner.backends.speculation import LOOKUP, OWN_COPIES, SpeculatingBackend
from runner.errors import UnsupportedError
from runner.job import Job, Mode

if TYPE_CHECKING:
    from runner.models.files import Files


@dataclass(frozen=True)
class Native(SpeculatingBackend):
    modes = ("generate",)
    precisions = ("fp32", "int10", "int8", "int4")
    casts_at_load = False
    tuning_order = 5

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return rules.SETTINGS

    def engine(self, mode: Mode) -> str:
        return scheme.NATIVE_DECODER

    def suits(self, target: Target) -> bool:
        return super().suits(target) and not target.is_cuda

    def check(self, job: Job) -> None:
        from runner.backends.native import compiler

        super().check(job)
        if job.model.file:
            raise UnsupportedError(
                "optimization=native converts the PyTorch weights itself. Unset model.file."
            )
        if job.precision.arithmetic("fp32") != "fp32":
            raise UnsupportedError(
                "optimization=native computes in FP32 between its products. "
                "Unset precision.compute_dtype."
            )
        library.best_build()
        compiler.program()

    def check_files(self, job: Job, files: "Files") -> None:
        check_model_type(files.saved_config, self.name)

    def check_decoding(self, decoding: Decoding) -> None:
        stepping.check_no_beams(self.name, decoding)
        super().check_decoding(decoding)

    def load(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.native.model import NativeDecoder, NativeRow

        return NativeRow(harness) if self.decodes_one_row(harness) else NativeDecoder(harness)

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        return []

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        return self.draft_axis(target, LOOKUP, *OWN_COPIES)

    def outclassed(self, job: Job, target: Target, tried: list[Tried], leader: Tried) -> str | None:
        is_narrower = leader.job.precision.format in ("int8", "int4")
        is_own = leader.job.optimization.name == self.name
        if job.precision.format == "int10" and is_own and is_narrower:
            return "fewer bits keep enough of the answers, and are faster"
        return None
