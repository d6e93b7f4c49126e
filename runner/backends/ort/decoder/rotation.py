"""The weights of the recipe `rotated`, mixed by a Hadamard matrix and rounded."""

import math
from dataclasses import dataclass

import torch

from runner.backends.decoder.blocks import Blocks, to_blocks

_GROUP = 32


@dataclass
class Rows:
    """Signed levels with a scale and a zero point for each output, for a plain integer product."""

    levels: torch.Tensor  # outputs x inputs
    scales: torch.Tensor
    zeros: torch.Tensor


@dataclass
class Rotated:
    rotation: torch.Tensor  # for each group of inputs
    integers: Blocks | Rows


def quantize(weight: torch.Tensor, bits: int, block_size: int | None) -> Rotated:
    rotation = torch.ones(1, 1)
    while len(rotation) < math.gcd(weight.shape[1], _GROUP):
        rotation = torch.kron(rotation, torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2))
    mixed = (weight.reshape(-1, len(rotation)) @ rotation).view(weight.shape)
    integers = to_blocks(mixed, bits, block_size) if block_size else _to_rows(mixed, bits)
    return Rotated(rotation, integers)


def _to_rows(weight: torch.Tensor, bits: int) -> Rows:
    low, high, half = weight.amin(1).clamp(max=0), weight.amax(1).clamp(min=0), 2 ** (bits - 1)
    scales = ((high - low) / (2 * half - 1)).clamp(min=1e-30)
    zeros = (-low / scales).round() - half
    levels = (weight / scales[:, None]).add_(zeros[:, None]).round_().clamp_(-half, half - 1)
    return Rows(levels.to(torch.int8), scales, zeros.to(torch.int8))
