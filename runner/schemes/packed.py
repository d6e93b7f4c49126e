"""precision.recipe=tinygemm and scaled_mm: int4 and FP8 on the PyTorch kernels of those names."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from runner.backends.base import Harness, Setting, Target
from runner.backends.scheme import COMPILE, EAGER, Formats, TorchScheme


@dataclass(frozen=True)
class PackedScheme(TorchScheme):
    def cannot_convert(self, harness: Harness) -> str | None:
        from runner.backends.pytorch import packed

        return packed.cannot_run(harness)

    def convert(self, model: Any, harness: Harness) -> None:
        from runner.backends.pytorch import packed

        packed.convert(model, self.format)

    def quantized_layers(self, model: Any) -> list[Any]:
        from runner.backends.pytorch import linear, packed

        return [m for m in model.modules() if isinstance(m, packed.Packed | linear.Int8)]


@dataclass(frozen=True)
class TinyGemm(PackedScheme):
    block_size: Literal[32, 64, 128, 256] | None = None

    formats: ClassVar[Formats] = {EAGER: ("int4",), COMPILE: ("int4",)}

    def cannot_convert(self, harness: Harness) -> str | None:
        if harness.job.precision.compute_dtype not in (None, "bf16"):
            return "PyTorch's int4 kernel computes in bf16. Unset precision.compute_dtype."
        return super().cannot_convert(harness)

    def candidates(self, target: Target) -> list[Setting]:
        # The kernel is made for few rows, and in eager mode a GPU waits for Python.
        is_fast = self.engine == COMPILE and target.is_cuda and target.mode == "generate"
        return [self.setting("int4", -2)] if is_fast else []

    def convert(self, model: Any, harness: Harness) -> None:
        from runner.backends.pytorch import packed

        packed.convert(model, self.format, self.block_size or 32)

    def observe(self, model: Any) -> dict[str, Any]:
        return super().observe(model) | {"quantized_compute_dtype": "bfloat16"}


@dataclass(frozen=True)
class ScaledMm(PackedScheme):
    formats: ClassVar[Formats] = {EAGER: ("fp8",), COMPILE: ("fp8",)}

    def candidates(self, target: Target) -> list[Setting]:
        # In eager mode, rounding the activations takes several kernels for each layer.
        return [self.setting("fp8", -3)] if self.engine == COMPILE and target.is_cuda else []
