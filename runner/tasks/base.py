"""What a task is: it owns its inputs, its answers, and what agreement means."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from runner import stats
from runner.errors import UnsupportedError
from runner.inputs import chats
from runner.inputs.records import MEDIA, ONE_MESSAGE_HINT, Input, Kind, Medium, Record, noun
from runner.inputs.texts import CALIBRATION_PAIRS, CALIBRATION_TEXTS, Texts
from runner.inputs.tokens import Row
from runner.job import Data, Job
from runner.result import Measurement

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint
    from runner.models.files import Files

_USUAL_LENGTH = 512


class Match(enum.IntEnum):
    """How well a task suits a checkpoint. task=auto takes the best from FALLBACK up."""

    NO = 0
    ON_REQUEST = 1
    FALLBACK = 2
    SAVED_FOR = 3
    IMPLIED = 4  # by the job's inputs or keys


@dataclass
class Task(ABC):
    """A subclass's fields are the keys of its YAML file. `load` adds what depends on the model."""

    _target_: str
    name: str

    # The end of the name of its transformers auto class: AutoModelFor<head>.
    head: ClassVar[str]
    # In place of the workload's: a file in runner/inputs, or an absolute path.
    builtin_texts: ClassVar[str | None] = None
    takes: ClassVar[tuple[Kind, ...]] = ("text",)

    @classmethod
    def match(cls, files: Files) -> Match:
        if not any(name.endswith(f"For{cls.head}") for name in files.heads):
            return Match.NO
        return Match.ON_REQUEST if files.has_modules else Match.SAVED_FOR

    def suits(self, job: Job, files: Files) -> Match:
        """Like `match`, for a task whose choice also depends on the job."""
        return self.match(files)

    @property
    def medium(self) -> Medium | None:
        return next((medium for medium in MEDIA if medium in self.takes), None)

    def check_kind(self, kind: Kind) -> None:
        if self.medium and kind != self.medium:
            raise UnsupportedError(
                f"{self.name} takes {noun(self.medium)}s, and these are {noun(kind)}s. Set "
                "data.path to a folder of them, or to a table of their paths."
            )
        if kind not in self.takes:
            fix = ONE_MESSAGE_HINT if kind == "chat" else "Name both columns with data.column and "
            fix += "" if kind == "chat" else "data.pair_column, or choose another task."
            taken = " or ".join(f"{name}s" for name in self.takes)
            raise UnsupportedError(f"{self.name} takes {taken}, and these are {kind}s. {fix}")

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
    is_vacuous: bool = False  # neither side gave anything to compare, so no gate is passed
    details: dict[str, Sequence[float]] = field(default_factory=dict)  # listed with those texts
    expected_agreement: float | None = None  # a guess at `top1_agreement` on many more texts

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
    """One forward pass: `encode`, the model, `pool`, and `decode` to a prediction."""

    # Whether an input may take several rows. `decode` then gets a list of their outputs.
    has_many_rows: ClassVar[bool] = False
    # Whether it scores a file's own answers, as SQuAD's, with no `data.label_column`.
    uses_references: ClassVar[bool] = False

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if asked := workload.max_length:
            checkpoint.need_positions(asked, f"{asked:,} tokens")
            if asked <= self.tokenizer.num_special_tokens_to_add():
                raise UnsupportedError(f"max_length={asked} leaves no room for text. Raise it.")
        usual = self.default_max_length()
        self.max_length: int = asked or min(usual, checkpoint.positions or usual)

    def doubts(self, kind: Kind) -> list[str]:
        """Warnings for inputs that it takes, but that the model was not made for."""
        return []

    def default_max_length(self) -> int:
        return self.longest_input

    @property
    def longest_input(self) -> int:
        """Where transformers' pipelines cut a text."""
        return self.stated_max_length or self.checkpoint.positions or _USUAL_LENGTH

    def tokenize(self, texts: list[str], max_length: int) -> list[list[int]]:
        return list(self.tokenizer(texts, truncation=True, max_length=max_length)["input_ids"])

    def encode(self, inputs: list[Any]) -> list[list[Row]]:
        """Returns each input's rows. All the inputs are of one kind."""
        if not isinstance(inputs[0], str):
            return [[row] for row in self.encode_pairs(inputs)]
        rows = self._marked(inputs, lambda some, limit: list(map(Row, self.tokenize(some, limit))))
        return [[row] for row in rows]

    def encode_pairs(self, pairs: list[Any], truncation: str = "longest_first") -> list[Row]:
        if self.max_length < self.tokenizer.num_special_tokens_to_add(pair=True) + 2:
            raise UnsupportedError(f"max_length={self.max_length} holds no pair. Raise it.")

        def encode(some: list[Any], limit: int) -> list[Row]:
            texts = ([pair[0] for pair in some], [pair[1] for pair in some])
            return self.rows_of(self.tokenizer(*texts, truncation=truncation, max_length=limit))

        return self._marked(pairs, encode)

    def _marked(self, inputs: list[Any], encode: Callable[..., list[Row]]) -> list[Row]:
        """An input of exactly `max_length` tokens is not truncated, so try those with one more."""
        rows = encode(inputs, self.max_length)
        if full := [i for i, row in enumerate(rows) if len(row.ids) == self.max_length]:
            longer = encode([inputs[i] for i in full], self.max_length + 1)
            for index, row in zip(full, longer, strict=True):
                rows[index] = rows[index]._replace(is_truncated=len(row.ids) > self.max_length)
        return rows

    def rows_of(self, encoded: Any) -> list[Row]:
        """Takes what the tokenizer returns for pairs."""
        ids = encoded["input_ids"]
        types = encoded["token_type_ids"] if self.checkpoint.takes_token_types else None
        return [Row(row, types and types[index]) for index, row in enumerate(ids)]

    def calibration(self, has_pairs: bool) -> list[Row]:
        """Built-in inputs of this task's kind, for quantizing. No agreement is measured on them."""
        pairs = "pair" in self.takes and (has_pairs or "text" not in self.takes)
        records = Texts(Data(), CALIBRATION_PAIRS if pairs else CALIBRATION_TEXTS, pairs)
        return [row for own in self.encode([record.input for record in records]) for row in own]

    def pool(self, output: Any, inputs: dict[str, Any], xp: Any) -> Any:
        """Reduces a batch's output on the device, inside the timed call. Rows are padded right.

        `xp` is the arrays' namespace, numpy or torch: use only what both have.
        """
        return output

    def decode(self, text: Any, output: Any) -> Any:
        """Turns one input's pooled output into a prediction: JSON values and float32 arrays."""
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

    def labels_of(self, records: Iterable[Record]) -> Any:
        """What `quality` scores against, for records that have labels or references."""
        return self.parse_labels([record.label for record in records])

    def parse_labels(self, cells: Sequence[str | None]) -> Any:
        """Checks `data.label_column` before the timing. None means that labels have no use."""
        return None

    def quality(self, labels: Any, predictions: Iterable[Any]) -> Measurement:
        """Scores the predictions against what `labels_of` returned."""
        return Measurement()


class ImageTask(EncoderTask):
    """One forward pass on the pixels that `preprocess` gives, in place of `encode`."""

    takes: ClassVar[tuple[Kind, ...]] = ("image",)

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        if getattr(workload, "max_length", None):
            raise UnsupportedError("workload.max_length is for texts. Unset it.")
        self.checkpoint, self.processor = checkpoint, checkpoint.image_processor

    def preprocess(self, image: Any) -> np.ndarray:
        """Takes an upright RGB image of Pillow's, and returns channels x height x width."""
        # transformers 4 would take one or three rows of pixels for the channels.
        layout = {"input_data_format": "channels_last"} if image.height in (1, 3) else {}
        encoded = self.processor(image, return_tensors="np", **layout)
        if others := encoded.keys() - {"pixel_values"}:
            raise UnsupportedError(f"This model also takes {min(others)}. Use one of pixels alone.")
        return np.asarray(encoded["pixel_values"][0], np.float32)

    @staticmethod
    def tokens_of(pixels: np.ndarray) -> int:
        """What an image counts as where tokens are asked for: its patches of 16 x 16 pixels."""
        return max(1, pixels[0].size // 16**2)

    @staticmethod
    def size_of(pixels: np.ndarray) -> str:
        return f"{pixels.shape[2]}x{pixels.shape[1]}"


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
