"""The process in which the user's scorer runs. It imports none of `runner`, so it starts at once.

It answers the scorer's name with None, and each call with a float. A text says what went wrong.
"""

import numbers
import os
import pkgutil
import reprlib
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_LARGEST = 1e50  # an interval takes the cube of a score


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    function: Any = None

    def load(name: str, path: list[str]) -> str | None:
        nonlocal function
        sys.path[:] = path
        function = pkgutil.resolve_name(name)
        return None if callable(function) else "is no function"

    def score(*arguments: Any) -> float | str:
        return _as_score(function(*arguments))

    step: Callable[..., float | str | None] = load
    while True:
        try:
            arguments, limit_s = connection.recv()
        except EOFError:
            return
        signal.alarm(2 * int(limit_s) + 2)  # ends a call that hangs after the parent was killed
        try:
            reply = step(*arguments)
        except BaseException as error:
            traceback.print_exc()
            reply = f"raised {type(error).__name__}: {str(error)[:300]}"
        signal.alarm(0)
        connection.send(reply)
        step = score


def _as_score(value: Any) -> float | str:
    if getattr(value, "ndim", None) == 0:  # a scalar of NumPy's or of torch's
        value = value.item()
    if isinstance(value, numbers.Real) and abs(float(value)) < _LARGEST:
        return float(value)
    return f"returned {reprlib.repr(value)}, and not a finite number or a bool"


if __name__ == "__main__":
    main(int(sys.argv[1]))
