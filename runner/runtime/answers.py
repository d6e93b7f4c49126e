"""Compares two answers of a task."""

import math
from typing import Any

import numpy as np

# Two FP32 kernels differ by far less.
_RELATIVE, _ABSOLUTE = 1e-3, 5e-4
# With fewer bits, one value that another CPU rounds the other way moves all that follow it.
_ROUGH, _ROUGH_CHARACTERS = 0.15, 12


def is_same(expected: Any, actual: Any, roughly: bool = False) -> bool:
    """`actual` may have more keys. Numbers may differ by rounding, and nothing else may."""
    expected, actual = plain(expected), plain(actual)
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(k in actual and is_same(expected[k], actual[k], roughly) for k in expected)
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return False
        if is_vector(expected) and is_vector(actual):
            allowed = (_ROUGH if roughly else _RELATIVE) * math.hypot(*expected)
            return math.dist(expected, actual) <= allowed + 1e-6
        return all(is_same(old, new, roughly) for old, new in zip(expected, actual, strict=True))
    if isinstance(expected, float) and isinstance(actual, float):
        relative, absolute = (_ROUGH, _ROUGH) if roughly else (_RELATIVE, _ABSOLUTE)
        return math.isclose(expected, actual, rel_tol=relative, abs_tol=absolute)
    return bool(expected == actual)


def is_roughly_same(expected: Any, actual: Any) -> bool:
    """For a reduced precision on two machines. Of a generated text, only the start counts."""
    if isinstance(expected, str) and isinstance(actual, str):
        return expected[:_ROUGH_CHARACTERS] == actual[:_ROUGH_CHARACTERS]
    return is_same(expected, actual, roughly=True)


def is_vector(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, float) for x in value)


def plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def difference(given: Any, expected: Any, actual: Any) -> str:
    shown = [str(plain(answer))[:150] for answer in (actual, expected)]
    return f"For {str(given)[:80]!r} it gives {shown[0]!r}, and not {shown[1]!r}."
