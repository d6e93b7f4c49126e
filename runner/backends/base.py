"""What a workload may ask of a back end."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from runner import machine
from runner.backends.checkpoint import Checkpoint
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
        self.generation_settings: dict[str, Any] = {}
        self.device = open_device(job.hardware, workers := job.workload.worker_count)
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

    def start_running(self) -> None:
        """Parts the memory that loading took from what running takes.

        Call it after the first call, in which libraries repack weights and set themselves up.
        """
        peaks = self.peaks()
        self.found.metrics |= {f"load_{name}": value for name, value in peaks.items()}
        self.device.reset_peaks()

    def finish(self, samples: dict[str, list[float]]) -> Measurement:
        """What this process found, with the peaks up to now."""
        self.found.metrics |= self.peaks()
        self.found.samples = {name: [values] for name, values in samples.items()}
        self.found.observed |= self.observe()
        if self.checkpoint.commit:
            self.found.observed["revision"] = self.checkpoint.commit
        return self.found


def open_backend(job: Job, channel: Channel) -> Backend:
    backend: Backend = locate(job.optimization._target_)(job, channel)
    return backend


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
