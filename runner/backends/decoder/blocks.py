"""Turns a weight matrix into blocks of integers, each with a scale."""

from dataclasses import dataclass

import torch

from runner.backends.decoder import gptq

# Of the scale that fits a block's largest weight exactly. With 16 levels, another often errs less.
_SCALE_FACTORS = (0.94, 1.06)
_WEIGHTS_AT_ONCE = 2**18  # to round to the nearest level, within the CPU's cache


@dataclass
class Blocks:
    """A weight is (level - zero) x scale. A byte's first level is in its lowest bits.

    A block of 10 bits has the upper byte of each level, and then the two lowest bits of each.
    """

    packed: torch.Tensor  # outputs x blocks x bytes
    scales: torch.Tensor  # outputs x blocks
    bits: int
    size: int
    zeros: torch.Tensor | None = None  # outputs x blocks, a byte each. None is the middle level
    order: torch.Tensor | None = None  # the input that each stored column multiplies

    @property
    def nbytes(self) -> int:
        stored = (self.packed, self.scales, self.zeros, self.order)
        return sum(values.nbytes for values in stored if values is not None)

    def times(self, x: torch.Tensor, int8_activations: bool) -> torch.Tensor:
        """What an engine's product gives for tokens x inputs."""
        levels = self.packed
        if self.bits == 4:
            levels = from_bytes(levels, 4)
        elif self.bits == 10:
            levels = levels[..., : self.size].short() << 2 | from_bytes(levels[..., self.size :], 2)
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros[..., None]
        weight = levels.float().sub_(zeros).mul_(self.scales[..., None])
        if self.order is not None:
            x = x[:, self.order]
        x = _in_blocks(x, self.size)
        if int8_activations:
            x = in_levels(x, 0xFFFF // self.size if self.bits == 10 else 127)
        return x.flatten(1) @ weight.flatten(1).T


def in_bytes(levels: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs levels of 2, 4 or 8 bits along the last axis."""
    count = 8 // bits
    packed = levels[..., ::count]
    for place in range(1, count):
        packed = packed | levels[..., place::count] << bits * place
    return packed


def from_bytes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    places = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(places, -1).flatten(-2)


def in_levels(x: torch.Tensor, top: int) -> torch.Tensor:
    """Rounds activations as the engines do, with a scale for each run along the last axis."""
    steps = x.abs().amax(-1, keepdim=True) / top
    return (x / steps).nan_to_num_().round_() * steps


def to_blocks(
    weight: torch.Tensor, bits: int, size: int, hessian: torch.Tensor | None = None
) -> Blocks:
    """Rounds by GPTQ where there is a `hessian`, and else to the nearest level."""
    outputs, count = len(weight), -(-weight.shape[1] // size)
    packed = torch.empty(outputs, count, size * bits // 8, dtype=torch.uint8)
    scales, zero = torch.empty(outputs, count), 2 ** (bits - 1)
    by_gptq = None if hessian is None else gptq.Gptq(hessian)
    for rows in row_slices(weight, gptq.WEIGHTS_AT_ONCE if by_gptq else _WEIGHTS_AT_ONCE):
        blocks = _in_blocks(weight[rows], size)
        # There is one more level below zero than above. The scale's sign gives it to the largest.
        own = _largest(blocks) / -zero
        if hessian is not None and bits == 4:
            importance = _in_blocks(gptq.damped_diagonal(hessian)[None], size)
            own = _best_scales(blocks, own, zero, importance)
        if by_gptq:
            # A block of zeros has the scale 0, which nothing can be divided by.
            steps = own.where(own != 0, 1e-30).expand_as(blocks).flatten(1)[:, : weight.shape[1]]
            bounds = torch.tensor(-zero), torch.tensor(zero - 1)
            levels = _in_blocks(by_gptq.levels(weight[rows], steps, bounds), size)
        else:
            levels = _nearest(blocks, own, zero)
        levels = levels.add_(zero).to(torch.int32)  # on the way to bytes, which is faster
        if bits == 10:
            packed[rows] = torch.cat([levels >> 2, in_bytes(levels & 3, 2)], -1)
        else:
            packed[rows] = in_bytes(levels.byte(), bits)
        scales[rows] = own[..., 0]
    return Blocks(packed, scales, bits, size)


def row_slices(matrix: torch.Tensor, weights: int) -> list[slice]:
    """Splits the rows into runs of about so many weights."""
    rows = max(1, weights // matrix.shape[1])
    return [slice(first, first + rows) for first in range(0, len(matrix), rows)]


def _in_blocks(matrix: torch.Tensor, size: int) -> torch.Tensor:
    if padding := -matrix.shape[1] % size:
        matrix = torch.nn.functional.pad(matrix, (0, padding))
    return matrix.reshape(len(matrix), -1, size)


def _largest(blocks: torch.Tensor) -> torch.Tensor:
    """Each block's first value of the largest size. `argmax` is slow, so it settles only ties."""
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    largest, is_tie = high.where(high > -low, low), (high == -low)[..., 0]
    tied = blocks[is_tie]
    largest[is_tie] = tied.gather(-1, tied.abs().argmax(-1, keepdim=True))
    return largest


def _nearest(blocks: torch.Tensor, scales: torch.Tensor, zero: int) -> torch.Tensor:
    return (blocks / scales).nan_to_num_().round_().clamp_(-zero, zero - 1)


def _best_scales(
    blocks: torch.Tensor, scales: torch.Tensor, zero: int, importance: torch.Tensor
) -> torch.Tensor:
    tried = torch.stack([scales, *(scales * factor for factor in _SCALE_FACTORS)], -1)
    errors = [
        _nearest(blocks, own, zero).mul_(own).sub_(blocks).square_().mul_(importance).sum(-1, True)
        for own in tried.unbind(-1)
    ]
    return tried.gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))[..., 0]
