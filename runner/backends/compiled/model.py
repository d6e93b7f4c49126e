"""Compiles a loaded model before the timing, and reads back what was compiled."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch._inductor.config

from runner.backends.compiled import aot, compilation, decoding
from runner.backends.compiled.step import State
from runner.backends.harness import Harness
from runner.backends.pytorch import attention
from runner.backends.pytorch.model import EagerModel
from runner.backends.scheme import COMPILE
from runner.errors import JobError
from runner.job import Hardware, Job
from runner.models import padding
from runner.result import Measurement
from runner.tasks.encoding import EncoderTask

if TYPE_CHECKING:
    from runner.channel import Channel

_STATE = "state.pt"


class CompiledModel(EagerModel):
    _graphs_when_primed: int | None = None
    _may_profile = False

    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness, head, COMPILE)
        # A model's own code may change while its config stays the same.
        identity = None if self.job.model.trust_remote_code else self._identity()
        # An export has no means to start a worker.
        origin = aot.Origin(
            self.job.model.name, identity, None if harness.exported else self._build
        )
        self.records_shapes = self.device.is_cuda and not self.is_sharded and self._has_few_shapes()
        if self.records_shapes:  # Inductor would warn of the ninth shape
            torch._inductor.config.triton.cudagraph_dynamic_shape_warn_limit = None
        self.compilation = compilation.Compilation(
            self.model,
            self.job.optimization.attention,
            origin,
            trains=self.job.workload.mode == "train",
            records_shapes=self.records_shapes,
        )

    def _has_few_shapes(self) -> bool:
        """Whether it runs forward passes on inputs of one size, or on texts that may be padded."""
        task = self.harness.task
        may_pad = isinstance(task, EncoderTask) and not padding.reads_padding(self.config)
        return self.job.workload.mode == "forward" and (may_pad or task.has_fixed_shape)

    def _build(self, state: State, options: dict[str, Any], folder: Path) -> None:
        """Compiles in another process: the compiler leaves 15 MB a layer in the heap for good."""
        from runner.execution import workers

        torch.save(vars(state), folder / _STATE)
        workers.call_from_worker(
            self.job,
            self.harness.channel,
            _build_step,
            folder=str(folder),
            options=options,
            head=self.head,
            threads=torch.get_num_threads(),
            positions=self.checkpoint.positions,
        )
        (folder / _STATE).unlink()
        if not any(folder.iterdir()):
            raise aot.UntraceableError

    def _identity(self) -> Any:
        config = {k: v for k, v in self.model.config.to_dict().items() if k != "_name_or_path"}
        scheme = self.scheme.identity if self.scheme else None
        return [type(self.model).__name__, self.model.config._attn_implementation, config, scheme]

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """With a symbolic height and width, CvT fails to compile, and Donut's Swin never ends."""
        placed = super().place(inputs)
        for tensor in placed.values():
            if self.harness.task.has_fixed_shape:
                torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim)))
        return placed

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
        with (
            # The replay of a CUDA graph would show no operator.
            torch._inductor.config.patch({"triton.force_cudagraphs_warmup": True}),
            torch.autograd.profiler.profile(use_kineto=False) as profile,
        ):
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
        if self.records_shapes:  # a shape's first call only warms it up, and the second records it
            start = time.perf_counter()
            for call in calls:
                self.harness.channel.progress("recording CUDA graphs")
                call()
            self.device.synchronize()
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
        if self.device.is_cuda and (loop or self.job.workload.mode == "forward"):
            skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
            observed["cuda_graphs"] = (loop == "runner" or self.records_shapes) and not skips
            if not observed["cuda_graphs"]:
                work = "decode step" if loop else "forward pass"
                self.harness.warn(f"The {work} ran without CUDA graphs.")
        return observed


def _build_step(
    job: Job,
    channel: "Channel",
    folder: str,
    options: dict[str, Any],
    head: str,
    threads: int,
    positions: int | None,
) -> Measurement:
    """Loads the job's model again, and compiles its step. An untraceable one leaves no library."""
    hardware = Hardware(device="cpu", threads=threads)
    harness = Harness(dataclasses.replace(job, hardware=hardware), channel)
    harness.checkpoint.need_positions(positions or 0, "The texts")
    harness.merge_adapter()
    model = EagerModel(harness, head, COMPILE).model
    state = State(**torch.load(Path(folder, _STATE)))
    channel.stage("compiling")
    with (
        contextlib.suppress(aot.UntraceableError),
        torch.inference_mode(),
        compilation.settings(),
        attention.only(job.optimization.attention),
    ):
        aot.build(decoding.cpu_step(model, state), state, options, Path(folder))
    return Measurement()
