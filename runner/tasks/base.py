"""What a task is: it owns its inputs, its answers, and what agreement means."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from runner import stats
from runner.errors import UnsupportedError
from runner.result import Measurement

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint
    from runner.models.files import Files


class Match(enum.IntEnum):
    """How well a task suits a checkpoint. task=auto takes the best from FALLBACK up."""

    NO = 0
    ON_REQUEST = 1
    FALLBACK = 2
    SAVED_FOR = 3


@dataclass
class Task(ABC):
    """A subclass's fields are the keys of its YAML file. `load` adds what depends on the model."""

    _target_: str
    name: str

    # The end of the name of its transformers auto class: AutoModelFor<head>.
    head: ClassVar[str]
    # In place of the workload's: a file in runner/inputs, or an absolute path.
    builtin_texts: ClassVar[str | None] = None

    @classmethod
    def match(cls, files: Files) -> Match:
        if not any(name.endswith(f"For{cls.head}") for name in files.heads):
            return Match.NO
        return Match.ON_REQUEST if files.has_modules else Match.SAVED_FOR

    def head_for(self, checkpoint: Checkpoint) -> str:
        return self.head

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        """Runs in a worker, before the weights load."""
        self.checkpoint, self.tokenizer = checkpoint, checkpoint.tokenizer

    def observe(self) -> dict[str, Any]:
        """Facts for the result's `observed`. `compare` gets those of both sides."""
        return {}

    @property
    def stated_max_length(self) -> int | None:
        """The tokenizer's limit. One that has none says 1e30."""
        return self.tokenizer.model_max_length if self.tokenizer.model_max_length < 10**6 else None


class Side(NamedTuple):
    """The baseline or the candidate of an agreement."""

    observed: dict[str, Any]
    predictions: Iterable[Any]  # in the order of the texts; read from disk at each pass


@dataclass(kw_only=True)
class Comparison(Measurement):
    """Its metrics hold `top1_agreement`."""

    counts: str  # what that is the share of, in words, for the table
    changed: Sequence[bool] = ()  # for each text
    details: dict[str, Sequence[float]] = field(default_factory=dict)  # listed with those texts

    @classmethod
    def of_texts(cls, same: Sequence[bool], counts: str) -> Comparison:
        """Agreement as the share of texts whose answer is the same."""
        metrics = stats.rate("top1_agreement", int(sum(same)), len(same))
        return cls(counts=counts, changed=[not kept for kept in same], metrics=metrics)

    def add_mean(self, name: str, values: Sequence[float], low: float, high: float) -> None:
        """Adds the mean of a value that each text has, between these bounds."""
        self.metrics |= stats.mean_of_groups(name, values, [1] * len(values), (low, high))
        self.details[name] = values


class EncoderTask(Task):
    """One forward pass: tokenize, the model, `pool`, and `decode` to a prediction."""

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if asked := workload.max_length:
            checkpoint.need_positions(asked, f"{asked:,} tokens")
            if asked <= self.tokenizer.num_special_tokens_to_add():
                raise UnsupportedError(f"max_length={asked} leaves no room for text. Raise it.")
        usual = self.default_max_length()
        self.max_length: int = asked or min(usual, checkpoint.positions or usual)

    def default_max_length(self) -> int:
        return 512

    def tokenize(self, texts: list[str], max_length: int) -> list[list[int]]:
        return list(self.tokenizer(texts, truncation=True, max_length=max_length)["input_ids"])

    def pool(self, output: Any, inputs: dict[str, Any], xp: Any) -> Any:
        """Reduces a batch's output on the device, inside the timed call. Rows are padded right.

        `xp` is the arrays' namespace, numpy or torch: use only what both have.
        """
        return output

    def decode(self, text: str, output: np.ndarray) -> Any:
        """Turns one text's pooled output into a prediction: JSON values and float32 arrays."""
        return output

    def answer(self, prediction: Any) -> Any:
        """What `runner.load` returns for it."""
        return prediction

    def describe(self, prediction: Any) -> str | None:
        """The prediction in a table of outputs. None leaves it out."""
        return None

    @abstractmethod
    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        """Runs in the parent, with no `load`. Raises IncomparableError where it cannot."""

    def parse_labels(self, cells: Sequence[str | None]) -> Any:
        """Checks `data.label_column` before the timing. None means that labels have no use."""
        return None

    def quality(self, labels: Any, predictions: Iterable[Any]) -> Measurement:
        """Scores the predictions against what `parse_labels` returned."""
        return Measurement()


class GenerativeTask(Task):
    """A decode loop: tokenize, generate, and `detokenize`."""

    @abstractmethod
    def tokenize(self, texts: list[str], new_tokens: int | None = None) -> list[list[int]]:
        """With `new_tokens`, a prompt is cut so that those fit. Without, it stays whole."""

    @abstractmethod
    def detokenize(self, rows: list[list[int]]) -> list[str]: ...

    @abstractmethod
    def compare(self, pairs: list[dict[str, Any]]) -> Comparison:
        """Runs in the parent, on the rows that `teacher_forcing.answer` returns."""
