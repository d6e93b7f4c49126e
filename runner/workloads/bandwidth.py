"""What a decode step must read, and how fast this device reads. Runs in workers."""

import copy
import re
import time
from typing import Any

import torch

from runner import machine
from runner.backends import quantization
from runner.backends.base import Backend
from runner.workloads.estimate import shape_of

_LEAST_BYTES = 2**28
# An encoder-decoder runs these once for a prompt, and not at each step.
_ONCE = re.compile(r"(^|\.)encoder\.|EncDecAttention\.[kv]$|encoder_attn\.[kv]_proj$")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def figures(backend: Backend, rows: int, cached_tokens: float) -> dict[str, float]:
    """Call it after the peaks are read: it takes memory of its own."""
    step = step_bytes(backend, rows, cached_tokens)
    rate = step and read_bytes_per_s(backend)
    return {"step_bytes": step, "memory_bandwidth_bytes_per_s": rate} if step and rate else {}


def step_bytes(backend: Backend, rows: int, cached_tokens: float) -> int | None:
    """The decoder's weights and its cache, each read once. None where that is not known."""
    model, config = backend.model, backend.config.get_text_config()
    if any(getattr(config, name, None) for name in _EXPERTS) or backend.job.hardware.device_map:
        return None
    if not hasattr(config, "num_attention_heads") or backend.job.model.file:
        return None
    if not isinstance(model, torch.nn.Module):  # an FP32 export, with the same weights
        with torch.device("meta"):
            model = backend.checkpoint.auto_class(backend.checkpoint.task).from_config(
                copy.deepcopy(backend.config),
                dtype=torch.float32,
                attn_implementation="eager",  # Optimum has put its own name there
                trust_remote_code=backend.job.model.trust_remote_code,
            )
    # A step looks up one row of an embedding. A head that is tied to it is a layer of its own.
    weights = sum(
        _own_bytes(module)
        for name, module in model.named_modules()
        if not (isinstance(module, torch.nn.Embedding) or _ONCE.search(name))
    )
    shape, itemsize = shape_of(config), model.get_input_embeddings().weight.element_size()
    return round(weights + 2 * shape.layers * shape.kv_width * itemsize * rows * cached_tokens)


def _own_bytes(module: Any) -> int:
    scales = [] if any(module.children()) else quantization.scales(module)
    tensors = (*module.parameters(recurse=False), *scales)
    return sum(tensor.nbytes for tensor in tensors)


def read_bytes_per_s(backend: Backend) -> float | None:
    """The best of several passes over more memory than any cache holds, with the job's threads."""
    device = backend.device
    device.lift_limit()
    size = max(_LEAST_BYTES, 4 * machine.cache_bytes()) if not device.is_cuda else 4 * _LEAST_BYTES
    if device.free_bytes() - machine.data_bytes() * (not device.is_cuda) < 2 * size:
        return None
    table = torch.ones(size // 4096, 1024, device=device.name)
    # Which of the two is faster depends on the processor and its BLAS.
    passes = (table.sum, lambda: table @ table[0])
    best = float("inf")
    for read in passes * 4:
        device.synchronize()
        start = time.perf_counter()
        read()
        device.synchronize()
        best = min(best, time.perf_counter() - start)
    return table.nbytes / best
