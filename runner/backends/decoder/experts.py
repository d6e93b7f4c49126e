"""Gives each expert of a mixture plain modules, which can be read and watched as an MLP's are."""

from typing import Any

import torch
from torch import nn


def unfuse(model: Any) -> None:
    """transformers 5 holds all of a layer's experts in two tensors. The modules are their views."""
    for module in list(model.modules()):
        fused = getattr(module, "experts", None)
        if fused is not None and hasattr(fused, "gate_up_proj"):
            pairs = zip(fused.gate_up_proj.data, fused.down_proj.data, strict=True)
            module.experts = _Experts(_Expert(up, down, fused.act_fn) for up, down in pairs)


class _Expert(nn.Module):
    def __init__(self, gate_and_up: torch.Tensor, down: torch.Tensor, activation: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = map(_linear, gate_and_up.chunk(2))
        self.down_proj, self.act_fn = _linear(down), activation

    def forward(self, x: torch.Tensor) -> Any:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class _Experts(nn.ModuleList):
    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Calls an expert that no token chose too, so that its hooks run in every pass."""
        total = torch.zeros_like(x)
        for index, expert in enumerate(self):
            tokens, ranks = torch.where(chosen == index)
            total.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, ranks, None])
        return total


def _linear(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear
