"""The one estimator of a speedup. docs/metrics.md gives the method.

The sample is the round, since runs in one process share its luck. Each round gives one ratio, and
the speedup is their geometric mean. Only the interval's margin depends on how the rounds were run.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median

from runner import stats
from runner.result import Samples

# One side in one round: for each run, each turn's milliseconds over the run's units of work.
Costs = list[list[float]]

_MAX_MARGIN = 100  # of a logarithm; a wider interval says nothing


def costs(samples: Samples, unit: str, process: int = 0) -> Costs:
    """`unit` names a count in the samples, such as "items". Empty where a run did none of it."""
    if len(samples.get("run_ms", ())) <= process or len(samples.get(unit, ())) <= process:
        return []
    runs = len(samples["run_ms"][process])
    times = stats.split(samples.get("turn_ms", samples["run_ms"])[process], runs)
    work = [sum(counts) for counts in stats.split(samples[unit][process], runs)]
    if len(work) < runs or not all(work):
        return []
    return [[ms / units for ms in turns] for turns, units in zip(times, work, strict=True)]


def paired(sides: Sequence[Costs]) -> list[Costs]:
    """Joins each run's turns into one, unless every side has worked in every turn."""
    shapes = {tuple(map(len, side)) for side in sides}
    if len(shapes) == 1 and all(all(turns) for side in sides for turns in side):
        return list(sides)
    return [[[sum(turns)] for turns in side] for side in sides]


def ratio(first: Costs, second: Costs) -> float:
    """The first side's time for a run over the second's. Swapping them gives the inverse."""
    return math.sqrt(_weighted_ratio(first, second) / _weighted_ratio(second, first))


def _weighted_ratio(first: Costs, second: Costs) -> float:
    """Each turn's ratio is the median over the runs, which a spike in one does not move."""
    ratios, weights = [], []
    for turn in range(len(first[0])):
        # Sides that did not take turns may have stopped after different numbers of runs.
        runs = zip(first, second, strict=False)
        ratios.append(median(own[turn] / other[turn] for own, other in runs))
        weights.append(median(other[turn] for other in second))
    return fmean(ratios, weights)


def of_rounds(
    first: Sequence[Costs],
    second: Sequence[Costs],
    margin: Callable[[Sequence[float]], float] = stats.margin,
) -> dict[str, float]:
    """The second side's speedup over the first. By default, for a number of rounds set ahead."""
    logs = [math.log(ratio(*sides)) for sides in zip(first, second, strict=True)]
    return from_log(fmean(logs), margin(logs))


def from_log(mean: float, margin: float) -> dict[str, float]:
    """The metrics of a speedup, from its logarithm and the half-width of that one's interval."""
    factor = math.exp(margin) if margin < _MAX_MARGIN else None
    return stats.with_factor("speedup", math.exp(mean), factor)
