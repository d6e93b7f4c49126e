"""Linear layers on PyTorch's kernels for int8, int4 and FP8, which read the weights as stored.

The kernels are private operators, since the public interface to them is torchao.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch

from runner.backends.pytorch import linear
from runner.errors import UnsupportedError

if TYPE_CHECKING:
    from runner.backends.harness import Harness

# The least compute capability of each format's kernel, and the first cards that had it.
_FIRST_GPUS = {"int8": ((7, 0), "Volta"), "int4": ((8, 0), "Ampere"), "fp8": ((8, 9), "Ada")}
FORMATS = tuple(_FIRST_GPUS)
_FP8 = torch.float8_e4m3fn
_LEAST_SCALE = 1e-12
_INNER_K_TILES = 8  # of 16 columns each. With 8, a thread loads 16 bytes at once
INT4_COLUMNS = 16 * _INNER_K_TILES  # the int4 kernel takes a multiple of these


class Packed(torch.nn.Module, ABC):
    """Pads the weights with zeros to the sizes that its kernel takes."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, columns: int = 16) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._column_multiple, self.bias = columns, bias
        # Models such as T5 cast a layer's input to the type of its `weight`.
        self.register_buffer("weight", weight.new_empty(0), persistent=False)
        packed = self._pack(_padded(weight.detach(), 16, columns))
        self.packed = torch.nn.Parameter(packed, requires_grad=False)
        self.packed.value_count = weight.numel()  # type: ignore[attr-defined]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = _padded(x.reshape(-1, self.in_features), 1, self._column_multiple)
        sums = self._product(rows.contiguous())[:, : self.out_features]
        if self.bias is not None:
            sums = sums + self.bias
        return sums.to(x.dtype).contiguous().view(*x.shape[:-1], self.out_features)

    @abstractmethod
    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the narrow weights, and registers their scales as buffers."""

    @abstractmethod
    def _product(self, x: torch.Tensor) -> torch.Tensor:
        """Multiplies a contiguous matrix by the weights."""


class Int8(Packed):
    """The weights of `linear.Int8`, on a GPU.

    `_weight_int8pack_mm` is not used: on CUDA it gives each output to one thread, whose reads
    do not coalesce.
    """

    rows: torch.Tensor
    columns: torch.Tensor

    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        rounded = linear.Int8(weight, None)
        self.register_buffer("rows", rounded.rows)
        self.register_buffer("columns", rounded.columns)
        return rounded.weight.detach()

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        x = x * self.columns
        if torch.compiler.is_compiling() and linear.is_one_row(x):
            # Inductor makes one kernel of this, which converts each weight in a register.
            return (self.packed.float() * x).sum(-1)[None] * self.rows
        return self._integer_product(x) * self.rows

    def _integer_product(self, x: torch.Tensor) -> torch.Tensor:
        """Splits each activation into two int8 digits, which keep 15 bits of a row's largest."""
        scales = _row_scales(x, 127)
        x, count = x / scales, x.shape[0]
        high = x.round()
        digits = torch.cat([high, ((x - high) * 254).round()]).to(torch.int8)
        sums = int8_product(digits, self.packed)
        return (sums[:count] + sums[count:] / 254) * scales


class Int4(Packed):
    """A weight is (level - 8) * scale + offset, with a scale and an offset for each block.

    It multiplies in bf16. The GPU's kernel has no other type, and the CPU's vectorizes no other.
    """

    scales_and_offsets: torch.Tensor  # blocks x outputs x 2

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, block_size: int) -> None:
        self._block_size = block_size
        super().__init__(weight, bias, max(block_size, INT4_COLUMNS))

    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        blocks = weight.float().unflatten(1, (-1, self._block_size))
        least, most = blocks.aminmax(dim=2, keepdim=True)
        # The levels are chosen for the scales as they are stored, which bf16 rounds.
        scales = ((most - least) / 15).bfloat16()
        offsets = (least + 8 * scales.float()).bfloat16()
        steps = (blocks - offsets) / scales.float().clamp(min=_LEAST_SCALE)
        levels = (steps.round() + 8).clamp(0, 15).flatten(1)
        pairs = torch.cat([scales, offsets], 2).transpose(0, 1).contiguous()
        self.register_buffer("scales_and_offsets", pairs)
        return pack_int4(levels)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return int4_product(x, self.packed, self._block_size, self.scales_and_offsets)


class Fp8(Packed):
    """E4M3 weights and activations. Each token has its own scale, so a batch changes no answer."""

    rows: torch.Tensor
    one: torch.Tensor

    def _pack(self, weight: torch.Tensor) -> torch.Tensor:
        levels, scales = _in_fp8(weight)
        self.register_buffer("rows", scales.flatten())
        self.register_buffer("one", scales.new_ones(()))
        return levels

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        levels, scales = _in_fp8(x)
        return fp8_product(levels, self.packed, self.one) * scales * self.rows


def pack_int4(levels: torch.Tensor) -> torch.Tensor:
    """Takes outputs x inputs, from 0 to 15."""
    if levels.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(levels.int(), _INNER_K_TILES)
    nibbles = levels.to(torch.uint8)
    two_in_a_byte = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
    return torch._convert_weight_to_int4pack(two_in_a_byte.contiguous(), _INNER_K_TILES)


def int4_product(
    x: torch.Tensor, packed: torch.Tensor, block_size: int, scales_and_offsets: torch.Tensor
) -> torch.Tensor:
    kernel = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    return kernel(x.bfloat16(), packed, block_size, scales_and_offsets)


def int8_product(levels: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """On CUDA, the kernel takes no fewer than 17 rows."""
    count = levels.shape[0]
    padded = torch.nn.functional.pad(levels, (0, 0, 0, -count % 32))
    return torch._int_mm(padded, weight.T)[:count]


def fp8_product(levels: torch.Tensor, weight: torch.Tensor, one: torch.Tensor) -> torch.Tensor:
    """The kernels that take a scale for each row differ by GPU, and some give only bf16."""
    return torch._scaled_mm(levels, weight.T, one, one, out_dtype=torch.float32)


def convert(model: Any, format: str, block_size: int = 32) -> None:
    """Replaces the linear layers. A head gets int8, since its errors reach the logits whole."""
    if reason := missing_kernel(format, next(model.parameters(), torch.empty(0)).device):
        raise UnsupportedError(reason)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None

    def int8(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
        return linear.Int8(weight, bias) if weight.is_cpu else Int8(weight, bias)

    def narrow(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
        if format == "int8" or weight is getattr(head, "weight", None):
            return int8(weight, bias)
        return Int4(weight, bias, block_size) if format == "int4" else Fp8(weight, bias)

    linear.replace(getattr(model, "base_model", model), narrow)
    linear.replace(model, int8)


def missing_kernel(format: str, device: torch.device) -> str | None:
    """Returns why the device cannot run this format, with the fix, or None."""
    least, generation = _FIRST_GPUS[format]
    needs = f"a GPU of compute capability {least[0]}.{least[1]} ({generation}) or higher"
    if device.type != "cuda":
        # The CPU's FP8 operator turns all the weights into floats at each call.
        return f"fp8 needs {needs}. On the CPU, use int8." if format == "fp8" else None
    if (found := torch.cuda.get_device_capability(device)) < least:
        return f"{format} needs {needs}, and this one has {found[0]}.{found[1]}. Use fp16."
    return None


def cannot_run(harness: Harness) -> str | None:
    """`missing_kernel` for a job, before its weights are loaded."""
    return missing_kernel(harness.job.precision.format, torch.device(harness.device.name))


def _padded(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    return torch.nn.functional.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _row_scales(matrix: torch.Tensor, largest_level: float) -> torch.Tensor:
    largest = matrix.abs().amax(1, keepdim=True).float()
    return largest.clamp(min=_LEAST_SCALE) / largest_level


def _in_fp8(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = _row_scales(matrix, torch.finfo(_FP8).max)
    return (matrix / scales).to(_FP8), scales
