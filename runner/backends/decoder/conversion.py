"""What every export of a decoder does around building its graph. Runs in a process of its own."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
import torch

from runner.backends.decoder import parts, quantization
from runner.backends.harness import Harness
from runner.errors import UnsupportedError

Integers = TypeVar("Integers")

_PROMPTS, _TARGETS = [[5, 9, 14, 7, 11, 6, 13], [4, 16, 3]], [[8, 12, 10], [15, 5, 9]]


class Steps(Protocol):
    """Runs a graph. See `SteppedModel`."""

    def prefill(self, rows: list[list[int]], new_tokens: int) -> np.ndarray: ...

    def step(self, tokens: np.ndarray) -> np.ndarray: ...


class Conversion:
    def __init__(self, source: Harness, calibration: list[list[int]]) -> None:
        """With `calibration`, the weights are smoothed."""
        source.load()
        prompts = source.loaded.place_prompts(_PROMPTS)
        self._expected = np.stack(source.loaded.teacher_force(prompts, _TARGETS))
        self.decoder = parts.read(source.model)
        if calibration:
            source.channel.stage("calibrating")
            quantization.smooth(self.decoder, source.model, calibration)
            if not self.decoder.head.weight.sum().isfinite():  # any layer's NaN reaches the head
                raise source.not_finite()

    def quantizer(
        self, convert: Callable[[torch.Tensor, int], Integers], bits: int | None, float_head: bool
    ) -> Callable[[parts.Linear], Integers | None]:
        """`convert` gets a layer's weights and its bits."""

        def quantize(linear: parts.Linear) -> Integers | None:
            is_head = linear is self.decoder.head  # whose errors reach the logits whole
            if not bits or (is_head and float_head):
                return None
            return convert(linear.weight, 8 if is_head else bits)

        return quantize

    def check(self, engine: Steps, name: str) -> None:
        """A config can switch on what the graph lacks, so compare its logits with PyTorch's."""
        fed, expected = np.array(_TARGETS).T, self._expected
        steps = [engine.prefill(_PROMPTS, len(fed)).copy()]
        steps += [engine.step(tokens).copy() for tokens in fed[:-1]]
        if not np.allclose(np.stack(steps, 1), expected, atol=1e-3 * np.abs(expected).max()):
            raise UnsupportedError(
                f"The {name} graph gives other logits than the model. Use optimization=eager."
            )
