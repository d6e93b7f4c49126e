"""Pools the measurements of fresh processes, and turns their samples into figures."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from statistics import fmean, median, quantiles

from runner import stats
from runner.errors import JobError
from runner.inputs.batches import chunks
from runner.result import Measurement, Samples

UNSTEADY_FACTOR = 1.10
# With this many samples, at least two lie beyond the percentile, with 99% confidence.
MIN_SAMPLES = {90: 64, 95: 130, 99: 662}
COUNTS = ("items", "input_tokens", "output_tokens")
_OTHER_WORK = ("bytes", "flops")

Block = dict[str, list[float]]


def merge_workers(parts: Sequence[Measurement]) -> Measurement:
    """Combines the measurements of workers that ran together. The first has the outputs."""
    merged = _combined(parts, sum)
    merged.samples = dict(parts[0].samples)
    for name in merged.samples.keys() - {"run_ms"}:
        runs = len(merged.samples["run_ms"][0])
        lists = [part.samples[name][0] for part in parts]
        calls = [chunks(values, len(values) // runs) for values in lists]
        merged.samples[name] = [
            [value for run in zip(*calls, strict=True) for worker in run for value in worker]
        ]
    return merged


def pool(parts: Sequence[Measurement]) -> Measurement:
    """Combines the measurements of the same job in several processes."""
    first = parts[0]
    for key in ("revision", "device", "dtype"):
        if any(part.observed.get(key) != first.observed.get(key) for part in parts):
            raise JobError(f"The {key} changed between this job's processes. Run it again.")
    pooled = _combined(parts, max)
    for name in first.samples:
        pooled.samples[name] = [values for part in parts for values in part.samples.get(name, [])]
    for name in pooled.metrics:
        values = [part.metrics[name] for part in parts if name in part.metrics]
        if pooled.metric(name).pooling == "median":
            pooled.metrics[name] = median(values)
            if pooled.metric(name).unit in ("s", "per_s"):
                pooled.samples[name] = [[value] for value in values]
    threads = first.observed.get("threads", 1) * first.observed.get("workers", 1)
    pooled.metrics |= figures(pooled.samples, threads)
    pooled.warn(*unsteady_warnings(pooled.metrics))
    return pooled


def _combined(parts: Sequence[Measurement], peak: Callable[[list[float]], float]) -> Measurement:
    """Takes each metric's largest value, and `peak` of the values of a peak."""
    combined = dataclasses.replace(parts[0], metrics={}, samples={}, definitions={})
    for part in parts:
        combined.warn(*part.warnings)
        combined.definitions |= part.definitions
    for name in dict.fromkeys(name for part in parts for name in part.metrics):
        values = [part.metrics[name] for part in parts if name in part.metrics]
        combined.metrics[name] = (peak if combined.metric(name).pooling == "peak" else max)(values)
    return combined


def figures(samples: Samples, threads: int) -> dict[str, float]:
    whole = {name: list(itertools.chain(*lists)) for name, lists in samples.items()}
    blocks, latencies = _blocks(samples), whole["latency_ms"]

    metrics: dict[str, float] = {"runs": len(whole["run_ms"])}
    for name, statistic in (("latency_mean_ms", fmean), ("latency_p50_ms", median)):
        factor = stats.error_factor([statistic(block["latency_ms"]) for block in blocks])
        metrics |= stats.with_factor(name, statistic(latencies), factor)
    metrics |= {"latency_min_ms": min(latencies), "latency_max_ms": max(latencies)}
    for rank, needed in MIN_SAMPLES.items():
        if len(latencies) >= needed:
            metrics[f"latency_p{rank}_ms"] = quantiles(latencies, n=100, method="inclusive")[
                rank - 1
            ]
    metrics |= {
        name: median(whole[name]) for name in ("ttft_ms", "inter_token_ms") if name in whole
    }

    # Every rate is a fixed count over the same time, so all share one relative error.
    tokens = next(name for name in reversed(COUNTS) if name in whole)
    factor = stats.error_factor([sum(block["run_ms"]) / sum(block[tokens]) for block in blocks])
    spent_ms = sum(whole["run_ms"])
    for name in (name for name in (*COUNTS, *_OTHER_WORK) if name in whole):
        metrics[name] = round(sum(whole[name]) / metrics["runs"])
        metrics |= stats.with_factor(f"{name}_per_s", sum(whole[name]) / spent_ms * 1000, factor)
    metrics["items_per_s_per_thread"] = metrics["items_per_s"] / threads
    if tokens != "items":
        metrics |= stats.with_factor("ms_per_token", spent_ms / sum(whole[tokens]), factor)
    metrics["steady"] = int(factor is not None and factor <= UNSTEADY_FACTOR)
    return metrics


def _blocks(samples: Samples) -> list[Block]:
    """The units of sampling: processes; in one process, blocks of runs; in two runs, of calls."""
    names = [name for name in ("latency_ms", "run_ms", *COUNTS) if name in samples]
    processes = [{name: samples[name][i] for name in names} for i in range(len(samples["run_ms"]))]
    if len(processes) > 1:
        return processes
    calls, run_ms = processes[0], processes[0].pop("run_ms")
    if len(run_ms) < 3:
        run_ms = calls["latency_ms"]
    size = len(calls["latency_ms"]) // len(run_ms)
    return [
        {name: values[block.start * size : block.stop * size] for name, values in calls.items()}
        | {"run_ms": run_ms[block.start : block.stop]}
        for block in stats.split(len(run_ms))
    ]


def unsteady_warnings(metrics: dict[str, float]) -> list[str]:
    if metrics["steady"]:
        return []
    if "items_per_s_high" not in metrics:
        return [
            "Unsteady: one timed call gives no interval. Raise timing.runs or timing.max_seconds."
        ]
    error = metrics["items_per_s_high"] / metrics["items_per_s"] - 1
    return [
        f"Unsteady: the speed is known only to within {error:.0%}. Close other programs, "
        "or raise timing.runs, timing.max_seconds or timing.processes."
    ]
