"""Measures what rounding each matrix adds to a decoder's KL, and the bytes that it saves.

One backward pass serves all the matrices. With g, the gradient of a sampled token's log-probability
at a matrix's output, an error d in that output adds about (g·d)² / 2 to the KL.
"""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from runner.backends import layer_types
from runner.backends.decoder import parts
from runner.backends.decoder.answers import answered, draw
from runner.backends.decoder.calibration import Packed, prompts
from runner.backends.decoder.linear import Linear, times
from runner.backends.decoder.original import Original
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme, restored

_FILE = "harm.json"
_ROWS, _ROWS_OF_A_LARGE_MODEL = 9, 4

See = Callable[[Linear, torch.Tensor, torch.Tensor], None]  # its inputs, and its outputs' gradients


def of(harness: Harness, scheme: DecoderScheme) -> dict[str, Any]:
    """For each matrix, a `layer_types.Step` for its type and for each wider one."""
    scheme = dataclasses.replace(scheme, rounding="gptq", layers=None)  # whose answers it shares
    folder = harness.export(measure, scheme=scheme.identity, calibration=prompts(harness, scheme))
    return dict(json.loads((folder / _FILE).read_bytes()))


def measure(source: Harness, folder: Path, scheme: Any, calibration: list[list[int]]) -> None:
    """A conversion, which fills `folder`. It rounds to the nearest level."""
    scheme, original = restored(scheme), Original(source)
    decoder = parts.read(original.model)
    with original.calibrating():
        scheme.prepare(decoder, original, calibration)
        rows = answered(original, calibration)
    packed = Packed.of(rows[: _ROWS_OF_A_LARGE_MODEL if original.is_large else _ROWS])
    is_scored = packed.tokens_left < len(rows[0]) - len(calibration[0])
    # By name and type. A layer's experts share their names.
    harms: dict[tuple[str, str], float] = defaultdict(float)
    sizes: dict[str, Counter[str]] = {linear.name: Counter() for linear in decoder.matrices}
    total = sum(linear.weight.numel() for linear in decoder.matrices)
    advance = source.channel.countdown("measuring each layer's harm", total)

    def add(linear: Linear, x: torch.Tensor, gradient: torch.Tensor) -> None:
        loaded = linear.loaded()
        exact = times(x, loaded.weight)
        for bits in _widths(scheme, linear):
            weights = scheme.round(loaded, bits)
            sizes[linear.name][f"int{bits}"] += weights.nbytes
            if len(x):
                effects = (
                    weights.times(x, scheme.int8_activations).sub_(exact).mul_(gradient).sum(1)
                )
                harms[linear.name, f"int{bits}"] += (
                    float(effects.square().sum() / is_scored.sum()) / 2
                )
        sizes[linear.name][layer_types.FLOAT] += loaded.weight.nbytes
        advance(loaded.weight.numel())

    _backward(original, decoder, packed, is_scored, add)
    steps = {
        name: [layer_types.Step(kind, harms[name, kind], size) for kind, size in kinds.items()]
        for name, kinds in sizes.items()
    }
    (folder / _FILE).write_text(json.dumps(steps))


def _widths(scheme: DecoderScheme, linear: Linear) -> list[int]:
    """The bits of the matrix's own type, and of each wider integer."""
    own = scheme.bits_of(linear.name)
    return [bits for bits in scheme.widths if own and bits >= own]


@torch.enable_grad()
def _backward(
    original: Original, decoder: parts.Decoder, packed: Packed, is_scored: torch.Tensor, see: See
) -> None:
    """Shows each matrix once, from the last on. It leaves its hooks in the model.

    Each layer runs again when the gradient reaches it, so only one layer's activations exist.
    """
    gradients: dict[Any, torch.Tensor] = {}

    def on_output(linear: Linear, module: Any, given: Any, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(on_gradient, linear, module, given[0].detach()))

    def on_gradient(linear: Linear, module: Any, x: torch.Tensor, gradient: torch.Tensor) -> None:
        gradients[module] = gradient.flatten(0, -2)
        if all(one in gradients for one in linear.modules):
            whole = torch.cat([gradients.pop(one) for one in linear.modules], -1)
            if linear.output_scale is not None:
                whole *= linear.output_scale
            see(linear, linear.inputs_from(x), whole)

    model = original.model
    for linear in decoder.matrices:
        for module in linear.modules:
            module.register_forward_hook(partial(on_output, linear))
    for layer in original.layers:
        layer.forward = partial(_checkpointed, layer.forward)
    model.enable_input_require_grads()
    logits = parts.logits(model, packed.hidden_states(model)[is_scored])
    tokens = draw(original.source, logits.detach(), torch.Generator().manual_seed(0))[:, 0]
    torch.nn.functional.cross_entropy(logits, tokens, reduction="sum").backward()


def _checkpointed(forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
    return checkpoint(partial(forward, **options), *given, use_reentrant=True)
