"""The ratio of two sides' times, with an interval that allows for stopping at any round.

Of the 5% chance that any of a pair's intervals is wrong, 2 points go to those after each round. The
other 3 go to one narrower interval each time that a budget runs out.
"""

import math
from collections.abc import Sequence
from statistics import geometric_mean, median, pvariance, stdev

from scipy.special import stdtrit

from runner import stats
from runner.reporting.confirmation import Key, Standing

Round = list[list[float]]  # for each run, each turn's time over the run's units of work

_EACH_ROUND = 0.02
_FIRST_END = 0.02  # each later one gets a third of the one before
# Of the normal prior on the effect size. It lets three rounds show a large gap.
_PRIOR_PRECISION = 0.05


def standings(
    labels: dict[Key, str], rounds: dict[Key, list[Round]], attempt: int | None = None
) -> list[Standing]:
    """The fastest side comes first. Give `attempt`, from 1, only when its budget has run out."""

    def ratios(key: Key, other: Key) -> list[float]:
        return list(map(ratio, rounds[key], rounds[other]))

    first = next(iter(rounds))
    best, *rivals = sorted(rounds, key=lambda key: geometric_mean(ratios(key, first)))
    ranked = [Standing(best, labels[best], {})]
    for key in rivals:
        logs = [math.log(value) for value in ratios(key, best)]
        margin = min(running_margin(logs), final_margin(logs, attempt) if attempt else math.inf)
        factor = math.exp(margin) if margin < 100 else None
        speedup = stats.with_factor("speedup", math.exp(sum(logs) / len(logs)), factor)
        ranked.append(Standing(key, labels[key], speedup))
    return ranked


def ratio(first: Round, second: Round) -> float:
    """The first side's time for a run over the second's. It is the inverse with the sides swapped.

    Each turn's ratio is the median over the runs, which a spike in one of them does not move.
    """

    def one_way(own: Round, other: Round) -> float:
        turns = list(zip(zip(*own, strict=True), zip(*other, strict=True), strict=True))
        weights = [median(theirs) for _, theirs in turns]
        medians = [median(a / b for a, b in zip(*turn, strict=False)) for turn in turns]
        return sum(map(math.prod, zip(weights, medians, strict=True))) / sum(weights)

    return math.sqrt(one_way(first, second) / one_way(second, first))


def running_margin(values: Sequence[float]) -> float:
    """The confidence sequence of the t-test (Wang and Ramdas, 2023), as a half-width."""
    weight = len(values) + _PRIOR_PRECISION
    root = (_EACH_ROUND**2 * _PRIOR_PRECISION / weight) ** (1 / len(values))
    if weight * root <= _PRIOR_PRECISION:
        return math.inf
    return math.sqrt(pvariance(values) * weight * (1 - root) / (weight * root - _PRIOR_PRECISION))


def final_margin(values: Sequence[float], attempt: int) -> float:
    """Student's t. The clock has chosen the number of rounds, and their ratios have not."""
    if len(values) < 2:
        return math.inf
    quantile = -stdtrit(len(values) - 1, _FIRST_END / 3 ** (attempt - 1) / 2)
    return float(quantile) * stdev(values) / math.sqrt(len(values))
