"""How far two encoders' predictions lie apart, as a share of their size."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

# A float32 probability near 1 is this inexact, so one that is nearer to 1 shows no difference.
_PROBABILITY_ERROR, _SATURATED = 3e-7, 1 - 1e-4


def largest_difference(baseline: Iterable[Any], candidate: Iterable[Any]) -> float:
    """Infinite where anything but their floats differs, or where they hold none to go by."""
    largest, size = 0.0, 0.0
    for old, new in zip(baseline, candidate, strict=True):
        for difference, own_size in _differences(old, new):
            largest, size = max(largest, difference), max(size, own_size)
    return largest / size if size else math.inf


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[float, float]]:
    """Yields the difference and the size of each float or array in a prediction."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for name in old:
            yield from _differences(old[name], new[name], name)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for old_part, new_part in zip(old, new, strict=True):
            yield from _differences(old_part, new_part, key)
    elif isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        if np.shape(old) != np.shape(new):
            yield math.inf, 0.0
        else:
            yield float(np.abs(old - new).max(initial=0)), float(np.abs(old).max(initial=0))
    elif not (isinstance(old, float) and isinstance(new, float)):
        yield (0.0 if old == new else math.inf), 0.0
    elif key == "score" and 0 < old <= 1:
        yield _of_logits(old, new)
    else:
        yield abs(old - new), abs(old)


def _of_logits(old: float, new: float) -> tuple[float, float]:
    """Takes two probabilities. Near 0 and 1, they hide how far their logits have moved."""
    difference = max(0.0, abs(old - new) - _PROBABILITY_ERROR * old)
    if old > _SATURATED:
        return difference / (1 - _SATURATED), 0.0
    return difference / (old * (1 - old)), max(1.0, abs(math.log(old / (1 - old))))
