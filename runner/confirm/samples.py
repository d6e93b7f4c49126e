"""A confirmation's samples: each round's costs, from what was measured and as they are stored."""

import itertools

from runner.errors import JobError
from runner.execution import speedup, summary
from runner.execution.speedup import Costs
from runner.metric import Metric
from runner.reporting.confirmation import Key
from runner.result import Measurement, Result, Samples


def costs(measurement: Measurement, metric: Metric, label: str) -> Costs:
    """In milliseconds for a unit of the metric's work: of each turn, or else one figure for all."""
    if by_turn := speedup.costs(measurement.samples, metric.name.removesuffix("_per_s")):
        return by_turn
    if metric.name not in measurement.metrics and "run_ms" in measurement.samples:
        measurement = summary.pool([measurement])
    value = measurement.metrics.get(metric.name)
    if not value:
        raise JobError(f"{label} gave no {metric.label} this time. Run the job again.")
    return [[1000 / value if metric.unit == "per_s" else value]]


def to_store(costs: dict[Key, list[Costs]]) -> Samples:
    """A flat list for each side and round, and in `turns` how many of its values make a run."""
    samples: Samples = {}
    for key, rounds in costs.items():
        samples[_name(key)] = [list(itertools.chain(*runs)) for runs in rounds]
    samples["turns"] = [[len(runs[0])] for runs in next(iter(costs.values()))]
    return samples


def stored(earlier: Result | None, key: Key) -> list[Costs]:
    if not earlier:
        return []
    rounds = []
    for values, (count,) in zip(earlier.samples[_name(key)], earlier.samples["turns"], strict=True):
        turns = int(count)
        rounds.append([values[start : start + turns] for start in range(0, len(values), turns)])
    return rounds


def _name(key: Key) -> str:
    side = ".baseline" if key.is_baseline else ""
    return f"{key.result_id}{side}.cost_ms"
