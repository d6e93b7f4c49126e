"""Prepares a decoder's float weights for the recipes `smooth` and `rotated`."""

from typing import Any

import torch

from runner.backends.decoder.calibration import Batch, watch
from runner.backends.decoder.parts import Decoder, Linear
from runner.inputs import batches

_ROWS, _ROWS_AT_ONCE = 16, 4  # few at once, since their lengths differ


def smooth(decoder: Decoder, model: Any, calibration: list[list[int]]) -> None:
    """Evens out the channels of each activation and its weights. In floats, nothing changes.

    As in SmoothQuant, a channel is divided by a factor where it is made, and the weights that read
    it are multiplied. The factor goes by root mean squares, which few tokens can settle.
    """
    normed = [(decoder.norm, decoder.head)]
    for layer in decoder.layers:
        normed += [(layer.attention_norm, layer.qkv), (layer.mlp_norm, layer.mlps[0].up)]
    # Only a gated MLP's inner channels are linear in some weights.
    gated = decoder.layers if decoder.is_gated else []
    squares = _sums_of_squares(decoder, model, calibration[:_ROWS])

    def move_into(linear: Linear) -> torch.Tensor:
        factor = (_floored(squares[linear]) / _floored(linear.weight.square().sum(0))) ** 0.25
        factor /= factor.median()
        linear.weight, linear.input_scale = linear.weight * factor, factor
        return factor

    for norm, linear in normed:
        factor = move_into(linear)
        norm.weight = norm.weight / factor
        norm.bias = None if norm.bias is None else norm.bias / factor
    for layer in gated:
        factor = move_into(layer.mlps[0].down)
        rows = torch.cat([torch.ones_like(factor), factor])
        layer.mlps[0].up.weight /= rows[:, None]
        layer.mlps[0].up.output_scale = rows
        layer.mlps[0].up.bias = (
            None if layer.mlps[0].up.bias is None else layer.mlps[0].up.bias / rows
        )


def _floored(squares: torch.Tensor) -> torch.Tensor:
    """A channel that is silent here may not be on other texts."""
    return squares.clamp(min=max(0.01 * float(squares.median()), 1e-20))


def _sums_of_squares(decoder: Decoder, model: Any, rows: list[list[int]]) -> dict[Linear, Any]:
    sums: dict[Linear, Any] = dict.fromkeys(decoder.matrices, 0)

    def add(linear: Linear, x: torch.Tensor) -> None:
        sums[linear] += x.square().sum(0)

    for group in batches.chunks(sorted(rows, key=len), _ROWS_AT_ONCE):
        watch(decoder, model, Batch.of(group), add)
    return sums
