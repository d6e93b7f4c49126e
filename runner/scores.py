"""A quality metric input by input, and its paired change. docs/scoring.md gives the method."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Self

from runner import stats
from runner.metric import lookup


@dataclass
class Scores:
    """The metric is the sum of `sums` over that of `sizes`. For a plain mean, each size is 1."""

    metric: str
    inputs: list[int]  # positions among the job's records. A query has that of its first row
    sums: list[float]
    sizes: list[int]

    @classmethod
    def of(cls, metric: str, values: Mapping[int, float]) -> Self:
        """For a plain mean, from each scored input's value."""
        return cls(metric, list(values), list(map(float, values.values())), [1] * len(values))

    @property
    def mean(self) -> float:
        return sum(self.sums) / sum(self.sizes)

    @property
    def values(self) -> dict[int, float]:
        """Each input's own figure. One of size 0, such as a text with no entity, has none."""
        rows = zip(self.inputs, self.sums, self.sizes, strict=True)
        return {index: total / size for index, total, size in rows if size}

    @property
    def sign(self) -> int:
        """What turns a rise into a gain."""
        return -1 if lookup(self.metric).better == "lower" else 1

    def figure(self) -> dict[str, float]:
        """The metric, with its interval."""
        values = self.values
        sized = self.only(set(values))
        bounds = stats.likely_range(list(values.values()))
        return stats.mean_of_groups(self.metric, sized.sums, sized.sizes, bounds)

    def only(self, inputs: set[int]) -> "Scores":
        """Those of these inputs, in the order of the file."""
        rows = sorted(zip(self.inputs, self.sums, self.sizes, strict=True))
        rows = [row for row in rows if row[0] in inputs]
        return Scores(self.metric, [r[0] for r in rows], [r[1] for r in rows], [r[2] for r in rows])

    def deviations(self) -> list[float]:
        """What each input adds to the metric's error, times their number (the delta method)."""
        mean, mean_size = self.mean, fmean(self.sizes)
        rows = zip(self.sums, self.sizes, strict=True)
        return [(total - mean * size) / mean_size for total, size in rows]


@dataclass(frozen=True)
class Change:
    """The moments of the inputs' paired differences, in which a gain is positive."""

    count: float
    mean: float
    variance: float
    third_moment: float
    extreme: float  # the most that one input could lose or gain

    def lowest(self, risk: float = stats.EACH_END) -> float:
        """The limit that the true change is below with at most this risk.

        This is Gaffke's: a quantile of the mean under random weights, with one more input that
        loses all that it can. Where few inputs change, that mean is skewed, so the quantile is
        Wilson and Hilferty's, from three moments.
        """
        total = self.count + 1
        mean = (self.count * self.mean - self.extreme) / total
        shift, unseen = self.mean - mean, -self.extreme - mean
        squares = self.count * (self.variance + shift**2) + unseen**2
        cubes = self.count * (self.third_moment + 3 * self.variance * shift + shift**3) + unseen**3
        deviation = math.sqrt(squares / (total * (total + 1)))
        third_moment = 2 * cubes / (total * (total + 1) * (total + 2))
        # A skew toward gains would narrow the limit by more than three moments can justify.
        skew = max(0.0, -third_moment / deviation**3)
        step = NormalDist().inv_cdf(1 - risk) / 6 - skew / 36
        deviations = 2 * step * (3 + 3 * skew * step + (skew * step) ** 2)
        return max(-self.extreme, mean - deviations * deviation)

    def highest(self, risk: float = stats.EACH_END) -> float:
        mirrored = dataclasses.replace(self, mean=-self.mean, third_moment=-self.third_moment)
        return -mirrored.lowest(risk)


def change(old: Scores, new: Scores) -> Change | None:
    """Pairs them on the inputs that both have. None where those hold nothing to score."""
    shared = set(old.inputs) & set(new.inputs)
    old, new = old.only(shared), new.only(shared)
    if old.metric != new.metric or not (any(old.sizes) and any(new.sizes)):
        return None
    mean = old.sign * (new.mean - old.mean)
    pairs = zip(old.deviations(), new.deviations(), strict=True)
    deviations = [old.sign * (after - before) for before, after in pairs]
    floor, ceiling = stats.likely_range([*old.values.values(), *new.values.values()])
    # An input that was not seen is taken to be as large as that of a typical word or entity.
    weight = max(fmean(n**2 for n in side.sizes) / fmean(side.sizes) ** 2 for side in (old, new))
    largest = max(abs(mean + deviation) for deviation in deviations)
    return Change(
        count=len(deviations),
        mean=mean + 0.0,  # never -0.0
        variance=fmean(deviation**2 for deviation in deviations),
        third_moment=fmean(deviation**3 for deviation in deviations),
        extreme=max(largest, weight * (ceiling - floor)),
    )
