"""Tasks that take a decode loop."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs import chats
from runner.inputs.records import Input, Kind, Record
from runner.result import Measurement
from runner.tasks.task import Comparison, Task

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint


class GenerativeTask(Task):
    """A decode loop: tokenize, generate, and `detokenize`."""

    def prompt_of(self, record: Record, is_builtin: bool) -> Input:
        return self.built_in(record.text) if is_builtin else record.input

    def built_in(self, prompt: str) -> Input:
        """How the model is asked a built-in prompt."""
        return prompt

    def is_templated(self, prompt: Input) -> bool:
        return False

    def chat_request(self, prompt: Any) -> dict[str, Any]:
        """What a server's chat route is sent for a templated prompt."""
        return chats.request(prompt)

    def render(self, prompt: Any) -> str:
        """The text that is tokenized for a prompt."""
        return str(prompt)

    def tokenize_reference(self, prompt: Input, reference: str) -> list[int]:
        """The tokens that the model would have to generate for this answer."""
        return list(self.tokenizer(reference, add_special_tokens=False)["input_ids"])

    def review(
        self, prompts: list[Input], outputs: list[str], references: list[list[str]]
    ) -> Measurement:
        """Scores one side's texts, which the model was free to end. References may be empty."""
        return Measurement()

    @abstractmethod
    def tokenize(self, texts: list[Any], new_tokens: int | None = None) -> list[list[int]]:
        """Cuts no prompt. With `new_tokens`, raises UnsupportedError where those do not fit."""

    @abstractmethod
    def detokenize(self, rows: list[list[int]]) -> list[str]: ...

    @abstractmethod
    def compare(self, pairs: list[dict[str, Any]]) -> Comparison:
        """Runs in the parent, on the rows that `teacher_forcing.answer` returns."""


class SpeechTask(GenerativeTask):
    """A decode loop over each window of a recording's features, one window after another."""

    takes: ClassVar[tuple[Kind, ...]] = ("audio",)

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        self.rate: int = checkpoint.audio_processor.sampling_rate
        self.window_frames: int = checkpoint.audio_processor.nb_max_frames

    def tokenize(self, texts: list[Any], new_tokens: int | None = None) -> list[list[int]]:
        raise UnsupportedError(f"{self.name} takes recordings. Use workload=generation.")

    @property
    @abstractmethod
    def detects_language(self) -> bool: ...

    @abstractmethod
    def preprocess(self, samples: np.ndarray) -> np.ndarray:
        """Takes one channel at `rate`, and returns bins x frames: a window of them or more."""

    @abstractmethod
    def start(self, detected: int | None, is_long: bool) -> list[int]:
        """The tokens that begin each window, given the language's token."""

    @abstractmethod
    def advance(self, tokens: list[int]) -> tuple[list[int], int]:
        """Of a window's new tokens: those that count, and the frames to the next window."""
