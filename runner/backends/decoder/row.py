"""One row in a decoder that we build, for a draft or a prefix cache."""

from typing import Any

import numpy as np

from runner.backends.decoding import Decoding
from runner.backends.speculation.length import Costs
from runner.backends.speculation.row import RowModel
from runner.backends.speculation.search import NumpySearch, Search


class DecoderRow(RowModel):
    engine: Any  # with `reserve`, `share` and `extend`
    original_length: int | None  # past which a whole text takes LongRoPE's long frequencies
    _is_long = False  # whether the cache holds keys with those

    def use_costs(self, checking: float, token: float) -> None:
        """Takes those of a dense model. In a mixture, each token may also read other experts."""
        sizes = self.decoder_bytes()
        assert sizes
        self.costs = Costs(checking, max(token, self.engine.expert_reads.token_bytes / sizes[0]))

    def reserve(self, slots: int, kept: int) -> None:
        if self.owner is self:
            self.engine.reserve(slots, kept)
        else:
            self.engine.share(self.owner.engine)

    def extend(self, tokens: list[int], start: int, count: int) -> np.ndarray:
        original, end = self.original_length, start + len(tokens)
        if not original or self.owner is not self:  # a draft never rewrites its owner's cache
            return np.asarray(self.engine.extend(tokens, start, count, self.owner._is_long))
        if end - count < original < end:  # the first logits are those of a text that is still short
            short = self.extend(tokens[: original - start], start, original - end + count).copy()
            long = self.extend(tokens[original - start :], original, end - original)
            return np.concatenate([short, long])
        self._text[start:] = tokens
        is_long = max(end, self._prompt_length) > original  # a prompt may come in blocks
        if is_long != self._is_long:
            tokens, start, self._prefix = self._text, 0, []
        self._is_long = is_long
        return np.asarray(self.engine.extend(tokens, start, count, is_long))

    def start(self, prompt: list[int], slots: int) -> np.ndarray:
        self._text, self._prompt_length = list(prompt), len(prompt)
        return super().start(prompt, slots)

    def _reusable(self, prompt: list[int]) -> int:
        is_long = self.original_length is not None and len(prompt) > self.original_length
        return super()._reusable(prompt) if is_long == self._is_long else 0

    def search(self, prompt: list[int], decoding: Decoding) -> Search:
        return NumpySearch(self.harness, prompt, decoding)
