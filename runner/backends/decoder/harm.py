"""Measures what rounding each matrix adds to a decoder's KL, and the bytes that it saves.

One backward pass serves all the matrices. With g, the gradient of a sampled token's log-probability
at a matrix's output, an error d in that output adds about (g·d)² / 2 to the KL.
"""

import contextlib
import dataclasses
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from runner.backends import layer_types
from runner.backends.decoder import parts
from runner.backends.decoder.calibration import Batch, answered, draw, fixed_threads, prompts
from runner.backends.decoder.parts import Decoder, Linear
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme, restored
from runner.inputs import batches

_FILE = "harm.json"
_ROWS, _ROWS_AT_ONCE = 9, 3  # few at once, since a backward pass keeps every activation


def of(harness: Harness, scheme: DecoderScheme) -> dict[str, Any]:
    """For each matrix, a `layer_types.Step` for its type and for each wider one."""
    scheme = dataclasses.replace(scheme, rounding="gptq", layers=None)  # whose answers it shares
    folder = harness.export(measure, scheme=scheme.identity, calibration=prompts(harness, scheme))
    return dict(json.loads((folder / _FILE).read_bytes()))


def measure(source: Harness, folder: Path, scheme: Any, calibration: list[list[int]]) -> None:
    """A conversion, which fills `folder`. It rounds to the nearest level."""
    scheme = restored(scheme)
    source.load()
    decoder = parts.read(source.model)
    with fixed_threads(source.model):
        scheme.prepare(decoder, source.model, calibration)
        rows = answered(source, calibration)[:_ROWS]
    source.channel.stage("measuring each layer's harm")
    count = len(rows[0]) - len(calibration[0])
    rounded = {linear: _roundings(linear, scheme) for linear in decoder.matrices}
    sums: dict[tuple[Linear, str], float] = defaultdict(float)
    generator = torch.Generator().manual_seed(0)
    for group in batches.chunks(rows, _ROWS_AT_ONCE):
        for linear, x, gradient in _gradients(source, decoder, Batch.of(group), count, generator):
            exact = x @ linear.weight.T
            for kind, weights in rounded[linear].items():
                error = weights.times(x, scheme.int8_activations) - exact
                sums[linear, kind] += float((gradient * error).sum(1).square().sum())
    steps = {}
    for linear, kinds in rounded.items():
        steps[linear.name] = [
            layer_types.Step(kind, sums[linear, kind] / (2 * len(rows) * count), weights.nbytes)
            for kind, weights in kinds.items()
        ]
        steps[linear.name].append(layer_types.Step(layer_types.FLOAT, 0, linear.weight.nbytes))
    (folder / _FILE).write_text(json.dumps(steps))


def _roundings(linear: Linear, scheme: DecoderScheme) -> dict[str, Any]:
    """By type: the matrix in its own, and in each wider integer."""
    own = scheme.bits_of(linear.name)
    return {f"int{bits}": scheme.round(linear, bits) for bits in (4, 8) if own and bits >= own}


def _gradients(
    source: Harness, decoder: Decoder, batch: Batch, count: int, generator: torch.Generator
) -> list[tuple[Linear, torch.Tensor, torch.Tensor]]:
    """Each matrix with its inputs and its outputs' gradients, for each row's last `count` steps."""
    model, inputs, outputs = source.model, {}, {}

    def keep(module: Any, given: Any, output: torch.Tensor) -> None:
        inputs[module], outputs[module] = given[0].detach(), output.requires_grad_()

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for linear in decoder.matrices:
            for module in linear.modules:
                hooks.enter_context(module.register_forward_hook(keep))
        logits = model.lm_head(batch.run(model).last_hidden_state[:, -count:]).flatten(0, 1)
        tokens = draw(source, logits.detach(), generator)[:, 0]
        loss = torch.nn.functional.cross_entropy(logits, tokens, reduction="sum")
        gradients = dict(zip(outputs, torch.autograd.grad(loss, [*outputs.values()]), strict=True))
    found = []
    for linear in decoder.matrices:
        x = inputs[linear.modules[0]] / linear.input_scale
        gradient = torch.cat([gradients.pop(module) for module in linear.modules], -1)
        found.append((linear, x.flatten(0, 1), (gradient * linear.output_scale).flatten(0, 1)))
    return found
