"""Prepares a decoder's float weights for the recipes `smooth` and `rotated`."""

from pathlib import Path

import torch

from runner.backends import conversions
from runner.backends.decoder.calibration import FEWEST_TOKENS, shortened, watch
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.original import Original
from runner.backends.decoder.parts import Decoder, Norm
from runner.system import cache

_ROWS = 16
_ROWS_OF_A_LARGE_MODEL, _TOKENS_OF_A_LARGE_MODEL = 6, 96
_FILE = "squares.pt"


def smooth(decoder: Decoder, original: Original, calibration: list[list[int]]) -> None:
    """Evens out the channels of each activation and its weights. In floats, nothing changes.

    As in SmoothQuant, a channel is divided by a factor where it is made, and the weights that read
    it are multiplied. The factor goes by root mean squares, which few tokens can settle.
    """
    squares = _squares(decoder, original, calibration)

    def move_into(linears: list[Linear]) -> torch.Tensor:
        """The first of them reads every token."""
        of_weights = torch.stack([squares[linear][1] for linear in linears]).sum(0)
        factor = (_floored(squares[linears[0]][0]) / _floored(of_weights)) ** 0.25
        factor /= factor.median()
        for linear in linears:
            linear.divide_inputs(factor)
        return factor

    _divide(decoder.norm, move_into([decoder.head]))
    for layer in decoder.layers:
        _divide(layer.attention_norm, move_into([layer.qkv]))
        routers = [layer.router] if layer.router else []
        _divide(layer.mlp_norm, move_into([*routers, *(mlp.up for mlp in layer.mlps)]))
        if decoder.is_gated:  # only a gated MLP's inner channels are linear in some weights
            for mlp in layer.mlps:
                factor = move_into([mlp.down])
                mlp.up.divide_outputs(torch.cat([torch.ones_like(factor), factor]))


def _divide(norm: Norm, factor: torch.Tensor) -> None:
    norm.weight = norm.weight / factor
    norm.bias = None if norm.bias is None else norm.bias / factor


def _floored(squares: torch.Tensor) -> torch.Tensor:
    """A channel that is silent here may not be on other texts."""
    return squares.clamp(min=max(0.01 * float(squares.median()), 1e-20))


def _squares(
    decoder: Decoder, original: Original, calibration: list[list[int]]
) -> dict[Linear, torch.Tensor]:
    """For each input of a matrix, the sum of its squares and that of its weights', in the cache."""
    source, rows = original.source, calibration[:_ROWS]
    if original.is_large:
        rows = [shortened(row, _TOKENS_OF_A_LARGE_MODEL) for row in rows[:_ROWS_OF_A_LARGE_MODEL]]
    routers = [layer.router for layer in decoder.layers if layer.router]
    linears = [*routers, *decoder.matrices]
    experts = {mlp.down for layer in decoder.layers if layer.router for mlp in layer.mlps}

    def make(folder: Path) -> None:
        found = {}

        def add(linear: Linear, x: torch.Tensor) -> None:
            found[linear] = torch.stack([_column_squares(x), _column_squares(linear.read())])
            if not found[linear].isfinite().all():
                raise source.not_finite()
            if linear in experts and len(x) < FEWEST_TOKENS:
                found[linear].fill_(1)  # which leaves it as it is

        watch(original, linears, rows, add, "calibrating")
        torch.save([found[linear] for linear in linears], folder / _FILE)

    key = conversions.identity(source) | {"prompts": rows}
    folder = cache.entry("smoothing", key, make, model=source.job.model.name)
    return dict(zip(linears, torch.load(folder / _FILE, weights_only=True), strict=True))


def _column_squares(matrix: torch.Tensor) -> torch.Tensor:
    """A few rows at a time, whose squares stay in the CPU's cache."""
    return torch.stack([rows.square().sum(0) for rows in matrix.split(512)]).sum(0)
