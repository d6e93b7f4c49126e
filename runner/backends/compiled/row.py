"""One row in compiled code: a single token takes the compiled step, and several the eager model."""

from typing import Any

import numpy as np
import torch
import transformers

from runner.backends.compiled.aot import UntraceableError
from runner.backends.compiled.model import CompiledModel
from runner.backends.compiled.step import State
from runner.backends.harness import Harness
from runner.backends.pytorch.row import EagerRow
from runner.backends.speculation.length import Costs
from runner.errors import UnsupportedError

_NO_STEP = (
    "This model has no compiled step that a draft or a prefix cache could use. "
    "Use optimization=eager."
)


class CompiledRow(EagerRow, CompiledModel):
    _state: State | None = None  # after a step, this holds the text in place of `cache`
    _slots = 0

    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness, head)
        decoder = self.compilation.decoder
        if not (decoder and decoder.supports_model) or self.autocast_dtype:
            raise UnsupportedError(_NO_STEP)
        self._decoder = decoder
        # An eager pass is slower than the step, and far slower where it unpacks weights.
        self.costs = Costs(checking=4.0 if self.scheme else 1.0, token=self.costs.token)

    @property
    def eager_forward(self) -> Any:
        return self.compilation.eager_forward

    @torch.inference_mode()
    def reserve(self, slots: int, kept: int) -> None:
        if not self.compilation.loop:
            self._compile(slots)
        if kept:
            self.cache_up_to(kept)
        self._state, self._slots = None, slots
        super().reserve(slots, kept)

    @torch.inference_mode()
    def extend(self, tokens: list[int], start: int, count: int) -> np.ndarray:
        if len(tokens) > 1 or start == 0:
            return super().extend(tokens, start, count)
        state = self.owner.state_up_to(start)
        state.token.fill_(tokens[0])
        state.slot.fill_(start)
        return self.to_numpy(self._decoder.step_for(state)(*state.tensors()))

    def state_up_to(self, length: int) -> State:
        if not self._state:
            self._state = self._decoder.state_after(self.cache_up_to(length), {}, self._slots)
            self.cache = transformers.DynamicCache()
        return self._state

    def cache_up_to(self, length: int) -> Any:
        if self._state:
            kv, self._state = self._state.kv, None
            for layer, (keys, values) in enumerate(zip(kv[::2], kv[1::2], strict=True)):
                self.cache.update(keys[:, :, :length], values[:, :, :length], layer)
        return super().cache_up_to(length)

    def _compile(self, slots: int) -> None:
        """On a cache of its own, since compiling runs the step."""
        cache = transformers.DynamicCache()
        self.run(cache, [0], count=1)
        try:
            self._decoder.step_for(self._decoder.state_after(cache, {}, slots))
        except UntraceableError as error:
            raise UnsupportedError(_NO_STEP) from error
        self.compilation.loop = "runner"
