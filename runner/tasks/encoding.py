"""One forward pass on the tokens of a text or a pair."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs import tokens
from runner.inputs.tokens import Row
from runner.models import padding
from runner.result import Measurement
from runner.tasks.forward import Arrays, Batching, ForwardTask

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_USUAL_LENGTH = 512
_CHARACTERS_PER_TOKEN = 4


class EncoderTask(ForwardTask):
    needs_offsets: ClassVar[bool] = False  # of each token in its text

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if self.needs_offsets and not self.tokenizer.is_fast:
            raise UnsupportedError(
                f"This tokenizer gives no offsets, which {self.name} needs to find its answers in "
                "the text. Name another with model.tokenizer."
            )
        if asked := workload.max_length:
            checkpoint.need_positions(asked, f"{asked:,} tokens")
            if asked <= self.tokenizer.num_special_tokens_to_add():
                raise UnsupportedError(f"max_length={asked} leaves no room for text. Raise it.")
        default = self.default_max_length()
        self.max_length: int = asked or min(default, checkpoint.positions or default)
        self._key_of_length = padding.batch_key(checkpoint.config)

    def default_max_length(self) -> int:
        return self.longest_input

    @property
    def longest_input(self) -> int:
        """Where transformers' pipelines cut a text."""
        return self.stated_max_length or self.checkpoint.positions or _USUAL_LENGTH

    def rough_length(self, value: Any) -> int:
        tokens = len("".join(value)) // _CHARACTERS_PER_TOKEN
        return min(tokens, self.max_length) + 2

    def tokenize(self, texts: list[str], max_length: int) -> list[list[int]]:
        return list(self.tokenizer(texts, truncation=True, max_length=max_length)["input_ids"])

    def encode(self, inputs: list[Any]) -> list[list[Row]]:
        def encode_texts(texts: list[str], limit: int) -> list[Row]:
            return [Row(ids) for ids in self.tokenize(texts, limit)]

        if isinstance(inputs[0], str):
            rows = self._with_truncation_marked(inputs, encode_texts)
        else:
            rows = self.encode_pairs(inputs)
        return [[row] for row in rows]

    def encode_pairs(self, pairs: list[Any], truncation: str = "longest_first") -> list[Row]:
        if self.max_length < self.tokenizer.num_special_tokens_to_add(pair=True) + 2:
            raise UnsupportedError(f"max_length={self.max_length} holds no pair. Raise it.")

        def encode(some: list[Any], limit: int) -> list[Row]:
            texts = ([pair[0] for pair in some], [pair[1] for pair in some])
            return self.rows_of(self.tokenizer(*texts, truncation=truncation, max_length=limit))

        return self._with_truncation_marked(pairs, encode)

    def _with_truncation_marked(
        self, inputs: list[Any], encode: Callable[[list[Any], int], list[Row]]
    ) -> list[Row]:
        """An input of exactly `max_length` tokens is not truncated, so try those with one more."""
        rows = encode(inputs, self.max_length)
        if full := [i for i, row in enumerate(rows) if row.length == self.max_length]:
            longer = encode([inputs[i] for i in full], self.max_length + 1)
            for index, row in zip(full, longer, strict=True):
                rows[index] = rows[index]._replace(is_truncated=row.length > self.max_length)
        return rows

    def rows_of(self, encoded: Any) -> list[Row]:
        """Takes what the tokenizer returns for pairs."""
        ids = encoded["input_ids"]
        types = encoded["token_type_ids"] if self.checkpoint.takes_token_types else None
        return [Row(row, types and types[index]) for index, row in enumerate(ids)]

    def batch_key(self, row: Row) -> int:
        return self._key_of_length(row.length)

    def collate(self, rows: list[Row]) -> Arrays:
        rows = [row if row.ids else Row(self.checkpoint.never_empty([[]])[0]) for row in rows]
        self.checkpoint.check_ids(max(max(row.ids) for row in rows))
        has_types = any(row.types for row in rows)
        return tokens.collate(rows, self.checkpoint.config.pad_token_id, has_types)

    def work_in(self, rows: list[Row]) -> dict[str, float]:
        return {"input_tokens": sum(row.length for row in rows)}

    def report(self, batching: Batching) -> Measurement:
        report = Measurement(observed={"max_length": self.max_length})
        report.metrics = {
            "tokenize_s": batching.encode_s,
            "padding_share": batching.padding_share,
            "truncated_items": batching.truncated_items,
        }
        if padding.reads_padding(self.checkpoint.config):
            report.warn(
                "Padding would change this model's answers, so only texts of one length share a "
                "batch."
            )
        return report

    def unpad(self, output: np.ndarray, length: int) -> np.ndarray:
        has_token_axis = output.ndim == 2
        return output[: max(1, length)] if has_token_axis else output
