"""Linear layers that hold a published checkpoint's levels and scales as they were saved."""

from typing import Any

import torch

from runner.backends.pytorch import packed
from runner.models.published.config import Activations
from runner.models.published.matrix import Matrix
from runner.system import machine

_FP8 = torch.float8_e4m3fn
_BLOCK_VALUES = 2**18  # that are turned into floats at a time, so that they stay in a CPU's cache


def layer(matrix: Matrix, bias: Any, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    """On a kernel of PyTorch's where one does the checkpoint's arithmetic in the job's `dtype`."""
    format, activations = matrix.layout.format, matrix.layout.activations
    if packed.missing_kernel(format, device):
        return Widened(matrix, bias, dtype, device)
    if format == "int4" and dtype == torch.bfloat16 and matrix.block_size and not activations:
        return Int4(matrix, bias, dtype, device)
    if activations and activations.format == format and activations.is_symmetric:
        has_row_scales = matrix.scales.shape[1] == 1 and activations.strategy != "group"
        # Without VNNI, the CPU's integer product is a plain loop.
        is_fast = device.type == "cuda" or not machine.int8_overflows()
        if has_row_scales and matrix.zeros is None and is_fast:
            return EightBit(matrix, bias, dtype, device)
    return Widened(matrix, bias, dtype, device)


class Stored(packed.Packed):
    order: torch.Tensor | None
    input_scale: torch.Tensor | None
    input_zero: torch.Tensor | None

    def __init__(self, matrix: Matrix, bias: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._matrix, self._layout = matrix, matrix.layout
        super().__init__(matrix.levels.view(torch.int8).to(device), bias, self._columns(matrix))
        del self._matrix
        self.weight = torch.empty(0, dtype=dtype)
        for name in ("order", "input_scale", "input_zero"):
            self.register_buffer(name, getattr(matrix, name))
        self.to(device)

    def _columns(self, matrix: Matrix) -> int:
        """The inputs are padded to a multiple of these."""
        return 16

    def _ordered(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.order is None else x.index_select(-1, self.order)

    def _rounded(self, x: torch.Tensor, how: Activations) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the levels less their zero, and their scales, as compressed-tensors has them."""
        scale, zero = self.input_scale, self.input_zero
        if scale is None:
            scale, zero = _dynamic_scale(x, how)
        if how.format == "fp8":
            limit = torch.finfo(_FP8).max
            return (x / scale).clamp(-limit, limit).to(_FP8), scale
        if zero is None:
            return (x / scale).clamp(-128, 127).round(), scale
        return (x / scale + zero).clamp(-128, 127).round() - zero, scale


class Widened(Stored):
    """For weights that no kernel takes. Each call turns them into floats, some rows at a time."""

    scales: torch.Tensor  # outputs x groups x 1
    zeros: torch.Tensor | None

    def _columns(self, matrix: Matrix) -> int:
        return matrix.group_size * (2 if matrix.group_size % 2 else 1)

    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        matrix = self._matrix
        scales, zeros = _in_blocks(matrix, matrix.group_size, weight)
        if self._layout.format == "fp8":
            scales = scales * 256  # see `_levels`
        self.register_buffer("scales", scales[..., None])
        self.register_buffer("zeros", None if matrix.zeros is None else zeros[..., None])
        if self._layout.format != "int4":
            return weight.clone()  # of the mapped file
        left, right = weight.chunk(2, 1)
        return left << 4 | right & 15

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dtype, x = x.dtype, x.float()
        if how := self._layout.activations:
            groups = x.unflatten(-1, (-1, how.group_size)) if how.group_size else x
            levels, scales = self._rounded(groups, how)
            x = (levels.float() * scales).view(x.shape)
        return super().forward(self._ordered(x)).to(dtype)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        count = len(self.packed) if x.is_cuda else max(16, _BLOCK_VALUES // x.shape[1])
        sums = []
        for start in range(0, len(self.packed), count):
            rows = slice(start, start + count)
            weight = self._levels(self.packed[rows]).unflatten(1, (self.scales.shape[1], -1))
            if self.zeros is not None:
                weight -= self.zeros[rows]
            sums.append(x @ weight.mul_(self.scales[rows]).flatten(1).T)
        return torch.cat(sums, 1)

    def _levels(self, stored: torch.Tensor) -> torch.Tensor:
        if self._layout.format == "int4":
            return torch.cat([stored >> 4, stored << 4 >> 4], 1).float()
        if self._layout.format == "int8":
            return stored.float()
        # In the bits of an fp16, an FP8 value is a 256th of itself. A cast is five times as slow.
        return (stored.short() << 7 & ~0x4000).view(torch.float16).float()


class Int4(Stored):
    """As `packed.Int4`. The kernel takes the scales in bf16."""

    scales_and_offsets: torch.Tensor

    def _columns(self, matrix: Matrix) -> int:
        return packed.INT4_COLUMNS

    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        assert self._matrix.block_size
        self._block_size = self._matrix.block_size
        scales, zeros = _in_blocks(self._matrix, self._block_size, weight)
        pairs = torch.stack([scales, -scales * zeros], 2).transpose(0, 1)
        self.register_buffer("scales_and_offsets", pairs.bfloat16().contiguous())
        return packed.pack_int4(weight + 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(self._ordered(x))

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return packed.int4_product(x, self.packed, self._block_size, self.scales_and_offsets)


class EightBit(Stored):
    """Weights with a scale for each output, times activations in the same int8 or FP8."""

    rows: torch.Tensor
    one: torch.Tensor

    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        scales, _ = _in_blocks(self._matrix, weight.shape[1], weight)
        self.register_buffer("rows", scales.flatten())
        self.register_buffer("one", scales.new_ones(()))
        return weight.clone().view(self._matrix.levels.dtype)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        assert self._layout.activations
        levels, scales = self._rounded(x.float(), self._layout.activations)
        if levels.dtype == _FP8:
            return packed.fp8_product(levels, self.packed, self.one) * scales * self.rows
        return packed.int8_product(levels.to(torch.int8), self.packed) * scales * self.rows


def _in_blocks(matrix: Matrix, size: int, padded: torch.Tensor) -> list[torch.Tensor]:
    """The scales and the zeros, for levels that have been padded."""
    rows = (0, 0, 0, len(padded) - len(matrix.levels))
    return [torch.nn.functional.pad(part, rows) for part in matrix.in_blocks(size, padded.shape[1])]


def _dynamic_scale(x: torch.Tensor, how: Activations) -> tuple[torch.Tensor, torch.Tensor | None]:
    least, most = x.aminmax() if how.strategy == "tensor" else x.aminmax(dim=-1, keepdim=True)
    least, most = least.clamp(max=0), most.clamp(min=0)
    if how.is_symmetric:
        scale = most.maximum(-least) / (torch.finfo(_FP8).max if how.format == "fp8" else 127.5)
        return scale.where(scale != 0, 1), None
    scale = (most - least) / 255
    scale = scale.where(scale != 0, 1)
    return scale, (-128 - least / scale).clamp(-128, 127).round()
