"""What a task may ask of a loaded model. A model has the methods of one protocol or several."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np

    from runner.backends.decoding import Decoding

TOP_TOKENS = 20  # the most that OpenAI's API, and vLLM by default, list for a step


class Prompt(list[int]):
    """A prompt's token ids, with the input that they were made of. Random ids have none."""

    def __init__(self, ids: Iterable[int], source: Any = None) -> None:
        super().__init__(ids)
        self.source = source


class TopTokens(NamedTuple):
    """The likeliest tokens of each step, the first one first. Both are steps x tokens."""

    ids: np.ndarray
    logprobs: np.ndarray


@dataclass
class Tally:
    """What one answer took, with a draft or a prefix cache."""

    cached_tokens: int = 0  # of the prompt
    steps: int = 0  # the target's passes that chose tokens, the prefill among them
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Generated:
    tokens: list[list[int]]  # each row's new ones, up to and with its first end token
    logits: list[np.ndarray] | None = None  # each row's, as steps x vocabulary
    # A server gives no tokens, but each row's text, and the batch's input and output tokens.
    texts: list[str] | None = None
    counts: dict[str, int] | None = None
    tally: Tally | None = None


class OnStep(Protocol):
    def __call__(self, tokens: int = 1) -> None:
        """Reports that a decode step has ended, and how many tokens it gave each row."""


def ignore_step(tokens: int = 1) -> None:
    """The `on_step` of a call that is not timed. A back end need not call it."""


@runtime_checkable
class ForwardModel(Protocol):
    xp: Any  # the namespace of its arrays: numpy or torch

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]: ...

    def forward(self, inputs: dict[str, Any]) -> Any:
        """Returns the logits or the last hidden states as float32, still on the device."""

    def to_numpy(self, array: Any) -> np.ndarray: ...


@runtime_checkable
class DecodingModel(Protocol):
    def generate(
        self, prompts: Any, decoding: Decoding, on_step: OnStep, keep_logits: bool
    ) -> Generated:
        """Takes what `place_prompts` returned. Logits are kept only where that is cheap."""


@runtime_checkable
class ForcedModel(Protocol):
    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        """Feeds `targets` through `generate`'s path. Returns each row's logits, before any rule."""


@runtime_checkable
class ServerModel(Protocol):
    """It makes its own tokens of a prompt's source, and tells only a step's likeliest ones."""

    def top_tokens(self, prompts: Any, targets: list[list[int]]) -> list[TopTokens]:
        """As `teacher_force`. Raises UnsupportedError with a reason that has no full stop."""


@runtime_checkable
class SpeechModel(Protocol):
    """Whisper, on one window of each recording."""

    def encode_audio(self, features: np.ndarray) -> Any:
        """Runs the encoder on windows x bins x frames. The other methods take what it returns."""

    def language_logits(self, encoded: Any) -> np.ndarray:
        """A row for each window, in the order of `checkpoint.whisper_tokens.languages`."""

    def transcribe(
        self, encoded: Any, starts: list[list[int]], decoding: Decoding
    ) -> list[list[int]]:
        """Returns each window's new tokens, with its end token. `starts` have one length."""

    def force_transcript(
        self, encoded: Any, starts: list[list[int]], targets: list[list[int]]
    ) -> list[np.ndarray]:
        """As `teacher_force`. No token is suppressed in the logits."""


# For the message that a back end lacks one.
WORK: dict[Any, str] = {
    ForwardModel: "forward pass",
    DecodingModel: "generation loop",
    ForcedModel: "teacher forcing",
    SpeechModel: "speech recognition",
}
