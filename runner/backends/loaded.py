"""What a back end loads: a model that runs requests in a worker."""

from __future__ import annotations

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.backends.decoding import Decoding
from runner.errors import UnsupportedError

if TYPE_CHECKING:
    import numpy as np

    from runner.backends.harness import Harness

TOP_TOKENS = 20  # the most that OpenAI's API, and vLLM by default, list for a step


class PromptIds(list[int]):
    """A prompt's tokens, with the text or the chat that they were made of."""

    def __init__(self, ids: Iterable[int], source: Any) -> None:
        super().__init__(ids)
        self.source = source


class TopTokens(NamedTuple):
    """The likeliest tokens of each step, the first one first. Both are steps x tokens."""

    ids: np.ndarray
    logprobs: np.ndarray


@dataclass
class Generated:
    tokens: list[list[int]]  # each row's new ones, up to and with its first end token
    logits: list[np.ndarray] | None = None  # each row's, as steps x vocabulary
    # A server gives no tokens, but each row's text, and the batch's input and output tokens.
    texts: list[str] | None = None
    counts: dict[str, int] | None = None


def ignore_step() -> None:
    """The `on_step` of a call that is not timed. A back end need not call it."""


class LoadedModel(ABC):
    """A model that is ready to run. Implement `forward`, or the generation methods, or both."""

    namespace = "numpy"  # of the arrays that `place` and `forward` return
    uses_torch_memory = False  # or else PyTorch's counters miss its GPU memory
    gives_logits = True  # or else it has `top_tokens` in place of `teacher_force`

    def __init__(self, harness: Harness) -> None:
        self.harness, self.job, self.checkpoint = harness, harness.job, harness.checkpoint
        self.xp: Any = importlib.import_module(self.namespace)

    @abstractmethod
    def observe(self) -> dict[str, Any]:
        """Reads back what really ran: `device`, `dtype` and `threads` at least."""

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Turns padded ids, or pixels, into what `forward` takes, before the clock starts."""
        return {name: self.xp.asarray(rows) for name, rows in inputs.items()}

    def forward(self, inputs: dict[str, Any]) -> Any:
        """Returns the logits or the last hidden states as float32, still on the device."""
        raise self._lacks("forward pass")

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def place_prompts(self, rows: list[list[int]]) -> Any:
        """Turns prompts of any lengths into what `generate` takes, before the clock starts."""
        return rows

    def generate(
        self, prompts: Any, decoding: Decoding, on_step: Callable[[], None], keep_logits: bool
    ) -> Generated:
        """Calls `on_step` after each decode step. Logits are kept only where that is cheap."""
        raise self._lacks("generation loop")

    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        """Feeds `targets` through `generate`'s path. Returns each row's logits, before any rule."""
        raise self._lacks("teacher forcing")

    def top_tokens(self, prompts: Any, targets: list[list[int]]) -> list[TopTokens]:
        """As `teacher_force`. Raises UnsupportedError with a reason that has no full stop."""
        raise self._lacks("teacher forcing")

    def encode_audio(self, features: np.ndarray) -> Any:
        """Runs the encoder on windows x bins x frames. The next three take what it returns."""
        raise self._lacks("speech recognition")

    def language_logits(self, encoded: Any) -> np.ndarray:
        """A row for each window, in the order of `checkpoint.whisper_tokens.languages`."""
        raise self._lacks("language detection")

    def transcribe(
        self, encoded: Any, starts: list[list[int]], decoding: Decoding
    ) -> list[list[int]]:
        """Returns each window's new tokens, with its end token. `starts` have one length."""
        raise self._lacks("speech recognition")

    def force_transcript(
        self, encoded: Any, starts: list[list[int]], targets: list[list[int]]
    ) -> list[np.ndarray]:
        """As `teacher_force`. No token is suppressed in the logits."""
        raise self._lacks("teacher forcing")

    def seed(self, seed: int) -> None:  # noqa: B027
        """Runs before each call of `generate`, so that every run samples the same tokens."""

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:  # noqa: B027
        """Gets a call for each shape before any is timed. A back end that compiles makes them."""

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        """The context that a call of `module` needs, such as autocast."""
        return contextlib.nullcontext()

    @property
    def module(self) -> Any:
        """Something to call as a transformers model is called, for a workload that does so."""
        return lambda **inputs: (self.forward(inputs),)

    def decoder_bytes(self) -> tuple[int, int] | None:
        """The weights that a decode step reads, and the size of one cached value, if known."""
        return None

    def _lacks(self, what: str) -> UnsupportedError:
        name = self.job.optimization.name
        return UnsupportedError(f"optimization={name} has no {what}. Use optimization=eager.")
