"""95% intervals. docs/metrics.md gives the reasons for each."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

_Z = 1.959964
_MIN_FOR_QUANTILE = 6  # the range of fewer holds the median with less than 95% confidence
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def t_quantile(degrees: int) -> float:
    """The 97.5% quantile of Student's t, approximated because workers may lack SciPy."""
    if degrees <= len(_T):
        return _T[degrees - 1]
    return _Z + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3


def error_factor(values: Sequence[float]) -> float | None:
    """Returns f such that the 95% interval of a positive estimate x is [x / f, x * f]."""
    if len(values) < 2 or min(values) <= 0:
        return None
    spread = stdev(math.log(value) for value in values)
    return math.exp(t_quantile(len(values) - 1) * spread / math.sqrt(len(values)))


def with_factor(name: str, value: float, factor: float | None) -> dict[str, float]:
    if factor is None:
        return {name: value}
    return with_interval(name, value, (value / factor, value * factor))


def with_interval(name: str, value: float, interval: tuple[float, float]) -> dict[str, float]:
    return {name: value, f"{name}_low": interval[0], f"{name}_high": interval[1]}


def wilson(share: float, count: float) -> tuple[float, float]:
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def rate(name: str, hits: float, count: int) -> dict[str, float]:
    return with_interval(name, hits / count, wilson(hits / count, count))


def trials_to_show(share: float, bound: float) -> float:
    """Returns how many trials at this share raise Wilson's lower bound to `bound`."""
    return _Z**2 * bound * (1 - bound) / (share - bound) ** 2


def share_of_groups(name: str, hits: Sequence[float], sizes: Sequence[int]) -> dict[str, float]:
    """A share over groups whose members are correlated, such as the tokens of a prompt.

    The interval is Wilson's, with an effective sample size from the variance between groups.
    """
    share, count = sum(hits) / sum(sizes), float(sum(sizes))
    if variance := _variance_of_ratio(hits, sizes):
        count = min(count, max(len(sizes), share * (1 - share) / variance))
    return with_interval(name, share, wilson(share, count))


def quantile(ordered: Sequence[float], share: float) -> float:
    """Interpolates as NumPy does by default."""
    below, rest = divmod(share * (len(ordered) - 1), 1)
    return ordered[int(below)] * (1 - rest) + ordered[int(below) + (rest > 0)] * rest


def quantile_of_blocks(
    name: str, blocks: Sequence[Sequence[float]], share: float
) -> dict[str, float]:
    """A quantile of values whose neighbours are correlated, as latencies in a queue are.

    Woodruff's interval: that of the share of values below the quantile, read back as values.
    """
    ordered = sorted(value for block in blocks for value in block)
    estimate = quantile(ordered, share)
    if len(ordered) < _MIN_FOR_QUANTILE:
        return {name: estimate}
    below = [sum(value <= estimate for value in block) for block in blocks]
    count = _effective_count(share, below, list(map(len, blocks)))
    low, high = (end * (len(ordered) - 1) for end in wilson(share, count))
    return with_interval(name, estimate, (ordered[math.floor(low)], ordered[math.ceil(high)]))


def share_of_blocks(name: str, blocks: Sequence[Sequence[float]]) -> dict[str, float]:
    """As `share_of_groups`, for so few groups that their variance is itself uncertain."""
    hits, sizes = list(map(sum, blocks)), list(map(len, blocks))
    share = sum(hits) / sum(sizes)
    return with_interval(name, share, wilson(share, _effective_count(share, hits, sizes)))


def _effective_count(share: float, hits: Sequence[float], sizes: Sequence[int]) -> float:
    """How many independent trials would leave a share as uncertain as these blocks do."""
    if not (variance := _variance_of_ratio(hits, sizes)):
        return sum(sizes)
    return min(sum(sizes), share * (1 - share) / variance * (_Z / t_quantile(len(sizes) - 1)) ** 2)


def mean_of_groups(
    name: str,
    sums: Sequence[float],
    sizes: Sequence[int],
    bounds: tuple[float, float] = (0.0, math.inf),
) -> dict[str, float]:
    """A mean over the members of groups, with a t interval that takes the group as the sample."""
    mean = sum(sums) / sum(sizes)
    if len(sizes) < 2:
        return {name: mean}
    half = t_quantile(len(sizes) - 1) * math.sqrt(_variance_of_ratio(sums, sizes))
    return with_interval(name, mean, (max(bounds[0], mean - half), min(bounds[1], mean + half)))


def mean_of_shares(name: str, shares: Sequence[float]) -> dict[str, float]:
    """Equal shares show no spread, and yet prove no more than so many hits do."""
    if len(set(shares)) == 1:
        return rate(name, sum(shares), len(shares))
    return mean_of_groups(name, shares, [1] * len(shares), (0.0, 1.0))


def _variance_of_ratio(sums: Sequence[float], sizes: Sequence[int]) -> float:
    if len(sizes) < 2:
        return 0.0
    ratio = sum(sums) / sum(sizes)
    squares = sum((total - ratio * size) ** 2 for total, size in zip(sums, sizes, strict=True))
    return squares / (len(sizes) * (len(sizes) - 1) * fmean(sizes) ** 2)


def split(count: int, max_blocks: int = 10) -> list[range]:
    """Splits a range into nearly equal blocks, which are less correlated than single timings."""
    blocks = min(count, max_blocks)
    return [range(i * count // blocks, (i + 1) * count // blocks) for i in range(blocks)]
