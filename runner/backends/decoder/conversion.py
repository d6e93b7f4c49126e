"""What every export of a decoder does around building its graph. Runs in a process of its own."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from runner.backends import logit_check, twin
from runner.backends.check_inputs import Limit
from runner.backends.decoder import parts, quantization
from runner.backends.decoder.model import LIMIT, Steps
from runner.backends.harness import Harness

Integers = TypeVar("Integers")
OpenGraph = Callable[[parts.Decoder], Steps]  # builds a graph in FP32, and opens it


def checked_decoder(
    source: Harness, folder: Path, calibration: list[list[int]], name: str, open_graph: OpenGraph
) -> parts.Decoder:
    """Returns the model's parts, once their graph in FP32 gives transformers' logits.

    With `calibration`, the weights are smoothed first. So all that a quantized graph adds to the
    one that was checked is its rounding.
    """
    source.channel.stage(f"checking the conversion to {name}")
    limit = _check_twin(source, name, open_graph)
    (folder / LIMIT).write_text(json.dumps(limit))
    source.load()
    decoder = parts.read(source.model)
    calls = logit_check.real_calls(source, limit, is_rotary=decoder.frequencies is not None)
    if calibration:
        source.channel.stage("calibrating")
        quantization.smooth(decoder, source.model, calibration)
        if not decoder.head.weight.sum().isfinite():  # any layer's NaN reaches the head
            raise source.not_finite()
    source.channel.stage(f"converting to {name}")
    if not logit_check.agrees(partial(_force, open_graph(decoder)), calls):
        raise logit_check.differs(name)
    return decoder


def quantizer(
    decoder: parts.Decoder,
    convert: Callable[[torch.Tensor, int], Integers],
    bits: int | None,
    float_head: bool,
) -> Callable[[parts.Linear], Integers | None]:
    """`convert` gets a layer's weights and its bits."""

    def quantize(linear: parts.Linear) -> Integers | None:
        is_head = linear is decoder.head  # whose errors reach the logits whole
        if not bits or (is_head and float_head):
            return None
        return convert(linear.weight, 8 if is_head else bits)

    return quantize


def _check_twin(source: Harness, name: str, open_graph: OpenGraph) -> Limit | None:
    small = twin.of(source.checkpoint)
    decoder = parts.read(small.model)
    return logit_check.check_twin(source, small, partial(_force, open_graph(decoder)), name)


def _force(engine: Steps, call: logit_check.Call) -> np.ndarray:
    fed = np.array(call.targets).T
    steps = [engine.prefill(call.prompts, len(fed), call.first_position).copy()]
    steps += [engine.step(tokens).copy() for tokens in fed[:-1]]
    return np.stack(steps, 1)
