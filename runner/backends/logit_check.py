"""Compares the logits of a converted generator with transformers', where they can differ."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.backends import layer_settings, twin
from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.models import check_inputs
from runner.models.check_inputs import MARGIN, Limit

_TOLERANCE = 1e-3  # of the spread of the logits
_REAL_LENGTH, _REAL_STEPS = 24, 4  # few, since a step of a large model takes a second
_ORDINARY_TOKENS = range(5, 100)


@dataclass
class Call:
    """A batch, and transformers' logits for each row by itself, at each of its targets."""

    prompts: list[list[int]]
    targets: list[list[int]]  # as many for each row
    logits: list[np.ndarray]
    first_position: int = 0


Force = Callable[[Call], Iterable[np.ndarray]]  # teacher forcing in the conversion


class Reference:
    """transformers' own model. An encoder-decoder needs its decoder's `start_id`."""

    def __init__(self, model: Any, start_id: int | None = None, seed: int = 0) -> None:
        self._model, self._start_id = model, start_id
        self._random = np.random.default_rng(seed)
        text = model.config.get_text_config()
        pad_id = getattr(text, "pad_token_id", None)  # which some models give no position
        self._tokens = [i for i in _ORDINARY_TOKENS if i < text.vocab_size and i != pad_id]

    def calls(self, length: int, steps: int, short: int, first_position: int = 0) -> list[Call]:
        """Returns a row of `length` tokens alone, and beside one whose prompt is `short`.

        The last `steps` of those tokens are decoded one by one. In an encoder-decoder, both the
        prompt and the answer have that length.
        """
        if self._start_id is None:
            steps = min(steps, length // 2)
            longest = length - steps
        else:
            steps = longest = length
        prompts = [self._row(min(short, longest)), self._row(longest)]
        targets = [self._row(steps), self._row(steps)]
        logits = [self._logits(*row, first_position) for row in zip(prompts, targets, strict=True)]
        alone = Call(prompts[1:], targets[1:], logits[1:], first_position)
        return [alone, Call(prompts, targets, logits, first_position)]

    def _row(self, length: int) -> list[int]:
        return [int(token) for token in self._random.choice(self._tokens, length)]

    @torch.no_grad()
    def _logits(self, prompt: list[int], target: list[int], first_position: int) -> np.ndarray:
        if self._start_id is not None:
            fed = torch.tensor([[self._start_id, *target[:-1]]])
            output = self._model(input_ids=torch.tensor([prompt]), decoder_input_ids=fed)
            return np.asarray(output.logits[0].numpy())
        ids = prompt + target[:-1]
        logits = self._forward(ids, first_position)
        short = (layer_settings.refill_length(self._model.config) or 0) - first_position
        if len(prompt) <= short < len(ids):  # the steps before `generate` changes its frequencies
            logits[:short] = self._forward(ids[:short], first_position)
        return logits[len(prompt) - 1 :]

    def _forward(self, row: list[int], first_position: int) -> np.ndarray:
        ids = torch.tensor([row])
        inputs = {"input_ids": ids}
        if first_position:
            inputs["position_ids"] = first_position + torch.arange(ids.shape[1])[None]
        return np.asarray(self._model(**inputs, use_cache=False).logits[0].numpy())


def real_calls(
    source: Harness, reference: Reference, limit: Limit | None, is_rotary: bool = False
) -> list[Call]:
    """Returns short calls for the real weights. With `is_rotary`, one is at the last positions."""
    most = limit.length if limit else source.checkpoint.positions
    original = layer_settings.refill_length(source.config) or 0  # which only the twin walks past
    length = min(_REAL_LENGTH, most or _REAL_LENGTH, original or _REAL_LENGTH)
    calls = reference.calls(length, _REAL_STEPS, short=3)
    if is_rotary and most and most > length:
        first = original if most - length < original < most else most - length
        calls += reference.calls(length, _REAL_STEPS, short=3, first_position=first)[1:]
    if any(np.isnan(table).any() for call in calls for table in call.logits):
        raise source.not_finite()
    return calls


def check_twin(
    source: Harness, small: twin.Twin, force: Force, name: str, start_id: int | None = None
) -> Limit | None:
    """Walks the twin past each boundary, in the prefill and in steps, up to its last position.

    Returns the real model's limit where the conversion is right only up to a boundary.
    """
    config, checkpoint = small.model.config, source.checkpoint
    reference = Reference(small.model, start_id)

    def agrees_at(length: int) -> bool:
        in_prefill = reference.calls(length, steps=2, short=3)
        in_steps = reference.calls(length, steps=2 * MARGIN, short=1)
        return agrees(force, in_prefill + in_steps)

    # Each batch has a short row, so the short length would add nothing.
    lengths = {*check_inputs.lengths(config, small.longest)} - {check_inputs.SHORT}
    for length in sorted(lengths | {small.longest}):
        if agrees_at(length):
            continue
        real_boundaries = check_inputs.boundaries(checkpoint.config, checkpoint.positions)
        for boundary in reversed(check_inputs.boundaries(config, length)):
            real = small.real_lengths.get(boundary, boundary)
            if boundary >= length - MARGIN and real in real_boundaries and agrees_at(boundary):
                return Limit(real, real_boundaries[real])
        raise differs(name)
    return small.limit


def agrees(force: Force, calls: list[Call]) -> bool:
    return all(
        is_close(actual, expected)
        for call in calls
        for actual, expected in zip(force(call), call.logits, strict=True)
    )


def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """The tolerance goes by the spread, since GPT-2's logits lie far from zero."""
    finite = np.ma.masked_invalid(expected)
    spread = np.abs(finite - finite.mean(1, keepdims=True)).max()
    if actual.shape != expected.shape:
        return False
    return bool(np.allclose(actual, expected, atol=_TOLERANCE * spread))


def differs(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"The {name} conversion gives other logits than the model. Use optimization=eager."
    )
