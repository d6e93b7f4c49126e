"""Linear layers for a decode step, which spends its time reading weights and not multiplying."""

from collections.abc import Callable
from typing import Any

import torch

# A core fetches from several places at once faster than from one.
_STREAMS = 4


class Streamed(torch.nn.Module):
    """Shares its weights with the layer that it stands for, unless they must be transposed."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = _parameter(weight), bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (torch.compiler.is_compiling() and x.is_cpu and _is_one_row(x)):
            return self._product(x)
        sums = self._sums(x.reshape(-1).float())
        sums = sums if self.bias is None else sums + self.bias
        return sums.to(x.dtype).view(*x.shape[:-1], -1)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def _sums(self, x: torch.Tensor) -> torch.Tensor:
        """Becomes a loop of Inductor's own, which reads weights as stored and sums in FP32."""
        from torch._inductor.inductor_prims import force_stride_order

        x = force_stride_order(x, (1,))  # or its formula would be worked out for every weight
        parts = self.weight.chunk(_STREAMS if self.out_features % _STREAMS == 0 else 1)
        return torch.cat([(part.float() * x).sum(-1) for part in parts], -1)


class Int8(Streamed):
    """int8 weights and float arithmetic, with a scale for each row and each column."""

    rows: torch.Tensor
    columns: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        # Without its own scale, one large column would coarsen every row.
        columns = weight.float().square().mean(0).sqrt().clamp(min=1e-12)
        even = weight / columns
        rows = even.abs().amax(1).clamp(min=1e-12) / 127
        super().__init__(even.div_(rows[:, None]).round_().to(torch.int8), bias)
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        # In FP32, since the sums of unscaled weights would overflow fp16.
        scaled = x * self.columns
        # A block at a time, so that the converted weights stay in the CPU's cache.
        blocks = self.weight.split(4096 if x.is_cpu else self.out_features)
        sums = torch.cat([scaled @ block.float().T for block in blocks], -1) * self.rows
        return (sums if self.bias is None else sums + self.bias).to(x.dtype)

    def _sums(self, x: torch.Tensor) -> torch.Tensor:
        return super()._sums(x * self.columns) * self.rows


def replace(model: torch.nn.Module, kind: Callable[[Any, Any], torch.nn.Module]) -> None:
    """Puts a `kind` in the place of each plain linear layer."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                setattr(parent, name, kind(layer.weight, layer.bias))
            elif type(layer).__name__ == "Conv1D":  # GPT-2's, which holds its weights transposed
                setattr(
                    parent, name, kind(layer.get_parameter("weight").T.contiguous(), layer.bias)
                )


def _parameter(weight: torch.Tensor) -> torch.nn.Parameter:
    if isinstance(weight, torch.nn.Parameter):
        return weight
    return torch.nn.Parameter(weight.detach(), requires_grad=False)


def _is_one_row(x: torch.Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(x.numel() == x.shape[-1]))
