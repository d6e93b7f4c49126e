"""The built-in values of `task.scorer`. They parse an answer, and never run it."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

from runner.execution.scorer import ScoringError

Scorer = Callable[[Any, Any, Any], float]

# A hyphen after a letter or a digit is no minus, as in 3-5.
_NUMBER = re.compile(
    r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)


def exact(_: Any, answer: Any, reference: Any) -> bool:
    if not isinstance(reference, list):
        return _text(answer).strip() == reference.strip()
    if answer and isinstance(answer[0], str):  # the passages that a query has found
        return answer[0] in reference
    return _spans(answer) == _spans(reference)


def number(_: Any, answer: Any, reference: Any) -> bool:
    given, wanted = _last_number(_text(answer)), _last_number(reference)
    if wanted is None:
        raise ScoringError(f"found no number in the reference {reference[:60]!r}")
    return given == wanted


def is_json(_: Any, answer: Any, reference: Any) -> bool:
    """Where the reference is JSON too, the answer must have its value."""
    given, wanted = _parsed(_text(answer)), _parsed(reference or "")
    return bool(given) and (given == wanted or not wanted)


BUILT_IN: dict[str, Scorer] = {"exact": exact, "number": number, "json": is_json}
NEED_REFERENCES = ("exact", "number")


def _text(answer: Any) -> str:
    if isinstance(answer, dict) and "answer" in answer:  # a span of a context
        answer = answer["answer"]
    if not isinstance(answer, str):
        raise ScoringError("takes texts, and this task gives none. Name a function of your own")
    return answer


def _spans(entities: list[dict[str, Any]]) -> set[tuple[str, int, int]]:
    return {(entity["entity_group"], entity["start"], entity["end"]) for entity in entities}


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


def _parsed(text: str) -> list[Any]:
    """Its value in a list, or an empty list. A number is in a tuple, or 1 would equal true."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is no JSON")

    try:
        value = json.loads(
            text,
            parse_int=lambda digits: (Decimal(digits),),
            parse_float=lambda digits: (float(digits),),
            parse_constant=refuse,
        )
    except (ValueError, RecursionError):
        return []
    return [value]
