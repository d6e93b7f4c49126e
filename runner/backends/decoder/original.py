"""transformers' own model, which a conversion checks against and calibrates on.

It is never whole in memory: each product reads its matrix from the checkpoint's file.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from runner.backends.decoder import experts
from runner.backends.decoder.linear import times, weight_of
from runner.backends.harness import Harness
from runner.models import mapped
from runner.models.published.weights import Weights
from runner.system import machine

_KEPT_PARAMETERS = 200_000_000  # a smaller model keeps what it has read, which saves time
_LARGE_PARAMETERS = 1_000_000_000
_PARAMETERS_PER_THREAD = 50_000_000


class Original:
    def __init__(self, source: Harness) -> None:
        self.source = source
        tensors = _tensors(source)
        self.model = mapped.empty_model(source.checkpoint)
        experts.unfuse(self.model)
        self.parameters: int = self.model.num_parameters()
        self.layers = mapped.layers_of(self.model)
        self._allows_bf16 = False
        for name, read in mapped.fill(self.model, tensors, source.warn).items():
            module = self.model.get_submodule(name.removesuffix(".weight"))
            module.read_weight = read if self.parameters > _KEPT_PARAMETERS else _kept(read)
            module.forward = functools.partial(self._product, module)

    @property
    def is_large(self) -> bool:
        """Whether a pass is so costly that calibration makes do with fewer tokens."""
        return self.parameters >= _LARGE_PARAMETERS

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        """A sum's last bit depends on the threads, and can tip a rounding. So a job's do not count.

        A large model that was saved in bf16 multiplies in it, where the CPU can.
        """
        before = torch.get_num_threads()
        wanted = math.ceil(self.parameters / _PARAMETERS_PER_THREAD)
        torch.set_num_threads(min(wanted, machine.usable_cores()))
        self._allows_bf16 = self.is_large and not self.source.device.emulates(torch.bfloat16)
        try:
            yield
        finally:
            torch.set_num_threads(before)
            self._allows_bf16 = False

    def _product(self, module: Any, x: torch.Tensor) -> Any:
        y = _Product.apply(x, module, self._allows_bf16)
        return y if module.bias is None else y + module.bias


class _Product(torch.autograd.Function):
    """Reads the weight again for the backward pass, where PyTorch would keep it."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, module: Any, allows_bf16: bool) -> torch.Tensor:
        context.module = module
        if not len(x):  # an expert that no token chose
            return x.new_empty(0, module.out_features)
        weight = weight_of(module)
        if allows_bf16 and weight.dtype == torch.bfloat16:
            return torch.nn.functional.linear(x.bfloat16(), weight).float()
        return times(x, weight.float())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradients[0] @ weight_of(context.module).float(), None, None


def _kept(read: mapped.Read) -> mapped.Read:
    return functools.cache(lambda: mapped.widened(read()))


def _tensors(source: Harness) -> Mapping[str, torch.Tensor]:
    checkpoint = source.checkpoint
    if source.job.model.random_weights:  # which only a whole model draws as the baseline does
        source.load()
        return dict(source.model.state_dict())
    if checkpoint.published:
        return Weights(checkpoint)
    return mapped.Tensors((checkpoint.merged or checkpoint).fetch_weights())
