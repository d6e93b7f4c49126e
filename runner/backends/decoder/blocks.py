"""Turns a weight matrix into blocks of integers, each with a scale."""

from dataclasses import dataclass

import torch


@dataclass
class Blocks:
    """Unsigned levels, whose middle one is zero. Of two in a byte, the first is the lower half."""

    packed: torch.Tensor  # outputs x blocks x bytes
    scales: torch.Tensor  # outputs x blocks
    bits: int
    size: int


def to_blocks(weight: torch.Tensor, bits: int, size: int) -> Blocks:
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % size))
    blocks, zero = padded.reshape(len(weight), -1, size), 2 ** (bits - 1)
    # There is one more level below zero than above. The scale's sign gives it to the largest value.
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -zero
    levels = (blocks / scales).nan_to_num_().round_().add_(zero).clamp_(max=2 * zero - 1).byte()
    packed = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    return Blocks(packed, scales[..., 0], bits, size)
