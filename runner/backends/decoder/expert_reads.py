"""Counts the experts that a mixture's steps read. In a batch, that depends on the texts."""

from collections import Counter

import numpy as np


class ExpertReads:
    def __init__(self, expert_bytes: list[int], token_bytes: int) -> None:
        """`token_bytes` are those of the experts that one token chooses."""
        self._expert_bytes, self.token_bytes = np.array(expert_bytes, np.int64), token_bytes
        self.is_read = np.zeros(len(expert_bytes), np.int64)  # which a step's engine fills in
        self._bytes, self._steps = Counter[int](), Counter[int]()  # by the rows of the step

    def count_step(self, rows: int) -> None:
        if self.token_bytes:
            self._bytes[rows] += int(self.is_read @ self._expert_bytes)
            self._steps[rows] += 1

    def further_bytes(self, rows: int) -> int:
        """What the largest batch of up to `rows` has read in a mean step, beyond one token's."""
        largest = max((seen for seen in self._steps if seen <= rows), default=None)
        if not largest:
            return 0
        return round(self._bytes[largest] / self._steps[largest]) - self.token_bytes
