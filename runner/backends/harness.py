"""A worker's device and model, and the steps of a measurement on them."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.backends.interface import LoadedModel, backend_of
from runner.bench import Bench
from runner.channel import Channel
from runner.errors import JobError, Planned, UnsupportedError
from runner.execution import workers
from runner.inputs.texts import CALIBRATION_TEXTS, Texts
from runner.inputs.tokens import Row
from runner.job import Data, Hardware, Job, Model, Optimization, Precision
from runner.result import Measurement
from runner.schema import locate, path_of
from runner.system import cache, environment, hub_kernels, machine
from runner.tasks import selection
from runner.tasks.base import EncoderTask

_WARNINGS = "warnings.json"


class DeviceHarness:
    """Needs no model."""

    def __init__(self, job: Job, channel: Channel) -> None:
        from runner.system.device import open_device  # imports torch, which the parent must not

        self.job, self.channel, self.measurement = job, channel, Measurement()
        self.device = open_device(job.hardware, count := job.workload.worker_count)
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


class Harness(DeviceHarness):
    """Made in two steps, so that a workload can refuse its inputs before any weights load."""

    loaded: LoadedModel

    def __init__(self, job: Job, channel: Channel) -> None:
        from runner.models.checkpoint import Checkpoint  # imports transformers

        self.backend = backend_of(job)
        self.backend.check(job)
        super().__init__(job, channel)
        self.resident: list[Any] = []
        channel.stage(f"fetching {job.model.name}")
        self.checkpoint = Checkpoint(job.model)
        self.task = selection.task_for(job, self.checkpoint)
        self.checkpoint.head = self.task.head_for(self.checkpoint)
        self.config, self.tokenizer = self.checkpoint.config, self.checkpoint.tokenizer
        if job.workload.mode == "forward" and getattr(self.config, "pad_token_id", None) is None:
            # A classifier built on a decoder finds each row's last token by this id.
            pads = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
            self.config.pad_token_id = next(i for i in pads if i is not None)
        self.warn(*self.checkpoint.warnings)

    def load(self, head: str | None = None) -> None:
        """Loads the weights, once. By default, with the head that the task needs."""
        if not hasattr(self, "loaded"):
            self._head = self.checkpoint.head if head is None else head
            self.merge_adapter()
            self.loaded = self.backend.load(self, self._head)

    def merge_adapter(self) -> None:
        """Merges once, in a process of its own, so that every back end gets plain weights."""
        from runner.models.files import Files

        checkpoint = self.checkpoint
        if not checkpoint.adapter or checkpoint.merged or self.job.dry_run:
            return
        if checkpoint.saved_quantization:
            raise UnsupportedError("An adapter merges into float weights. Name such a base model.")

        def make(folder: Path) -> None:
            answer = workers.call_from_worker(self.job, self.channel, _merge, folder=str(folder))
            self.measurement.metrics |= answer["metrics"]

        key = [checkpoint.identity, checkpoint.head, self.job.model.config]
        folder = cache.entry("adapter", [*key, environment.library_versions()], make)
        trusted = self.job.model.trust_remote_code
        checkpoint.merged = Files(Model(str(folder), trust_remote_code=trusted))

    @property
    def model(self) -> Any:
        return self.loaded.module

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.loaded.place(inputs)

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        return self.loaded.arithmetic()

    def calibration(self) -> list[Row]:
        """Inputs for quantizing, of the task's own kind where the workload has loaded one."""
        if isinstance(self.task, EncoderTask) and hasattr(self.task, "max_length"):
            return self.task.calibration(self.job.has_pairs)
        texts = [record.text for record in Texts(Data(), CALIBRATION_TEXTS)]
        encoded = self.tokenizer(
            texts, truncation=True, max_length=self.checkpoint.positions or 512
        )
        return list(map(Row, encoded["input_ids"]))

    def not_finite(self) -> JobError:
        name = self.job.precision.name
        return JobError(f"The model gives NaN or infinity in {name}. Use bf16 or fp32.")

    def record_quantized(self, quantized: int, total: int, embeddings: int) -> None:
        """Takes numbers of parameters. `embeddings` are those that were left unquantized."""
        self.measurement.metrics["quantized_share"] = quantized / total
        if quantized < (total - embeddings) / 2:
            self.warn(
                f"Only {quantized / (total - embeddings):.0%} of the layers' weights are stored in "
                f"{self.job.precision.format}. The rest, such as fused experts or the head, "
                "stay as they were."
            )

    def export(self, convert: Callable[..., None], *sources: Path, **settings: Any) -> Path:
        """Returns the cached folder that `convert(source, folder, **settings)` fills.

        `source` is a harness of this model in eager FP32 on the CPU, yet to be loaded. It lives in
        a process of its own, so that it is in no peak of this one. A change to `convert`'s module,
        or to the files in `sources`, makes a new export.
        """
        self.stop_if_dry_run()
        arguments = {"positions": self.checkpoint.positions, "settings": settings}

        def make(folder: Path) -> None:
            where = {"convert": path_of(convert), "folder": str(folder)}
            answer = workers.call_from_worker(self.job, self.channel, _export, **where, **arguments)
            self.measurement.metrics["export_s"] = answer["metrics"]["export_s"]
            (folder / _WARNINGS).write_text(json.dumps(answer["warnings"]))

        seed = self.job.seed if self.job.model.random_weights else None
        module = Path(inspect.getfile(convert))
        key = arguments | {
            "model": self.checkpoint.identity,
            "changes": [self.config.to_dict(), self.job.model.tokenizer, seed],
            "libraries": environment.library_versions(),
            "code": hashlib.sha256(b"".join(map(Path.read_bytes, (module, *sources)))).hexdigest(),
        }
        folder = cache.entry(module.stem, key, make)
        self.warn(*json.loads((folder / _WARNINGS).read_text()))
        return folder

    def finish(self, samples: dict[str, list[float]]) -> Measurement:
        observed = super().finish(samples).observed
        if self._head == self.checkpoint.head:
            observed["task"] = self.task.name
            if unused := self.checkpoint.unused_head:
                observed["unused_head"] = unused
        observed |= self.loaded.observe()
        if kernels := hub_kernels.loaded():
            observed["hub_kernels"] = kernels
        elif hub_kernels.are_asked_for():
            self.warn(f"{hub_kernels.VARIABLE} is set, but this job loaded no kernel from the Hub.")
        if self.job.model.random_weights:
            observed["random_weights"] = True
        if self.checkpoint.revision:
            observed["revision"] = self.checkpoint.revision
        if adapter := self.checkpoint.adapter:
            observed["adapter"] = adapter.name
        return self.measurement

    def _prime(self, calls: list[Callable[[], Any]]) -> None:
        self.loaded.prime(calls)

    def _peaks(self) -> dict[str, float]:
        peaks = super()._peaks()
        if self.device.is_cuda and not self.loaded.uses_torch_memory:
            return {name: peak for name, peak in peaks.items() if name == "peak_rss_bytes"}
        return peaks


def open_backend(job: Job, channel: Channel) -> Harness:
    """Opens the job's device, config, tokenizer and task. `load` then loads the weights."""
    harness = Harness(job, channel)
    prefix = "baseline_" * (channel.name == "baseline")
    channel.send(environment={prefix + k: v for k, v in harness.checkpoint.version.items()})
    return harness


def _merge(job: Job, channel: Channel, folder: str) -> Measurement:
    from runner.models import adapter
    from runner.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(job.model)
    checkpoint.head = selection.task_for(job, checkpoint).head_for(checkpoint)
    channel.stage("merging the adapter")
    return Measurement(metrics={"merge_s": adapter.merge(checkpoint, Path(folder))})


def _export(
    job: Job, channel: Channel, convert: str, folder: str, positions: int | None, settings: Any
) -> Measurement:
    job = dataclasses.replace(job, precision=Precision(), optimization=Optimization())
    source = Harness(dataclasses.replace(job, hardware=Hardware(device="cpu")), channel)
    source.checkpoint.need_positions(positions or 0, "The texts")
    source.measurement = Measurement()  # only what loading and converting warn of is kept
    function = locate(convert)
    if not job.model.random_weights:
        channel.stage(f"fetching the weights of {job.model.name}")
        source.checkpoint.fetch_weights()
        source.merge_adapter()
    with source.timed("export_s"):
        function(source, Path(folder), **settings)
    source.measurement.metrics["export_s"] -= source.measurement.metrics.get("load_s", 0)
    return source.measurement
