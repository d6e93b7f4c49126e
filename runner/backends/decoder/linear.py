"""A decoder's matrix, and the modules of transformers that it is read from."""

from dataclasses import dataclass, field
from typing import Any

import torch

from runner.backends.decoder import blocks


@dataclass(eq=False)
class Linear:
    """One matrix product. Layers that read the same input are stacked into one."""

    weight: torch.Tensor  # outputs x inputs
    bias: torch.Tensor | None
    modules: list[torch.nn.Module]  # transformers' own, which calibration watches
    name: str = ""  # as `precision.layers` has it
    sources: list[str] = field(default_factory=list)  # the modules' paths in the model
    # What `prepare` has divided the modules' inputs and outputs by, channel by channel.
    input_scale: torch.Tensor | float = 1.0
    output_scale: torch.Tensor | float = 1.0
    hessian: torch.Tensor | None = None  # of its inputs, while GPTQ rounds it
    rounded: Any = None  # what GPTQ has made of it

    def read(self) -> torch.Tensor:
        """Returns the weight's values, in FP32."""
        return self.weight

    def to_blocks(self, bits: int, size: int) -> blocks.Blocks:
        return blocks.to_blocks(self.weight, bits, size, self.hessian)


def stacked(*modules: Any) -> Linear:
    first = modules[0]
    weight = torch.cat([m.weight.data for m in modules]) if modules[1:] else first.weight.data
    bias = None if first.bias is None else torch.cat([m.bias.data for m in modules])
    return Linear(weight, bias, list(modules))


def transposed(module: Any) -> Linear:
    """GPT-2 stores inputs x outputs."""
    return Linear(module.weight.data.T, module.bias.data, [module])
