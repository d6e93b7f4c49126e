"""The old name of `Reader`, until its callers have moved."""

from typing import Any

from runner.inputs.reader import Reader


def MediaFiles(data: Any, medium: str) -> Reader:
    return Reader(data, "", (medium,))
