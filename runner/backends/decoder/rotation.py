"""The weights of the recipe `rotated`, mixed by a Hadamard matrix and rounded."""

import math
from dataclasses import dataclass

import torch

from runner.backends.decoder import gptq
from runner.backends.decoder.blocks import Blocks, in_levels, row_slices, to_blocks

_GROUP = 32


@dataclass
class Rows:
    """Signed levels with a scale and a zero point for each output, for a plain integer product."""

    levels: torch.Tensor  # outputs x inputs
    scales: torch.Tensor
    zeros: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.levels.nbytes + self.scales.nbytes + self.zeros.nbytes

    def times(self, x: torch.Tensor, int8_activations: bool) -> torch.Tensor:
        weight = (self.levels.float() - self.zeros[:, None]) * self.scales[:, None]
        return (in_levels(x, 127) if int8_activations else x) @ weight.T


@dataclass
class Rotated:
    rotation: torch.Tensor  # for each group of inputs
    integers: Blocks | Rows

    @property
    def nbytes(self) -> int:
        return self.integers.nbytes

    def times(self, x: torch.Tensor, int8_activations: bool) -> torch.Tensor:
        return self.integers.times(_mixed(x, self.rotation), int8_activations)


def quantize(
    weight: torch.Tensor, bits: int, block_size: int | None, hessian: torch.Tensor | None = None
) -> Rotated:
    """Rounds by GPTQ where there is a `hessian`, which is that of the unmixed inputs."""
    rotation = torch.ones(1, 1)
    while len(rotation) < math.gcd(weight.shape[1], _GROUP):
        rotation = torch.kron(rotation, torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2))
    mixed = _mixed(weight, rotation)
    if hessian is not None:
        groups = _mixed(hessian, rotation).view(-1, len(rotation), len(hessian))
        hessian = (rotation.T @ groups).view(hessian.shape)
        del groups
    if block_size:
        return Rotated(rotation, to_blocks(mixed, bits, block_size, hessian))
    return Rotated(rotation, _to_rows(mixed, bits, hessian))


def _mixed(matrix: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    return (matrix.reshape(-1, len(rotation)) @ rotation).view(matrix.shape)


def _to_rows(weight: torch.Tensor, bits: int, hessian: torch.Tensor | None) -> Rows:
    low, high, half = weight.amin(1).clamp(max=0), weight.amax(1).clamp(min=0), 2 ** (bits - 1)
    scales = ((high - low) / (2 * half - 1)).clamp(min=1e-30)
    zeros = (-low / scales).round() - half
    levels = torch.empty(weight.shape, dtype=torch.int8)
    by_gptq = None if hessian is None else gptq.Gptq(hessian)
    for rows in row_slices(weight, gptq.WEIGHTS_AT_ONCE):
        if by_gptq:
            bounds = -half - zeros[rows], half - 1 - zeros[rows]
            own = by_gptq.levels(weight[rows], scales[rows, None], bounds)
        else:
            own = weight[rows] / scales[rows, None]
        levels[rows] = own.add_(zeros[rows, None]).round_().clamp_(-half, half - 1)
    return Rows(levels, scales, zeros.to(torch.int8))
