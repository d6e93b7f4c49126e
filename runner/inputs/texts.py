"""The old name of `Reader`, until its callers have moved."""

from typing import Any

from runner.inputs.builtin import CALIBRATION_PAIRS, CALIBRATION_TEXTS
from runner.inputs.reader import Reader
from runner.inputs.records import Record

__all__ = ["CALIBRATION_PAIRS", "CALIBRATION_TEXTS", "Record", "Texts"]


def Texts(data: Any, builtin: str, pairs: bool = False) -> Reader:
    return Reader(data, builtin, ("text", "pair") if pairs else ("text", "chat"))
