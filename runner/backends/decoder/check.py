"""Compares an engine's graph in FP32 with transformers' model, on a twin and on the real weights.

The real weights go through the engine a few layers at a time. Each piece takes hidden states for
its embeddings, and gives the next piece's for its logits.
"""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.backends import logit_check, twin
from runner.backends.decoder import parts
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.model import Steps
from runner.backends.decoder.original import Original
from runner.backends.decoder.refill import refilling
from runner.backends.logit_check import Call
from runner.models.check_inputs import Limit

OpenGraph = Callable[[parts.Decoder], Steps]  # builds a graph in FP32, and opens it

_PIECE_WEIGHTS = 2**27  # but a piece has two layers at least, so that one feeds another
# A router's near-tie can send a token to another expert in the engine, which is no fault.
_DRAWS_FOR_A_MIXTURE = 3

Row = tuple[int, ...]  # the tokens that a model is fed


def check(
    original: Original, decoder: parts.Decoder, open_graph: OpenGraph, folder: Path, name: str
) -> Limit | None:
    """Raises if the graph differs. What `open_graph` writes to `folder` is removed again."""
    source, kept = original.source, set(folder.iterdir())

    def logits_of(piece: parts.Decoder, calls: list[Call]) -> list[np.ndarray]:
        engine = open_graph(piece)
        found = [_force(engine, call) for call in calls]
        clear()
        return found

    def clear() -> None:
        """A file that is overwritten goes to the disk, and one that is removed need not."""
        for path in set(folder.iterdir()) - kept:
            path.unlink()

    source.channel.stage(f"checking the conversion to {name}")
    small = twin.of(source.checkpoint, refills=bool(decoder.original_length))
    small_decoder = parts.read(copy.deepcopy(small.model))
    engine = refilling(open_graph(small_decoder), small_decoder.original_length)
    limit = logit_check.check_twin(source, small, partial(_force, engine), name)
    del engine
    clear()
    starts = _starts_of_pieces(decoder)
    for seed in range(_DRAWS_FOR_A_MIXTURE if decoder.chosen_experts else 1):
        calls, states = _reference(original, limit, bool(decoder.rotaries), seed, starts[1:])
        outputs = None
        spans = list(itertools.pairwise([*starts, len(decoder.layers)]))
        for first, end in source.channel.steps(f"checking the conversion to {name}", spans):
            piece, fed = _piece(decoder, first, end), calls
            if outputs is not None:
                piece.embeddings, fed = _with_states(calls, states[first], outputs)
            outputs = logits_of(piece, fed)
        assert outputs is not None
        pairs = (
            zip(own, call.logits, strict=True) for own, call in zip(outputs, calls, strict=True)
        )
        if all(itertools.starmap(logit_check.is_close, itertools.chain(*pairs))):
            return limit
    raise logit_check.differs(name)


def _starts_of_pieces(decoder: parts.Decoder) -> list[int]:
    largest = max(sum(one.weight.numel() for one in layer.matrices) for layer in decoder.layers)
    return list(range(0, len(decoder.layers), max(2, _PIECE_WEIGHTS // largest)))


def _reference(
    original: Original, limit: Limit | None, is_rotary: bool, seed: int, numbers: list[int]
) -> tuple[list[Call], dict[int, dict[Row, torch.Tensor]]]:
    """Returns the calls, and each row's hidden states as they enter the layers with `numbers`."""
    rows: list[Row] = []
    states: dict[int, dict[Row, torch.Tensor]] = {number: {} for number in numbers}

    def keep_tokens(_: Any, given: Any) -> None:
        rows.append(tuple(given[0][0].tolist()))

    def keep_states(number: int, _: Any, given: Any) -> None:
        states[number][rows[-1]] = given[0][0].clone()

    model = original.model
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(keep_tokens))
        for number in numbers:
            layer = original.layers[number]
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep_states, number)))
        reference = logit_check.Reference(model, seed=seed)
        return logit_check.real_calls(original.source, reference, limit, is_rotary), states


def _piece(decoder: parts.Decoder, first: int, end: int) -> parts.Decoder:
    piece = dataclasses.replace(decoder, layers=decoder.layers[first:end])
    if first:
        piece.embedding_scale, piece.positions = 1, None
    if end < len(decoder.layers):
        width = decoder.embeddings.shape[1]
        piece.norm = parts.Norm(torch.ones(width), None, epsilon=None)
        piece.head = Linear(torch.eye(width), None, [])
        piece.logit_scale, piece.logit_cap = 1, None
    return piece


def _with_states(
    calls: list[Call], states: dict[Row, torch.Tensor], outputs: list[np.ndarray]
) -> tuple[torch.Tensor, list[Call]]:
    """Returns a table of hidden states, and the calls with its rows for their tokens.

    The tokens that are scored go on from the engine's own `outputs`, so that errors add up as in
    the whole graph. An engine gives nothing for a prompt's others, which go on from transformers'.
    """
    table: list[torch.Tensor] = []
    fed = []
    for call, own in zip(calls, outputs, strict=True):
        prompts, targets = [], []
        for prompt, target, scored in zip(call.prompts, call.targets, own, strict=True):
            start = len(table)
            table += [*states[*prompt, *target[:-1]][: len(prompt) - 1], *torch.tensor(scored)]
            prompts.append(list(range(start, start + len(prompt))))
            targets.append([*range(start + len(prompt), len(table)), 0])  # the last is not fed
        fed.append(dataclasses.replace(call, prompts=prompts, targets=targets))
    return torch.stack(table), fed


def _force(engine: Steps, call: Call) -> np.ndarray:
    fed = np.array(call.targets).T
    steps = [engine.prefill(call.prompts, len(fed), call.first_position).copy()]
    steps += [engine.step(tokens).copy() for tokens in fed[:-1]]
    return np.stack(steps, 1)
