"""Linear layers for a decode step, which is bound by memory bandwidth and not by compute."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

# A core reads memory faster as several streams than as one.
_STREAMS = 4
_TOP_BYTE = 2**24
_BLOCK_ROWS = 4096  # that are turned into floats at a time, so that they stay in the CPU's cache


class Streamed(torch.nn.Module):
    """Shares its weights with the layer that it replaces, unless they must be transposed."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = _parameter(weight), bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (torch.compiler.is_compiling() and x.is_cpu and is_one_row(x)):
            return self._product(x)
        sums = self._sums(x.reshape(-1).float())
        sums = sums if self.bias is None else sums + self.bias
        return sums.to(x.dtype).view(*x.shape[:-1], -1)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def _sums(self, x: torch.Tensor) -> torch.Tensor:
        """Inductor compiles this to a loop that reads weights as stored and sums in FP32."""
        x = _stored(x)
        return torch.cat([(stream.float() * x).sum(-1) for stream in _streams(self.weight)], -1)


class Int8(Streamed):
    """int8 weights and float arithmetic, with a scale for each row and column, on the CPU."""

    rows: torch.Tensor
    columns: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        weight = weight.detach()
        # Without its own scale, one large column would coarsen every row.
        norms = torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32)
        columns = (norms / len(weight) ** 0.5).clamp(min=1e-12)
        levels, rows = torch.empty_like(weight, dtype=torch.int8), columns.new_empty(len(weight))
        blocks = _in_floats(weight), levels.split(_BLOCK_ROWS), rows.split(_BLOCK_ROWS)
        for floats, block_levels, scales in zip(*blocks, strict=True):
            largest = torch.linalg.vector_norm(floats.div_(columns), torch.inf, dim=1)
            scales.copy_(largest.clamp(min=1e-12) / 127)
            block_levels.copy_(floats.div_(scales[:, None]).round_())
        super().__init__(levels.contiguous(), bias)
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        # In FP32, since the sums of unscaled weights would overflow fp16.
        scaled = x * self.columns
        if torch.compiler.is_compiling():
            blocks: Iterator[torch.Tensor] = (b.float() for b in self.weight.split(_BLOCK_ROWS))
        else:
            blocks = _in_floats(self.weight)
        sums = torch.cat([scaled @ block.T for block in blocks], -1) * self.rows
        return (sums if self.bias is None else sums + self.bias).to(x.dtype)

    def _sums(self, x: torch.Tensor) -> torch.Tensor:
        """Reads four weights as one int32, since Inductor is slow to load int8 on AVX2."""
        x = x * self.columns
        if self.in_features % 4:
            return super()._sums(x) * self.rows
        parts = [_stored(x[byte::4] / _TOP_BYTE) for byte in range(4)]

        def sums(words: torch.Tensor) -> torch.Tensor:
            # A weight that is moved to the top byte has its sign in the right place.
            moved = (words << 8 * (3 - byte) & -_TOP_BYTE for byte in range(4))
            a, b, c, d = (top.float() * part for top, part in zip(moved, parts, strict=True))
            return (a + b + c + d).sum(-1)

        return torch.cat(list(map(sums, _streams(self.weight.view(torch.int32))))) * self.rows


def replace(model: torch.nn.Module, kind: Callable[[Any, Any], torch.nn.Module]) -> None:
    """Replaces each plain linear layer with `kind(weight, bias)`, and frees it before the next."""
    for name in [name for name, _ in model.named_children()]:
        layer = model.get_submodule(name)
        if type(layer) is torch.nn.Linear:
            setattr(model, name, kind(layer.weight, layer.bias))
        elif type(layer).__name__ == "Conv1D":  # GPT-2's, which holds its weights transposed
            setattr(model, name, kind(layer.get_parameter("weight").T.contiguous(), layer.bias))
        else:
            replace(layer, kind)


def _in_floats(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields each block of rows in the same FP32 buffer. malloc would not reuse a freed one."""
    buffer = torch.empty_like(weight[:_BLOCK_ROWS], dtype=torch.float32)
    for block in weight.split(_BLOCK_ROWS):
        yield buffer[: len(block)].copy_(block)


def _streams(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return weight.chunk(_STREAMS if len(weight) % _STREAMS == 0 else 1)


def _stored(x: torch.Tensor) -> torch.Tensor:
    """Otherwise Inductor computes `x` again for every weight."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(x, (1,))


def _parameter(weight: torch.Tensor) -> torch.nn.Parameter:
    if isinstance(weight, torch.nn.Parameter):
        return weight
    return torch.nn.Parameter(weight.detach(), requires_grad=False)


def is_one_row(x: torch.Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(x.numel() == x.shape[-1]))
