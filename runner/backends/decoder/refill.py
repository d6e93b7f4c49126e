"""Fills a batch's cache anew where a text passes LongRoPE's original length, as Phi-3 does."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from runner.backends.decoder.model import Steps


class Refilling:
    """An engine gives each row the frequencies that suit its length at the latest prefill."""

    def __init__(self, engine: "Steps", original_length: int) -> None:
        self._engine, self._original_length = engine, original_length

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray:
        self._rows, self._left = [list(row) for row in rows], new_tokens
        self._first_position = first_position
        return self._engine.prefill(rows, new_tokens, first_position)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        lengths = [self._first_position + len(row) for row in self._rows]
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        self._left -= 1
        if self._original_length in lengths:
            return self._engine.prefill(self._rows, self._left, self._first_position)
        return self._engine.step(tokens)


def refilling(engine: "Steps", original_length: int | None) -> "Steps":
    return Refilling(engine, original_length) if original_length else engine
