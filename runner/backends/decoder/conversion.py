"""What every export of a decoder does around building its graph. Runs in a process of its own."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from runner.backends import logit_check, twin
from runner.backends.decoder import parts
from runner.backends.decoder.calibration import fixed_threads, round_by_gptq
from runner.backends.decoder.model import LIMIT, Steps
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme
from runner.models.check_inputs import Limit

OpenGraph = Callable[[parts.Decoder], Steps]  # builds a graph in FP32, and opens it


def checked_decoder(
    source: Harness,
    folder: Path,
    scheme: DecoderScheme | None,
    calibration: list[list[int]],
    name: str,
    open_graph: OpenGraph,
) -> parts.Decoder:
    """Returns the model's parts, once their graph in FP32 gives transformers' logits.

    The scheme prepares the weights first. So all that a quantized graph adds to the one that was
    checked is its rounding. GPTQ's is done here, and the nearest as the graph is built.
    """
    source.channel.stage(f"checking the conversion to {name}")
    limit = _check_twin(source, name, open_graph)
    (folder / LIMIT).write_text(json.dumps(limit))
    source.load()
    decoder = parts.read(source.model)
    calls = logit_check.real_calls(source, limit, is_rotary=bool(decoder.rotaries))
    if calibration:
        source.channel.stage("calibrating")
    if scheme:
        with fixed_threads(source.model):
            scheme.prepare(decoder, source.model, calibration)
        if not decoder.head.weight.sum().isfinite():  # any layer's NaN reaches the head
            raise source.not_finite()
    source.channel.stage(f"converting to {name}")
    if not logit_check.agrees(partial(_force, open_graph(decoder)), calls):
        raise logit_check.differs(name)
    if scheme and scheme.rounding == "gptq":
        with fixed_threads(source.model):
            round_by_gptq(source, decoder, scheme, calibration)
    return decoder


def _check_twin(source: Harness, name: str, open_graph: OpenGraph) -> Limit | None:
    small = twin.of(source.checkpoint)
    decoder = parts.read(small.model)
    return logit_check.check_twin(source, small, partial(_force, open_graph(decoder)), name)


def _force(engine: Steps, call: logit_check.Call) -> np.ndarray:
    fed = np.array(call.targets).T
    steps = [engine.prefill(call.prompts, len(fed), call.first_position).copy()]
    steps += [engine.step(tokens).copy() for tokens in fed[:-1]]
    return np.stack(steps, 1)
