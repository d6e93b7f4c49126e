"""A worker's device, and the steps of a measurement on it. It needs no model."""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from runner import machine
from runner.bench import Bench
from runner.channel import Channel
from runner.device import open_device
from runner.errors import Planned
from runner.job import Job
from runner.result import Measurement

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Rig(ABC):
    def __init__(self, job: Job, channel: Channel) -> None:
        self.job, self.channel = job, channel
        self.found = Measurement()
        self.device = open_device(job.hardware, workers := job.workload.worker_count)
        if job.workload.mode == "train" and not job.hardware.memory_limit:
            self.device.stay_within_free_memory()
        channel.send(environment=self.device.environment())
        self.device.use_tf32(job.precision.format == "tf32")
        threads, cores = torch.get_num_threads(), machine.usable_cores()
        if workers * threads > cores:
            self.warn(
                f"Workers times threads is {workers} x {threads}, more than the {cores} cores. "
                "Lower hardware.threads or workload.workers."
            )

    @abstractmethod
    def observe(self) -> dict[str, Any]:
        """What ran, read back after it has run."""

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:  # noqa: B027
        """A back end that compiles makes these calls, one for each shape, before any is timed."""

    def peaks(self) -> dict[str, float]:
        return self.device.peaks()

    def warn(self, text: str) -> None:
        if text not in self.found.warnings:
            self.found.warnings.append(text)

    def warn_if_emulated(self, dtype: torch.dtype) -> None:
        if self.device.emulates(dtype):
            self.warn(f"This device has no {dtype_name(dtype)} arithmetic, so it is emulated.")

    def stop_if_dry_run(self) -> None:
        """Call it when all that needs no weights has been checked."""
        if self.job.dry_run:
            raise Planned

    @contextlib.contextmanager
    def timed(self, metric: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.device.synchronize()
        self.found.metrics[metric] = time.perf_counter() - start

    def measure(
        self, bench: Bench, batches: Sequence[Any], shapes: Sequence[Any] | None = None
    ) -> Measurement:
        """Compiles for `shapes`, a batch of each shape; warms up; and times the batches."""
        with self.channel.turn():
            self.prime(functools.partial(bench.call, batch) for batch in shapes or batches)
        bench.warm_up(batches, after_first=self._start_running)
        return self.finish(bench.run(batches))

    def _start_running(self) -> None:
        """Parts the memory of loading, and of a first call's set-up, from that of running."""
        self.found.metrics |= {f"load_{name}": value for name, value in self.peaks().items()}
        self.device.reset_peaks()

    def finish(self, samples: dict[str, list[float]]) -> Measurement:
        """What this process found, with the peaks up to now."""
        self.found.metrics |= self.peaks()
        self.found.samples = {name: [values] for name, values in samples.items()}
        self.found.observed |= self.observe()
        return self.found
