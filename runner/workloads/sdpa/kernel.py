"""One attention kernel on random inputs, with no model around it."""

from typing import TYPE_CHECKING, Any

import torch

from runner.backends.harness import DeviceHarness
from runner.backends.pytorch import attention
from runner.errors import JobError
from runner.result import Measurement
from runner.system.device import DTYPES, dtype_name

if TYPE_CHECKING:
    from runner.workloads.sdpa import Sdpa

# The math kernel materializes each head's score matrix, so the check takes a few heads at a time.
_MAX_SCORES = 2**26


class Kernel(DeviceHarness):
    def time(self, shape: "Sdpa") -> Measurement:
        self._name, self._seen = self.job.optimization.attention, set[str]()
        dtype, real = DTYPES[self.job.precision.format], shape.real_tokens
        attention.check(self._name, self.device.name, dtype)
        self.warn_if_emulated(dtype)
        self.stop_if_dry_run()
        # Drawn on the CPU, so that a seed gives the same inputs on any device.
        sizes = (3, shape.batch_size, shape.heads, shape.input_tokens, shape.head_dim)
        drawn = torch.randn(sizes, generator=torch.Generator().manual_seed(self.job.seed))
        inputs: Any = drawn.to(self.device.name, dtype).unbind()
        options = self._masking(shape)
        del drawn
        counts = {"items": shape.batch_size, "input_tokens": shape.batch_size * real}

        def call(_: None) -> torch.Tensor:
            if self._name == "eager":
                return _eager_attention(*inputs, **options)
            return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

        def count(*_: Any) -> dict[str, float]:
            return {**counts, "flops": shape.flops}

        bench = self.bench(call, count)
        with attention.only(self._name):
            with attention.watch(self._seen):
                self._output = call(None).cpu()
            measurement = self.measure(bench, [None])
        bench.within = lambda: attention.only(self._name)
        self.device.lift_limit()
        measurement.metrics["max_abs_error"] = _max_abs_error(self._output, inputs, options, real)
        measurement.metrics["padding_share"] = 1 - real / shape.input_tokens
        measurement.observed |= self._observe()
        return measurement

    def _masking(self, shape: "Sdpa") -> dict[str, Any]:
        """A kernel takes either a mask or the causal flag."""
        if shape.real_tokens == shape.input_tokens and self._name != "eager":
            return {"is_causal": shape.causal}
        positions = torch.arange(shape.input_tokens, device=self.device.name)
        mask = (positions < shape.real_tokens)[None]
        mask = mask & (positions <= positions[:, None]) if shape.causal else mask
        return {} if mask.all() else {"attn_mask": mask[None, None]}

    def _observe(self) -> dict[str, Any]:
        return {
            "device": self.device.name,
            "dtype": dtype_name(self._output.dtype),
            "threads": self.device.threads,
            "attention": attention.describe(self._name, self._seen),
        }


def _eager_attention(query: Any, key: Any, value: Any, attn_mask: Any = None) -> torch.Tensor:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = scores if attn_mask is None else scores.masked_fill(~attn_mask, -torch.inf)
    return scores.softmax(-1) @ value


def _max_abs_error(output: torch.Tensor, inputs: Any, options: dict[str, Any], real: int) -> float:
    """The largest difference from the math kernel's output, ignoring padding."""
    if not output[:, :, :real].isfinite().all():
        raise JobError("The kernel gives NaN or infinity. Use another precision.")
    heads = max(1, _MAX_SCORES // output.shape[2] ** 2)
    chunks = (tensor.flatten(0, 1)[None].split(heads, 1) for tensor in (output, *inputs))
    largest = 0.0
    with attention.only("math"):
        for actual, *operands in zip(*chunks, strict=True):
            expected = torch.nn.functional.scaled_dot_product_attention(*operands, **options).cpu()
            largest = max(largest, float((actual.float() - expected)[:, :, :real].abs().max()))
    return largest
