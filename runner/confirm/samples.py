"""A confirmation's samples: each round's costs, from what was measured and as they are stored."""

import itertools

from runner.confirm.sequential import Round
from runner.confirm.sides import Side
from runner.errors import JobError
from runner.execution import summary
from runner.inputs.batches import chunks
from runner.metric import Metric
from runner.reporting.confirmation import Key
from runner.result import Measurement, Result


def costs(measurement: Measurement, metric: Metric, side: Side) -> Round:
    """In milliseconds for a unit of the metric's work: of each turn, or else one figure for all."""
    samples, unit = measurement.samples, metric.name.removesuffix("_per_s")
    if "run_ms" in samples and unit in samples:
        runs, (counts,) = len(samples["run_ms"][0]), samples[unit]
        (times,) = samples.get("turn_ms", samples["run_ms"])
        work = list(map(sum, chunks(counts, len(counts) // runs)))
        if all(work):
            by_run = zip(chunks(times, len(times) // runs), work, strict=True)
            return [[ms / units for ms in turns] for turns, units in by_run]
    is_pooled = metric.name in measurement.metrics or "run_ms" not in samples
    metrics = (measurement if is_pooled else summary.pool([measurement])).metrics
    if not (value := metrics.get(metric.name)):
        raise JobError(f"{side.label} gave no {metric.label} this time. Run the job again.")
    return [[1000 / value if metric.unit == "per_s" else value]]


def paired(sides: list[Round]) -> list[Round]:
    """Goes by whole runs unless every side has worked in every turn."""
    shapes = {tuple(map(len, own)) for own in sides}
    if len(shapes) == 1 and all(all(turns) for own in sides for turns in own):
        return sides
    return [[[sum(turns)] for turns in own] for own in sides]


def to_store(rounds: dict[Key, list[Round]]) -> dict[str, list[list[float]]]:
    """The sides are paired, so they have the same `turns` in a round's runs."""
    flat = {_name(key): [list(itertools.chain(*r)) for r in own] for key, own in rounds.items()}
    return flat | {"turns": [[len(runs[0])] for runs in next(iter(rounds.values()))]}


def stored(earlier: Result | None, key: Key) -> list[Round]:
    if not earlier:
        return []
    rounds = zip(earlier.samples[_name(key)], earlier.samples["turns"], strict=True)
    return [chunks(flat, int(turns)) for flat, (turns,) in rounds]


def _name(key: Key) -> str:
    return f"{key.result_id}{'.baseline' * key.is_baseline}.cost_ms"
