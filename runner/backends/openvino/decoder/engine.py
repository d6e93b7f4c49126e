"""Runs a decoder's graph, which keeps the cache."""

import numpy as np

from runner.backends.openvino.library import Request
from runner.inputs import batches


class Engine:
    def __init__(self, request: Request) -> None:
        self._request = request

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray:
        padded = batches.pad(rows, 0, left=True)
        self._request.reset_state()
        counts = np.cumsum(padded["attention_mask"], 1)
        self._cached = np.where(counts > 0, first_position + counts - 1, -1)
        self._order = np.arange(len(rows), dtype=np.int32)
        return self._run(np.array(padded["input_ids"]), self._cached.clip(min=0))

    def step(self, tokens: np.ndarray) -> np.ndarray:
        positions = self._cached[:, -1:] + 1
        self._cached = np.concatenate([self._cached, positions], 1)
        return self._run(tokens[:, None], positions)

    def _run(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._request([ids, positions, self._cached, self._order])[:, 0]
