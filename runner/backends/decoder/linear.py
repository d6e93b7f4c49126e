"""A decoder's matrix, and the modules of transformers that it is read from."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from runner.backends.decoder import blocks


@dataclass(eq=False)
class Linear:
    """One matrix product. Layers that read the same input are stacked into one."""

    # Outputs x inputs. Outside a scheme's `round`, it may be a meta tensor: `read` has the values.
    weight: torch.Tensor
    bias: torch.Tensor | None
    modules: list[torch.nn.Module]  # transformers' own, which calibration watches
    name: str = ""  # as `precision.layers` has it
    sources: list[str] = field(default_factory=list)  # the modules' paths in the model
    # What `prepare` has divided the modules' inputs and outputs by, channel by channel.
    input_scale: torch.Tensor | None = None
    output_scale: torch.Tensor | None = None
    hessian: torch.Tensor | None = None  # of its inputs, while GPTQ rounds it
    rounded: Callable[[], Any] | None = None  # reads its integers, where they exist already
    on_read: Callable[[], None] | None = None  # for the progress

    def read(self) -> torch.Tensor:
        """Returns the weight's values, in FP32. Keep them no longer than they are needed."""
        if self.on_read:
            self.on_read()
        if not self.weight.is_meta:
            return self.weight
        values, first = torch.empty(self.weight.shape), 0
        for part in map(weight_of, self.modules):
            values[first : first + len(part)] = part
            first += len(part)
        if self.input_scale is not None:
            values *= self.input_scale
        if self.output_scale is not None:
            values /= self.output_scale[:, None]
        return values

    def loaded(self, hessian: torch.Tensor | None = None) -> "Linear":
        """A copy that holds its values."""
        return dataclasses.replace(self, weight=self.read(), hessian=hessian, on_read=None)

    def divide_inputs(self, factors: torch.Tensor) -> None:
        """Makes up for inputs that come divided by `factors`."""
        self.weight, self.input_scale = self.weight.to("meta"), factors

    def divide_outputs(self, factors: torch.Tensor) -> None:
        self.weight, self.output_scale = self.weight.to("meta"), factors
        self.bias = None if self.bias is None else self.bias / factors

    def inputs_from(self, given: torch.Tensor) -> torch.Tensor:
        """Returns its tokens x inputs, where its modules are `given` these."""
        x = given.flatten(0, -2)
        return x if self.input_scale is None else x / self.input_scale

    def to_blocks(self, bits: int, size: int) -> blocks.Blocks:
        return blocks.to_blocks(self.read(), bits, size, self.hessian)


def stacked(*modules: Any) -> Linear:
    first = modules[0]
    weight = first.weight.data
    if modules[1:]:
        outputs = sum(len(module.weight) for module in modules)
        weight = torch.empty(outputs, weight.shape[1], device="meta")
    bias = None if first.bias is None else torch.cat([m.bias.data for m in modules])
    return Linear(weight, bias, list(modules))


def transposed(module: Any) -> Linear:
    """GPT-2 stores inputs x outputs."""
    return Linear(module.weight.data.T, module.bias.data, [module])


def weight_of(module: Any) -> torch.Tensor:
    """Outputs x inputs, in the type that it was saved in. `Original` gives the `read_weight`."""
    values = module.read_weight() if module.weight.is_meta else module.weight.data
    return values.T if isinstance(module, transformers.Conv1D) else values


def times(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x @ weight.T in FP32, by oneDNN. PyTorch's own choice, MKL, leaves out AMD's AVX-512."""
    if not (x.numel() and weight.is_contiguous() and torch.backends.mkldnn.is_available()):
        return x @ weight.T
    return torch.nn.functional.linear(x.to_mkldnn(), weight).to_dense()
