"""One attention kernel on random inputs, with no model around it."""

from typing import TYPE_CHECKING, Any

import torch

from runner.backends.harness import DeviceHarness
from runner.backends.pytorch import attention
from runner.channel import Channel
from runner.errors import JobError
from runner.job import Job
from runner.result import Measurement
from runner.system.device import DTYPES, dtype_name

if TYPE_CHECKING:
    from runner.workloads.sdpa import Sdpa

# The math kernel materializes each head's score matrix, so the check takes a few heads at a time.
_MAX_SCORES = 2**26


def measure(job: Job, channel: Channel, shape: "Sdpa") -> Measurement:
    harness, name = DeviceHarness(job, channel), job.optimization.attention
    device, dtype, real = harness.device, DTYPES[job.precision.format], shape.real_tokens
    attention.check(name, device.name, dtype)
    harness.warn_if_emulated(dtype)
    harness.stop_if_dry_run()
    # Drawn on the CPU, so that a seed gives the same inputs on any device.
    sizes = (3, shape.batch_size, shape.heads, shape.input_tokens, shape.head_dim)
    generator = torch.Generator().manual_seed(job.seed)
    inputs: Any = torch.randn(sizes, generator=generator).to(device.name, dtype).unbind()
    options = _masking(shape, name, device.name)
    counts = {"items": shape.batch_size, "input_tokens": shape.batch_size * real}

    def call(_: None) -> torch.Tensor:
        if name == "eager":
            return _eager_attention(*inputs, **options)
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

    bench = harness.bench(call, lambda *_: counts | {"flops": shape.flops})
    seen: set[str] = set()
    with attention.only(name):
        with attention.watch(seen):
            output = call(None).cpu()
        measurement = harness.measure(bench, [None])
    bench.within = lambda: attention.only(name)
    device.lift_limit()
    measurement.metrics["max_abs_error"] = _max_abs_error(output, inputs, options, real)
    measurement.metrics["padding_share"] = 1 - real / shape.input_tokens
    measurement.observed |= {"device": device.name, "dtype": dtype_name(output.dtype)}
    measurement.observed |= {"threads": device.threads, "attention": attention.describe(name, seen)}
    return measurement


def _masking(shape: "Sdpa", kernel: str, device: str) -> dict[str, Any]:
    """A kernel takes either a mask or the causal flag."""
    if shape.real_tokens == shape.input_tokens and kernel != "eager":
        return {"is_causal": shape.causal}
    positions = torch.arange(shape.input_tokens, device=device)
    mask = (positions < shape.real_tokens)[None]
    mask = mask & (positions <= positions[:, None]) if shape.causal else mask
    return {} if mask.all() else {"attn_mask": mask[None, None]}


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
