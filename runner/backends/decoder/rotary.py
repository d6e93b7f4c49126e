"""Rotary positions, as the engines compute them."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass
class Rotary:
    frequencies: list[float]  # one for each pair of channels, which may be only part of a head
    scale: float = 1
    # LongRoPE's, for every token of a text that has more than `original_length`.
    long_frequencies: list[float] | None = None
    original_length: int | None = None

    def table(self, positions: np.ndarray, is_long: np.ndarray | bool) -> np.ndarray:
        """Returns the cosines and the sines, as 2 x positions x pairs."""
        frequencies = self._short_and_long[np.asarray(is_long, np.intp)]
        angles = positions[:, None].astype(np.float32) * frequencies
        return np.array([np.cos(angles), np.sin(angles)]) * np.float32(self.scale)

    @functools.cached_property
    def _short_and_long(self) -> np.ndarray:
        return np.array([self.frequencies, self.long_frequencies or self.frequencies], np.float32)


def long_rows(rotaries: list[Rotary], lengths: np.ndarray) -> np.ndarray:
    """Whether a row of each length takes the long frequencies."""
    if rotaries and rotaries[0].original_length:
        return lengths > rotaries[0].original_length
    return np.zeros(len(lengths), bool)
