"""A back end that converts a model to a graph: an encoder's by tracing, a decoder's by building."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends import rules, stepping
from runner.backends.decoder import check_model_type
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.interface import Backend
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.job import Job
from runner.models.tables import BASE_MODELS
from runner.tasks.forward import Arrays, ForwardTask
from runner.tasks.task import Task

if TYPE_CHECKING:
    from runner.models.files import Files


@dataclass(frozen=True)
class ConvertingBackend(Backend):
    modes = ("forward", "generate")
    casts_at_load = False

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return rules.SETTINGS

    def runs(self, task: Task) -> bool:
        return isinstance(task, ForwardTask) or super().runs(task)

    def check_files(self, job: Job, files: Files) -> None:
        if job.workload.mode == "generate":
            check_model_type(files.saved_config, self.name)

    def check_decoding(self, decoding: Decoding) -> None:
        stepping.check_no_beams(self.name, decoding)
        super().check_decoding(decoding)

    @abstractmethod
    def load_encoder(self, harness: Harness, head: str) -> LoadedModel: ...

    @abstractmethod
    def load_decoder(self, harness: Harness) -> LoadedModel: ...

    def load(self, harness: Harness, head: str) -> LoadedModel:
        if harness.job.workload.mode == "generate":
            return self.load_decoder(harness)
        if head in ("CausalLM", "Seq2SeqLM"):
            raise UnsupportedError(
                f"optimization={self.name} runs a decoder only to generate. Use optimization=eager."
            )
        return self.load_encoder(harness, head)


def output_name(task: Task, head: str) -> str:
    """What a graph calls the output that the task reads."""
    return task.output_name or ("last_hidden_state" if head in BASE_MODELS else "logits")


def completed(inputs: dict[str, Any], taken: Collection[str]) -> Arrays:
    """Adds those of a graph's inputs, `taken`, that a transformers model would make for itself."""
    arrays = {name: np.asarray(rows) for name, rows in inputs.items()}
    if "token_type_ids" in arrays and "token_type_ids" not in taken:
        raise UnsupportedError(
            "The graph takes no token_type_ids, which this model needs for pairs. "
            "Use optimization=eager, or an ONNX model.file that takes them."
        )
    if "token_type_ids" in taken:
        arrays.setdefault("token_type_ids", np.zeros_like(arrays["input_ids"]))
    if "position_ids" in taken and "position_ids" not in arrays:
        arrays["position_ids"] = np.ones_like(arrays["input_ids"]).cumsum(1) - 1
    return arrays


def check_shapes(arrays: Arrays, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """`shapes` are those of a graph's inputs, with a number where an axis has a fixed size."""
    for name, taken in shapes.items():
        given = arrays[name].shape
        pairs = zip(given, taken, strict=False)
        if any(isinstance(fixed, int) and size != fixed for size, fixed in pairs):
            raise UnsupportedError(
                f"The graph takes {name} of the shape {list(taken)}, and these are {list(given)}. "
                "Use optimization=eager."
            )
