"""Counts the values that a model holds, quantized or not."""

import torch


def count_parameters(model: torch.nn.Module) -> tuple[int, int, int]:
    """Returns the counts of quantized, all and embedding parameters."""
    tables = {id(m.weight): m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    quantized = (w for w in model.parameters() if w.itemsize == 1 or not w.is_floating_point())
    return (
        sum(map(count_values, quantized)),
        sum(map(count_values, model.parameters())),
        sum(map(count_values, tables.values())),
    )


def count_values(parameter: torch.Tensor) -> int:
    """A packed parameter, of bitsandbytes or of `packed`, knows how many it stands for."""
    if state := getattr(parameter, "quant_state", None):
        return int(torch.Size(state.shape).numel())
    return getattr(parameter, "value_count", parameter.numel())
