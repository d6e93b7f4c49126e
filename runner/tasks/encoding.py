"""Tasks that take one forward pass."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs.records import Kind, Record
from runner.inputs.texts import CALIBRATION_PAIRS, CALIBRATION_TEXTS, Texts
from runner.inputs.tokens import Row
from runner.job import Data
from runner.result import Measurement
from runner.tasks.task import Comparison, Side, Task

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_USUAL_LENGTH = 512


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
    has_tokenizer = False
    has_fixed_shape = True

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        if getattr(workload, "max_length", None):
            raise UnsupportedError("workload.max_length is for texts. Unset it.")
        Task.load(self, checkpoint, workload)
        self.processor = checkpoint.image_processor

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
