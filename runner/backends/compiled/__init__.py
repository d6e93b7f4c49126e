"""optimization=compile: a transformers model, run as compiled code."""

import os
import shutil
from dataclasses import dataclass
from typing import Any

from runner.backends import scheme
from runner.backends.harness import Harness
from runner.backends.interface import Setting, Target, Tried
from runner.backends.loaded import LoadedModel
from runner.backends.pytorch import PyTorchBackend
from runner.backends.speculation import LOOKUP
from runner.errors import UnsupportedError
from runner.job import Job, Mode
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Task

_MAX_FORWARD_GAIN = 1.8


@dataclass(frozen=True)
class Compiled(PyTorchBackend):
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8")

    def engine(self, mode: Mode) -> str:
        return scheme.COMPILE

    def check(self, job: Job) -> None:
        super().check(job)
        check_compiler()

    def runs(self, task: Task) -> bool:
        return not isinstance(task, GenerativeTask) or super().runs(task)

    def load(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.compiled.model import CompiledModel
        from runner.backends.compiled.row import CompiledRow

        return (CompiledRow if self.decodes_one_row(harness) else CompiledModel)(harness, head)

    def candidates(self, target: Target) -> list[Setting]:
        if _decodes_on_cpu(target):  # that step sums in FP32, so no dtype is emulated
            return [Setting("bf16"), Setting("fp32")]
        precisions = ("bf16", "fp16", "tf32", "fp32") if target.is_cuda else ("bf16", "fp32")
        return target.settings(*precisions)

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        # Each kernel needs its own compile, which pays off only for the CPU's decode step.
        kernels = {"attention": ["math"]} if _decodes_on_cpu(target) else {}
        return kernels | self.draft_axis(target, LOOKUP)

    def outclassed(self, job: Job, target: Target, tried: list[Tried], leader: Tried) -> str | None:
        eager = [
            speedup
            for other, speedup in tried
            if other.optimization.is_default and other.precision == job.precision
        ]
        is_leading = isinstance(leader.job.optimization, Compiled)
        if target.mode == "forward" and eager and _MAX_FORWARD_GAIN * eager[0] < leader.speedup:
            return "a compile would have to nearly double its speed"
        if target.mode == "forward" and not (eager or is_leading or target.is_cuda):
            return "eager mode has not shown that this precision is worth a compile"
        is_memory_bound = _decodes_on_cpu(target) and job.get("workload.batch_size") == 1
        if _decodes_on_cpu(target) and not is_memory_bound:
            if job.precision.quantized:
                return "for more than one row, it turns the weights into floats at every step"
            if job.precision.format in target.emulated:
                return f"for more than one row, this device only emulates {job.precision.format}"
        if is_memory_bound and is_leading:
            return "it reads more bytes a token than the leader"
        return None

    def setup_cost(self, target: Target) -> float:
        # The decode step is unrolled into C++, layer by layer.
        cost = max(10, 1.2 * target.layers) if _decodes_on_cpu(target) else 10
        return 2 * cost if self.attention == "math" else cost


def check_compiler() -> None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise UnsupportedError("Compiling needs a C++ compiler. Install g++, or set CXX.")


def _decodes_on_cpu(target: Target) -> bool:
    return target.mode == "generate" and not target.is_cuda
