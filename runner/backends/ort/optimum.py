"""optimization=optimum: Optimum's ONNX Runtime classes, in an environment of their own."""

from dataclasses import dataclass
from importlib.util import find_spec

from runner.backends.harness import Harness
from runner.backends.interface import TRANSFORMERS_SETTINGS, Backend, Target, Tried
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.job import Job
from runner.models import published
from runner.models.files import Files


@dataclass(frozen=True)
class Optimum(Backend):
    modes = ("forward", "generate")
    casts_at_load = False

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return TRANSFORMERS_SETTINGS

    def check(self, job: Job) -> None:
        if job.model.random_weights or job.model.config:
            raise UnsupportedError("Optimum exports a model as it was saved. Save the changed one.")
        if not (find_spec("optimum") and find_spec("optimum.onnxruntime")):
            raise UnsupportedError(
                "Optimum is not installed, since it needs transformers 4. Run 'make optimum' to "
                "build a second environment, or install runner with its optimum extra."
            )
        super().check(job)
        if job.precision.format not in ("fp32", "tf32") and not job.model.file:
            raise UnsupportedError(
                "Optimum exports FP32 here. For another precision, set a ready-made model.file, "
                "or use optimization=onnx."
            )

    def check_files(self, job: Job, files: Files) -> None:
        if published.is_published(files) and not job.model.file:
            raise UnsupportedError("Optimum exports a float checkpoint. Use optimization=onnx.")

    def load(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.ort.optimum_model import OptimumModel

        return OptimumModel(harness, head)

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        return ["torch", "optimum-onnx", "onnxruntime-gpu" if is_cuda else "onnxruntime"]

    def outclassed(self, job: Job, target: Target, tried: list[Tried], leader: Tried) -> str | None:
        has_alternative = any(not other.optimization.is_default for other, _ in tried)
        return "it seldom beats another export or the compiled model" if has_alternative else None

    def setup_cost(self, target: Target) -> float:
        return 12
