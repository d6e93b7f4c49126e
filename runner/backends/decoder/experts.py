"""Gives each expert of a mixture plain modules, which can be read and watched as an MLP's are."""

from typing import Any

import torch
from torch import nn


def unfuse(model: Any, calls_all: bool = True) -> None:
    """transformers 5 holds all of a layer's experts in two tensors. The modules are their views.

    With `calls_all`, an expert that no token chose is called too, so that its hooks always run.
    """
    for module in list(model.modules()):
        fused = getattr(module, "experts", None)
        if fused is not None and hasattr(fused, "gate_up_proj"):
            pairs = zip(fused.gate_up_proj.data, fused.down_proj.data, strict=True)
            module.experts = _Experts(_Expert(up, down, fused.act_fn) for up, down in pairs)
            module.experts.calls_all = calls_all


class _Expert(nn.Module):
    def __init__(self, gate_and_up: torch.Tensor, down: torch.Tensor, activation: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = map(_linear, gate_and_up.chunk(2))
        self.down_proj, self.act_fn = _linear(down), activation

    def forward(self, x: torch.Tensor) -> Any:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class _Experts(nn.ModuleList):
    calls_all: bool

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(x)
        for index in range(len(self)) if self.calls_all else chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == index)
            weighted = self[index](x[tokens]) * weights[tokens, ranks, None]
            total.index_add_(0, tokens, weighted.to(total.dtype))
        return total


def _linear(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear
