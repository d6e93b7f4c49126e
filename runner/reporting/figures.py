"""Metrics as people read them."""

import math
from collections.abc import Mapping

ABSENT = "-"

LABELS = {
    "max_batch_size": "largest batch",
    "safe_batch_size": "with a margin",
    "trials": "trials",
    "estimated_batch_size": "estimate",
    "memory_limit_bytes": "memory limit",
    "estimate.weights_bytes": "estimated weights",
    "estimate.resident_bytes": "estimated resident models",
    "estimate.runtime_bytes": "estimated libraries",
    "estimate.kv_cache_per_item_bytes": "estimated KV cache an item",
    "estimate.logits_per_item_bytes": "estimated logits an item",
    "estimate.activations_per_item_bytes": "estimated activations an item",
    "parameters": "parameters",
    "weights_bytes": "weights",
    "resident_bytes": "resident models",
    "memory_bytes": "peak memory",
    "peak_rss_bytes": "peak RAM",
    "load_peak_rss_bytes": "peak RAM at load",
    "peak_cuda_allocated_bytes": "peak GPU",
    "load_s": "load (s)",
    "export_s": "export (s)",
    "compile_s": "compile (s)",
    "tokenize_s": "tokenize (s)",
    "latency_p50_ms": "latency p50 (ms)",
    "latency_p90_ms": "latency p90 (ms)",
    "latency_p99_ms": "latency p99 (ms)",
    "ttft_ms": "first token (ms)",
    "inter_token_ms": "next token (ms)",
    "bandwidth_share": "of bandwidth",
    "step_bytes": "read for a token",
    "memory_bandwidth_bytes_per_s": "bandwidth (GB/s)",
    "flops_per_s": "GFLOP/s",
    "max_abs_error": "largest error",
    "bytes_per_s": "MB/s",
    "items_per_s": "items/s",
    "items_per_s_per_thread": "items/s/thread",
    "input_tokens_per_s": "tokens in/s",
    "output_tokens_per_s": "tokens out/s",
    "ms_per_token": "ms/token",
    "loss_first": "first loss",
    "loss_last": "last loss",
    "padding_share": "padding",
    "truncated_items": "truncated",
    "accuracy": "accuracy",
    "speedup": "speedup",
    "exact_match_rate": "exact match",
    "text_similarity": "text similarity",
    "top1_agreement": "top-1 agreement",
    "changed_items": "texts changed",
    "kl_mean": "KL (nats)",
    "cosine_mean": "cosine",
}
# What a metric is divided by, for the unit in its label.
SCALES = {"memory_bandwidth_bytes_per_s": 1e9, "flops_per_s": 1e9, "bytes_per_s": 1e6}
_SHARES = ("_rate", "_share", "_agreement", "_similarity", "accuracy")


def number(name: str, value: float) -> str:
    if name in SCALES:
        return number("", value / SCALES[name])
    if name.endswith("_bytes"):
        return f"{number('', value / 2**20)} MiB"
    if name.endswith(_SHARES):
        # Only a share that is whole reads 100.0%.
        return f"{min(value, 0.999) if value < 1 else value:.1%}"
    if name == "cosine_mean":
        return f"{value:.5f}"
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def figure(metrics: Mapping[str, float], name: str, interval: bool = True) -> str:
    if name not in metrics:
        return ABSENT
    text = number(name, metrics[name])
    if interval and f"{name}_low" in metrics:
        low, high = (number(name, metrics[f"{name}_{end}"]) for end in ("low", "high"))
        text += f" [{low}, {high}]"
    return text


def verdict(metrics: Mapping[str, float]) -> str:
    """What the speedup's interval supports."""
    if metrics.get("speedup_low", 0) > 1:
        return "faster"
    return "slower" if metrics.get("speedup_high", math.inf) < 1 else "cannot tell"
