"""A worker's device, and the steps of a measurement on it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from runner.errors import Planned
from runner.job import Hardware, Job
from runner.result import Measurement
from runner.system import machine

if TYPE_CHECKING:
    from runner.bench import Bench
    from runner.channel import Channel
    from runner.system.device import Device


class DeviceHarness:
    """Needs no model."""

    def __init__(self, job: Job, channel: Channel) -> None:
        self.job, self.channel, self.measurement = job, channel, Measurement()
        self.device, count = self._open_device(), job.workload.worker_count
        if job.workload.mode == "train" and not job.hardware.memory_limit:
            self.device.stay_within_free_memory()
        channel.send(environment=self.device.environment())
        self.warn(*self.device.warnings)
        self.device.use_tf32(job.precision.format == "tf32")
        if count * self.device.threads > (cores := machine.usable_cores()):
            self.warn(
                f"Workers times threads is {count} x {self.device.threads}, more than the {cores} "
                "cores. Lower hardware.threads or workload.workers."
            )

    def _open_device(self) -> Device:
        from runner.system.device import open_device  # imports torch, which the parent must not

        return open_device(self._own_hardware(), self.job.workload.worker_count)

    def _own_hardware(self) -> Hardware:
        return self.job.hardware

    def warn(self, *warnings: str) -> None:
        self.measurement.warn(*warnings)

    def warn_if_emulated(self, dtype: Any) -> None:
        if self.device.emulates(dtype):
            name = str(dtype).removeprefix("torch.")
            self.warn(f"This device has no {name} arithmetic, so it is emulated.")

    def stop_if_dry_run(self) -> None:
        """Call it once all that needs no weights has been checked."""
        if self.job.dry_run:
            raise Planned

    @contextlib.contextmanager
    def timed(self, metric: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.device.synchronize()
        self.measurement.metrics[metric] = time.perf_counter() - start

    def bench(self, call: Callable[..., Any], count: Callable[..., Any]) -> Bench:
        from runner.bench import Bench  # which an export does not hold

        synchronize = self.device.synchronize
        return Bench(self.job.timing, call, count, synchronize=synchronize, team=self.channel)

    def measure(
        self, bench: Bench, batches: Sequence[Any], shapes: Sequence[Any] | None = None
    ) -> Measurement:
        """Compiles for `shapes`, a batch of each shape; warms up; and times the batches."""
        shapes = shapes or batches
        with self.channel.turn():
            self._prime([functools.partial(bench.call, batch) for batch in shapes])
        # On CUDA, cuDNN plans each new shape, and a kernel is loaded when it is first called.
        bench.warm_up(batches, self._end_loading, at_least=shapes if self.device.is_cuda else ())
        return self.finish(bench.run(batches))

    def finish(self, samples: dict[str, list[float]]) -> Measurement:
        """Returns what this process has measured, with the peaks up to now."""
        self.measurement.metrics |= self._peaks()
        self.measurement.samples = {name: [values] for name, values in samples.items()}
        return self.measurement

    def _prime(self, calls: list[Callable[[], Any]]) -> None:
        pass

    def _peaks(self) -> dict[str, float]:
        return self.device.peaks()

    def _end_loading(self) -> None:
        """Separates the memory of loading, and of a first call's set-up, from that of running."""
        self.measurement.metrics |= {f"load_{name}": peak for name, peak in self._peaks().items()}
        self.device.reset_peaks()
