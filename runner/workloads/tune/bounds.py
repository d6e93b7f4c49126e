"""A tune's constraints: on agreement, latency and memory."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from runner.metric import lookup, number
from runner.result import Measurement
from runner.schema import size_in_bytes
from runner.search.problem import Constraint, Figures, Miss
from runner.workloads import gate

if TYPE_CHECKING:
    from runner.workloads.tune import Tune

_UNKNOWN = 1e6  # the excess where there is no figure


def of(tune: Tune) -> list[Constraint]:
    constraints: list[Constraint] = []
    if tune.min_agreement:
        constraints.append(functools.partial(_agreement, tune.min_agreement))
    if tune.max_latency_ms:
        constraints.append(functools.partial(_latency, tune.max_latency_ms))
    if tune.max_memory:
        constraints.append(functools.partial(_memory, tune.max_memory))
    return constraints


def memory(measurement: Measurement) -> dict[str, float]:
    """Returns the peak that `max_memory` bounds, as `memory_bytes`, where it could be read."""
    names = ["peak_rss_bytes"]
    if measurement.facts.is_cuda:
        names = ["peak_cuda_reserved_bytes", "server_gpu_bytes"]
    peaks = [measurement.metrics[name] for name in names if name in measurement.metrics]
    return {"memory_bytes": peaks[0]} if peaks else {}


def verdict_of(figures: Figures) -> gate.Verdict | None:
    """Only a validation has one."""
    return gate.Verdict(*figures.notes["verdict"]) if "verdict" in figures.notes else None


def _agreement(bound: float, figures: Figures) -> Miss | None:
    metrics = figures.metrics
    excess = max(0.0, 1 - metrics.get("top1_agreement", 1) / bound)
    if verdict := verdict_of(figures):
        return None if verdict.passed else Miss(verdict.reason, excess, spoils_family=True)
    # The search's inputs are so few that they can only show that the bound is out of reach.
    if metrics.get("top1_agreement_high", 1) < bound:
        return Miss(gate.shortfall(metrics, bound), excess, spoils_family=True)
    return None


def _latency(bound_ms: float, figures: Figures) -> Miss | None:
    latency_ms = figures.metrics.get("latency_p50_ms")
    if latency_ms is None:
        return Miss("latency was not measured", _UNKNOWN)
    if latency_ms <= bound_ms:
        return None
    text = f"latency is {number(latency_ms)} ms, above {bound_ms:g}"
    return Miss(text, latency_ms / bound_ms - 1)


def _memory(bound: str, figures: Figures) -> Miss | None:
    peak, limit = figures.metrics.get("memory_bytes"), size_in_bytes(bound)
    if peak is None:
        return Miss("memory cannot be read", _UNKNOWN)
    if peak <= limit:
        return None
    return Miss(f"memory is {lookup('memory_bytes').format(peak)}, above {bound}", peak / limit - 1)
