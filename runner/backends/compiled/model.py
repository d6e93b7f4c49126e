"""Compiles a loaded model before the timing, and reads back what was compiled."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from runner.backends.compiled import compilation
from runner.backends.harness import Harness
from runner.backends.pytorch import attention
from runner.backends.pytorch.model import EagerModel
from runner.backends.scheme import COMPILE
from runner.errors import JobError


class CompiledModel(EagerModel):
    engine = COMPILE
    _graphs_when_primed: int | None = None
    _may_profile = False

    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness, head)
        # A model's own code may change while its config stays the same.
        identity = None if self.job.model.trust_remote_code else self._identity()
        self.compilation = compilation.Compilation(
            self.model, self.job.optimization.attention, identity, self.job.workload.mode == "train"
        )

    def _identity(self) -> Any:
        config = {k: v for k, v in self.model.config.to_dict().items() if k != "_name_or_path"}
        scheme = self.scheme.identity if self.scheme else None
        return [type(self.model).__name__, self.model.config._attn_implementation, config, scheme]

    @contextlib.contextmanager
    def arithmetic(self) -> Iterator[None]:
        with compilation.settings(), super().arithmetic():
            yield

    @contextlib.contextmanager
    def watch_kernels(self) -> Iterator[None]:
        """Profiles an untimed call after the compile, since a patched function would be traced."""
        if not self._may_profile:
            yield
            return
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            yield
        self._record_kernels(attention.named_in(event.name for event in profile.function_events))

    def _record_kernels(self, seen: set[str]) -> None:
        # The math kernel is compiled into plain operators.
        is_math = not seen and self.model.config._attn_implementation == "sdpa"
        self.kernels = {"math"} if is_math else seen

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:
        compile_s, calls = 0.0, list(calls)
        for call in calls:
            self.harness.channel.progress("compiling")
            before, start = self.compilation.graphs, time.perf_counter()
            call()
            self.device.synchronize()
            if self.compilation.graphs > before:
                compile_s += time.perf_counter() - start
        self.harness.measurement.metrics["compile_s"] = compile_s
        if (decoder := self.compilation.decoder) and self.compilation.loop == "runner":
            in_libraries = (library.kernels for library in decoder.libraries.values())
            self._record_kernels(decoder.kernels.union(*in_libraries))
        elif self.job.workload.mode == "train":  # one more step would change the weights
            self._may_profile = self.job.timing.warmup != 0
        elif calls and self.kernels is None:
            self._may_profile = True
            calls[-1]()
        self._graphs_when_primed = self.compilation.graphs

    def observe(self) -> dict[str, Any]:
        graphs = self.compilation.graphs
        if self._graphs_when_primed is not None:
            if not graphs:
                raise JobError(
                    "Nothing was compiled. Unset TORCHDYNAMO_DISABLE; to generate, ask for at "
                    "least 2 new tokens."
                )
            if graphs > self._graphs_when_primed:
                self.harness.warn(
                    "A graph was compiled after the set-up, so the times may include that."
                )
        observed = super().observe() | {"compiled_graphs": graphs}
        if loop := self.compilation.loop:
            observed["decode_loop"] = loop
        if loop and self.device.is_cuda:
            skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
            observed["cuda_graphs"] = loop == "runner" and not skips
            if not observed["cuda_graphs"]:
                self.harness.warn("The decode step ran without CUDA graphs.")
        return observed
