"""Finds the largest size that passes, in few trials. It knows nothing of models."""

import math
from collections.abc import Callable, Sequence

# After this many trials, the search ignores the predictions and bisects.
GUIDED_TRIALS = 8


def largest(
    passes: Callable[[int, bool], bool],
    predict: Callable[[], float],
    lowest: int,
    highest: int,
    tolerance: float,
) -> int:
    """Returns the largest size, within `tolerance`, that passed twice and never failed, or 0.

    `passes(size, confirming)` runs a trial. `predict()` is the best guess after those so far.
    """
    passed, failed = [0], [highest + 1]
    while True:
        bad = min(failed)
        good = max(size for size in passed if size < bad)
        settled = bad <= max(lowest, math.floor(good * (1 + tolerance)) + 1)
        # Just under the ceiling, try the ceiling itself, so that the bound is known.
        if settled and (len(failed) > 1 or good == highest):
            if not good or passes(good, True):
                return good
            failed.append(good)
            continue
        guess = predict() if len(passed) + len(failed) - 2 < GUIDED_TRIALS else None
        size = _next_size(guess, good, failed[1:], lowest, highest, tolerance)
        size = max(lowest, good + 1, min(size, bad - 1))
        (passed if passes(size, False) else failed).append(size)


def _next_size(
    guess: float | None,
    good: int,
    failed: Sequence[int],
    lowest: int,
    highest: int,
    tolerance: float,
) -> int:
    bad = min(failed, default=highest + 1)
    if guess is not None and (guess < bad or not failed):
        # A little under the guess, and once that has passed, just far enough over it to settle.
        under = highest if guess >= highest else math.floor(guess * (1 - 0.4 * tolerance))
        return max(under, math.floor(good * (1 + tolerance)) + 1)
    if not good:
        return math.floor(bad * 0.8 ** (len(failed) ** 2))
    return round(math.sqrt(max(good, lowest) * bad)) if failed else 2 * good


def crossing(points: Sequence[tuple[int, float]], bound: float) -> float:
    """The size at which the line through the last two (size, cost) points reaches `bound`."""
    (small, low), (large, high) = sorted(points[-2:])
    return large + (bound - high) * (large - small) / (high - low) if high > low else math.inf
