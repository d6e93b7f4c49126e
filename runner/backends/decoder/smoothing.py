"""Prepares a decoder's float weights for the recipes `smooth` and `rotated`."""

from typing import Any

import torch

from runner.backends.decoder.parts import Decoder, Linear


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
