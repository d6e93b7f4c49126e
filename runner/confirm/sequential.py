"""Margins of a speedup that allow for stopping at any round.

Of the 5% chance that any of a pair's intervals is wrong, 2 points go to those after each round. The
other 3 go to one narrower interval each time that a budget runs out.
"""

import math
from collections.abc import Sequence
from statistics import pvariance, stdev

from scipy.special import stdtrit

from runner.execution import speedup
from runner.execution.speedup import Costs
from runner.reporting.confirmation import Key, Standing

_EACH_ROUND = 0.02
_FIRST_END = 0.02  # each later one gets a third of the one before
# Of the normal prior on the effect size. It lets three rounds show a large gap.
_PRIOR_PRECISION = 0.05


def standings(
    labels: dict[Key, str], costs: dict[Key, list[Costs]], attempt: int | None = None
) -> list[Standing]:
    """The fastest side comes first. Give `attempt`, from 1, only when its budget has run out."""

    def margin(logs: Sequence[float]) -> float:
        if attempt:
            return min(running_margin(logs), final_margin(logs, attempt))
        return running_margin(logs)

    first = next(iter(costs.values()))
    best, *rivals = sorted(costs, key=lambda key: speedup.of_rounds(costs[key], first)["speedup"])
    ranked = [Standing(best, labels[best], {})]
    for key in rivals:
        lead = speedup.of_rounds(costs[key], costs[best], margin)
        ranked.append(Standing(key, labels[key], lead))
    return ranked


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
