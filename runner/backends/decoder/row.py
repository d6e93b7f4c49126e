"""One row in a decoder that we build, for a draft or a prefix cache."""

from typing import Any

import numpy as np

from runner.backends.decoding import Decoding
from runner.backends.speculation.length import Costs
from runner.backends.speculation.row import RowModel
from runner.backends.speculation.search import NumpySearch, Search


class DecoderRow(RowModel):
    engine: Any  # with `reserve`, `share` and `extend`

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
        return np.asarray(self.engine.extend(tokens, start, count))

    def search(self, prompt: list[int], decoding: Decoding) -> Search:
        return NumpySearch(self.harness, prompt, decoding)
