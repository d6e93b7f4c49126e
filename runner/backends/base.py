"""What a workload may ask of a back end."""

import contextlib
from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import torch

from runner.backends.checkpoint import Checkpoint
from runner.backends.rig import DTYPES, Rig, dtype_name
from runner.channel import Channel
from runner.errors import JobError
from runner.job import Job
from runner.result import Measurement
from runner.schema import locate

__all__ = ["DTYPES", "Backend", "dtype_name", "open_backend"]


class Backend(Rig):
    """Made in two steps, so that a workload can refuse its inputs before any weights load."""

    model: Any  # called as a transformers model is

    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.resident: list[Any] = []
        self.generation_settings: dict[str, Any] = {}
        channel.stage(f"fetching {job.model.name}")
        self.checkpoint = Checkpoint(job.model)
        self.config = self.checkpoint.config
        self.tokenizer = self.checkpoint.load_tokenizer()
        if job.workload.mode == "forward" and getattr(self.config, "pad_token_id", None) is None:
            # A classifier built on a decoder finds each row's last token by this id.
            pads = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
            self.config.pad_token_id = next(i for i in pads if i is not None)

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "model")

    @abstractmethod
    def load(self, task: str) -> None:
        """Sets `model`. A task is the end of a transformers auto class's name, such as CausalLM."""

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

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        """What every call of the model runs in."""
        return contextlib.nullcontext()

    def not_finite(self) -> JobError:
        name = self.job.precision.name
        return JobError(f"The model gives NaN or infinity in {name}. Use bf16 or fp32.")

    def finish(self, samples: dict[str, list[float]]) -> Measurement:
        super().finish(samples)
        if self.job.model.random_weights:
            self.found.observed["random_weights"] = True
        if self.checkpoint.commit:
            self.found.observed["revision"] = self.checkpoint.commit
        return self.found


def open_backend(job: Job, channel: Channel) -> Backend:
    backend: Backend = locate(job.optimization._target_)(job, channel)
    prefix = "baseline_" * (channel.name == "baseline")
    channel.send(environment={prefix + k: v for k, v in backend.checkpoint.version.items()})
    return backend
