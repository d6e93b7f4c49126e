"""What a workload may ask of a back end."""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from runner import machine
from runner.backends.checkpoint import Checkpoint
from runner.bench import Bench
from runner.channel import Channel
from runner.device import open_device
from runner.errors import JobError
from runner.job import Job
from runner.result import Measurement
from runner.schema import locate

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


class Backend(ABC):
    """Made in two steps, so that a workload can refuse its inputs before any weights load."""

    model: Any  # called as a transformers model is

    def __init__(self, job: Job, channel: Channel) -> None:
        self.job, self.channel = job, channel
        self.found = Measurement()
        self.resident: list[Any] = []
        self.generation_settings: dict[str, Any] = {}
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
        channel.stage(f"fetching {job.model.name}")
        self.checkpoint = Checkpoint(job.model)
        self.config = self.checkpoint.config
        self.tokenizer = self.checkpoint.load_tokenizer()
        if job.workload.mode == "forward" and getattr(self.config, "pad_token_id", None) is None:
            # A classifier built on a decoder finds each row's last token by this id.
            pads = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
            self.config.pad_token_id = next(i for i in pads if i is not None)

    @abstractmethod
    def load(self, task: str) -> None:
        """Sets `model`. A task is the end of a transformers auto class's name, such as CausalLM."""

    @abstractmethod
    def observe(self) -> dict[str, Any]:
        """What ran, read back from the model after it has run."""

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Lists of ids, as the model takes them."""
        return {name: torch.tensor(rows, device=self.device.name) for name, rows in inputs.items()}

    @staticmethod
    def complete(inputs: dict[str, Any], needed: Collection[str]) -> dict[str, Any]:
        """Adds the inputs that a graph needs and a transformers model would make for itself."""
        ids = inputs["input_ids"]
        if "token_type_ids" in needed:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        if "position_ids" in needed:
            inputs["position_ids"] = torch.ones_like(ids).cumsum(1) - 1
        return inputs

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:  # noqa: B027
        """A back end that compiles makes these calls, one for each shape, before any is timed."""

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        """What every call of the model runs in."""
        return contextlib.nullcontext()

    def peaks(self) -> dict[str, float]:
        return self.device.peaks()

    def warn(self, text: str) -> None:
        if text not in self.found.warnings:
            self.found.warnings.append(text)

    def not_finite(self) -> JobError:
        name = self.job.precision.name
        return JobError(f"The model gives NaN or infinity in {name}. Use bf16 or fp32.")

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
        if self.job.model.random_weights:
            self.found.observed["random_weights"] = True
        if self.checkpoint.commit:
            self.found.observed["revision"] = self.checkpoint.commit
        return self.found


def open_backend(job: Job, channel: Channel) -> Backend:
    backend: Backend = locate(job.optimization._target_)(job, channel)
    return backend


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
