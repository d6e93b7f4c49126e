"""Pools the measurements of several processes, and computes metrics from their samples."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean, median, quantiles

from runner import stats
from runner.errors import JobError
from runner.result import Measurement, Samples

UNSTEADY_FACTOR = 1.10
# With this many samples, at least two lie beyond the percentile, with 99% confidence.
MIN_SAMPLES = {90: 64, 95: 130, 99: 662}
# A short job may meet no slow spell and no slow process, and then its spread shows none.
_UNSEEN_IN_ONE, _UNSEEN_IN_SEVERAL = 0.06, 0.03
COUNTS = ("items", "input_tokens", "output_tokens")
_OTHER_WORK = ("bytes", "flops", "audio_s")

Block = dict[str, list[float]]


def merge_workers(measurements: Sequence[Measurement]) -> Measurement:
    """Combines the measurements of workers that ran together. The first has the outputs."""
    merged = _combined(measurements, sum)
    merged.workers = len(measurements)
    merged.samples = dict(measurements[0].samples)
    if len(measurements) == 1:
        return merged
    for name in merged.samples.keys() - {"run_ms"}:  # all the workers give the same `run_ms`
        runs = len(merged.samples["run_ms"][0])
        by_worker = [stats.split(m.samples[name][0], runs) for m in measurements]
        by_run = zip(*by_worker, strict=True)
        merged.samples[name] = [[value for run in by_run for calls in run for value in calls]]
    return merged


def pool(measurements: Sequence[Measurement]) -> Measurement:
    """Combines the measurements of the same job in several processes."""
    pooled = joined(measurements)
    threads = pooled.facts.threads or 1
    all_threads = threads * pooled.workers if isinstance(threads, int) else None
    pooled.metrics |= figures(pooled.samples, all_threads)
    pooled.warn(*unsteady_warnings(pooled.metrics))
    return pooled


def joined(measurements: Sequence[Measurement]) -> Measurement:
    """As `pool`, but computes nothing from the samples."""
    first = measurements[0]
    for name in ("revision", "device", "dtype", "served_model"):
        if len({getattr(m.facts, name) for m in measurements}) > 1:
            raise JobError(f"The {name} changed between this job's processes. Run it again.")
    pooled = _combined(measurements, max)
    for name in first.samples:
        pooled.samples[name] = [values for m in measurements for values in m.samples.get(name, [])]
    for name in pooled.metrics:
        values = [m.metrics[name] for m in measurements if name in m.metrics]
        if pooled.metric(name).pooling == "median":
            pooled.metrics[name] = median(values)
            if pooled.metric(name).unit in ("s", "per_s"):
                pooled.samples[name] = [[value] for value in values]
    return pooled


def _combined(measurements: Sequence[Measurement], peak: Callable[..., float]) -> Measurement:
    """Reduces each metric with `max`, except peak metrics, which `peak` reduces."""
    combined = dataclasses.replace(measurements[0], metrics={}, samples={}, definitions={})
    for m in measurements:
        combined.warn(*m.warnings)
        combined.definitions |= m.definitions
    for name in dict.fromkeys(name for m in measurements for name in m.metrics):
        values = [m.metrics[name] for m in measurements if name in m.metrics]
        combined.metrics[name] = (peak if combined.metric(name).pooling == "peak" else max)(values)
    return combined


def figures(samples: Samples, threads: int | None) -> dict[str, float]:
    flat = {name: list(itertools.chain(*lists)) for name, lists in samples.items()}
    blocks, latencies = _blocks(samples), flat["latency_ms"]

    metrics: dict[str, float] = {"runs": len(flat["run_ms"])}
    for name, statistic in (("latency_mean_ms", fmean), ("latency_p50_ms", median)):
        factor = stats.error_factor([statistic(block["latency_ms"]) for block in blocks])
        metrics |= stats.with_factor(name, statistic(latencies), _widened(factor, samples))
    metrics |= {"latency_min_ms": min(latencies), "latency_max_ms": max(latencies)}
    for rank, needed in MIN_SAMPLES.items():
        if len(latencies) >= needed:
            percentiles = quantiles(latencies, n=100, method="inclusive")
            metrics[f"latency_p{rank}_ms"] = percentiles[rank - 1]
    metrics |= {name: median(flat[name]) for name in ("ttft_ms", "inter_token_ms") if name in flat}

    # Every rate is a fixed count over the same time, so all share one relative error.
    unit = next(name for name in reversed(COUNTS) if name in flat)
    factor = stats.error_factor([sum(block["run_ms"]) / sum(block[unit]) for block in blocks])
    is_steady = factor is not None and factor <= UNSTEADY_FACTOR
    factor = _widened(factor, samples)
    total_ms = sum(flat["run_ms"])
    for name in (*COUNTS, *_OTHER_WORK):
        if name not in flat:
            continue
        metrics[name] = round(sum(flat[name]) / metrics["runs"], 3 if name == "audio_s" else None)
        metrics |= stats.with_factor(f"{name}_per_s", sum(flat[name]) / total_ms * 1000, factor)
    if threads:
        metrics["items_per_s_per_thread"] = metrics["items_per_s"] / threads
    if unit != "items":
        metrics |= stats.with_factor("ms_per_token", total_ms / sum(flat[unit]), factor)
    metrics["steady"] = int(is_steady)
    return metrics


def _widened(factor: float | None, samples: Samples) -> float | None:
    unseen = _UNSEEN_IN_SEVERAL if len(samples["run_ms"]) > 1 else _UNSEEN_IN_ONE
    return factor and math.exp(math.hypot(math.log(factor), unseen))


def _blocks(samples: Samples) -> list[Block]:
    """Returns the sampling units: processes, else blocks of runs, or of calls if under 3 runs."""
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
        for block in stats.split(range(len(run_ms)))
    ]


def unsteady_warnings(metrics: dict[str, float]) -> list[str]:
    if metrics["steady"]:
        return []
    if "items_per_s_high" not in metrics:
        return [
            "Unsteady: one timed call gives no interval. Raise timing.runs or timing.max_seconds."
        ]
    error = metrics["items_per_s_high"] / metrics["items_per_s"] - 1
    known = f"known only to within {error:.0%}" if error < 1 else "not known to a factor of 2"
    return [
        f"Unsteady: the speed is {known}. Close other programs, "
        "or raise timing.runs, timing.max_seconds or timing.processes."
    ]
