"""A back end that converts a model to a graph: an encoder's by tracing, a decoder's by building."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from runner.backends import rules, stepping
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.interface import Backend
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.models.tables import BASE_MODELS
from runner.tasks.forward import ForwardTask
from runner.tasks.task import Task


@dataclass(frozen=True)
class ConvertingBackend(Backend):
    modes = ("forward", "generate")
    casts_at_load = False

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        return rules.SETTINGS

    def runs(self, task: Task) -> bool:
        return isinstance(task, ForwardTask) or super().runs(task)

    def check_decoding(self, decoding: Decoding) -> None:
        stepping.check_no_beams(self.name, decoding)
        super().check_decoding(decoding)

    @abstractmethod
    def load_encoder(self, harness: Harness, head: str) -> LoadedModel: ...

    @abstractmethod
    def load_decoder(self, harness: Harness) -> LoadedModel: ...

    def load(self, harness: Harness, head: str) -> LoadedModel:
        generates = harness.job.workload.mode == "generate"
        if head == "CausalLM" and generates:
            return self.load_decoder(harness)
        if generates:
            raise UnsupportedError(
                f"optimization={self.name} generates with causal models only. "
                "Use optimization=ctranslate2, compile or optimum."
            )
        if head in ("CausalLM", "Seq2SeqLM"):
            raise UnsupportedError(
                f"optimization={self.name} runs a decoder only to generate. Use optimization=eager."
            )
        return self.load_encoder(harness, head)


def output_name(task: Task, head: str) -> str:
    """What a graph calls the output that the task reads."""
    return task.output_name or ("last_hidden_state" if head in BASE_MODELS else "logits")


def check_shape(name: str, given: Sequence[int], taken: Sequence[int | str | None]) -> None:
    """`taken` is a graph's shape for this input, with a number where an axis has a fixed size."""
    pairs = zip(given, taken, strict=False)
    if any(isinstance(fixed, int) and size != fixed for size, fixed in pairs):
        raise UnsupportedError(
            f"The graph takes {name} of the shape {list(taken)}, and these are {list(given)}. "
            "Use optimization=eager."
        )
