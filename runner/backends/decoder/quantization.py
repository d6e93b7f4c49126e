"""Turns a decoder's weight matrices into blocks of integers, each with a scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from runner.backends.decoder.parts import Decoder, Linear


@dataclass
class Blocks:
    """Unsigned levels, whose middle one is zero. Of two in a byte, the first is the lower half."""

    packed: torch.Tensor  # outputs x blocks x bytes
    scales: torch.Tensor  # outputs x blocks
    bits: int
    size: int


Quantize = Callable[[Linear], Blocks | None]  # None keeps a layer in floats


def to_blocks(weight: torch.Tensor, bits: int, size: int) -> Blocks:
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % size))
    blocks, zero = padded.reshape(len(weight), -1, size), 2 ** (bits - 1)
    # There is one more level below zero than above. The scale's sign gives it to the largest value.
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -zero
    levels = (blocks / scales).nan_to_num_().round_().add_(zero).clamp_(max=2 * zero - 1).byte()
    packed = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    return Blocks(packed, scales[..., 0], bits, size)


def smooth(decoder: Decoder, model: Any, calibration: list[list[int]]) -> None:
    """Evens out the channels of each activation and its weights. In floats, nothing changes.

    As in SmoothQuant, a channel is divided by a factor where it is made, and the weights that read
    it are multiplied. The factor goes by root mean squares, which few tokens can settle.
    """
    normed = [(decoder.norm, decoder.head)]
    for layer in decoder.layers:
        normed += [(layer.attention_norm, layer.qkv), (layer.mlp_norm, layer.up)]
    # Only a gated MLP's inner channels are linear in some weights.
    gated = decoder.layers if decoder.is_gated else []
    readers = [linear for _, linear in normed] + [layer.down for layer in gated]
    squares = _sums_of_squares(model, readers, calibration)

    def move_into(linear: Linear) -> torch.Tensor:
        factor = (_floored(squares[linear]) / _floored(linear.weight.square().sum(0))) ** 0.25
        factor /= factor.median()
        linear.weight = linear.weight * factor
        return factor

    for norm, linear in normed:
        factor = move_into(linear)
        norm.weight = norm.weight / factor
        norm.bias = None if norm.bias is None else norm.bias / factor
    for layer in gated:
        factor = move_into(layer.down)
        rows = torch.cat([torch.ones_like(factor), factor])
        layer.up.weight /= rows[:, None]
        layer.up.bias = None if layer.up.bias is None else layer.up.bias / rows


def _floored(squares: torch.Tensor) -> torch.Tensor:
    """A channel that is silent here may not be on other texts."""
    return squares.clamp(min=max(0.01 * float(squares.median()), 1e-20))


@torch.no_grad()
def _sums_of_squares(model: Any, readers: list[Linear], rows: list[list[int]]) -> dict[Linear, Any]:
    sums: dict[Any, Any] = {linear.source: 0 for linear in readers}

    def add(module: Any, inputs: Any) -> None:
        sums[module] += inputs[0].flatten(0, -2).square().sum(0)

    hooks = [module.register_forward_pre_hook(add) for module in sums]
    for row in rows:
        model(torch.tensor([row]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return {linear: sums[linear.source] for linear in readers}
