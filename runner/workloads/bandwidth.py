"""The bytes that a decode step reads, and the device's memory bandwidth. Runs in workers."""

import time

import torch

from runner.backends import layer_settings
from runner.backends.harness import Harness
from runner.models.memory import shape_of
from runner.system import machine

_MIN_BYTES = 2**28
_MOE_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def figures(harness: Harness, rows: int, cached_tokens: float) -> dict[str, float]:
    """Call it after reading the memory peaks, since it allocates memory of its own."""
    step = step_bytes(harness, rows, cached_tokens)
    rate = step and read_bytes_per_s(harness)
    return {"step_bytes": step, "memory_bandwidth_bytes_per_s": rate} if step and rate else {}


def step_bytes(harness: Harness, rows: int, cached_tokens: float) -> int | None:
    """The weights and the KV cache that a step reads, each once. None if that is unknown."""
    config, job = harness.config.get_text_config(), harness.job
    experts = harness.loaded.further_expert_bytes(rows)
    is_mixture = any(getattr(config, name, None) for name in _MOE_KEYS)
    if (is_mixture and experts is None) or job.hardware.device_map:
        return None
    is_known = hasattr(config, "num_attention_heads") and not job.model.file
    if not (sizes := is_known and harness.loaded.decoder_bytes()):
        return None
    (weights, itemsize), shape = sizes, shape_of(config)
    seen = shape.layers * cached_tokens
    if getattr(config, "sliding_window", None):
        windows = filter(None, layer_settings.windows(config))
        seen -= sum(max(0, cached_tokens - window) for window in windows)
    return round(weights + (experts or 0) + 2 * shape.kv_width * itemsize * rows * seen)


def read_bytes_per_s(harness: Harness) -> float | None:
    """The best of several passes over more memory than any cache holds, with the job's threads."""
    device = harness.device
    device.lift_limit()
    size = 4 * _MIN_BYTES if device.is_cuda else max(_MIN_BYTES, 4 * machine.cache_bytes())
    if device.free_bytes() - (0 if device.is_cuda else machine.data_bytes()) < 2 * size:
        return None
    table = torch.ones(size // 4096, 1024, device=device.name)
    # Which of the two is faster depends on the processor and its BLAS.
    passes = (table.sum, lambda: table @ table[0])
    best, threads = float("inf"), torch.get_num_threads()
    torch.set_num_threads(device.threads)  # a back end with threads of its own leaves torch one
    for read in passes * 4:
        device.synchronize()
        start = time.perf_counter()
        read()
        device.synchronize()
        best = min(best, time.perf_counter() - start)
    torch.set_num_threads(threads)
    return table.nbytes / best
