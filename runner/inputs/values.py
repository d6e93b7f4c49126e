"""Turns the values of a row's chosen columns into a record."""

import json
import math
import re
from typing import Any

from runner.inputs import chats, source
from runner.inputs.columns import Fields
from runner.inputs.records import Record
from runner.inputs.source import FileError

_SURROGATE = re.compile("[\ud800-\udfff]")


def record(fields: Fields, number: int) -> Record | None:
    """Returns None for a blank row. `number` is the row's, for messages."""
    value, given = fields.get("text"), fields.get("label")
    if chats.is_chat(value):
        found = _chat(value, fields.get("beside", {}), number)
    else:
        found = _texts(fields, number)
    if not found or not (label := _label(given, number)):
        return found
    # A label is matched without its white space, and a reference answer is scored with it.
    if isinstance(given, str) and given != given.strip():
        return found._replace(label=label, references=[_valid(given)])
    return found._replace(label=label, references=None)


def _texts(fields: Fields, number: int) -> Record | None:
    text = _text(fields.get("text"), number)
    if text and (addition := _text(fields.get("input"), number)):
        text = _text(f"{text}\n\n{addition}", number)
    pair = _text(fields["pair"], number) if "pair" in fields else None
    if not text or pair == "":
        return None
    return Record(text, None, pair, references=_references(fields.get("references"), number))


def _chat(turns: Any, beside: dict[str, Any], number: int) -> Record | None:
    row = {"messages": turns} | {key: beside[key] for key in chats.KEYS if key in beside}
    try:
        # Through JSON, so that no lone surrogate and no type of Arrow's is left in it.
        chat = chats.parse(json.loads(_valid(json.dumps(row, ensure_ascii=False, default=str))))
    except ValueError as error:
        raise FileError(f"in row {number}, {error}. Repair or remove that row.") from None
    prompt, answer = chats.split(chat.pop("messages"))
    if not (text := _text(chats.transcript(prompt), number)):
        return None
    references = [answer] if answer else None
    return Record(text, messages=prompt, references=references, extras=chat or None)


def _text(value: Any, number: int) -> str:
    """With its white space, which changes the tokens. Empty where it has nothing else."""
    if isinstance(value, list | dict) and value:
        raise FileError(f"row {number} holds a list or an object, not a text. Check data.column.")
    text = "" if isinstance(value, list | dict) else as_written(value)
    if len(text) > source.MAX_TEXT_CHARS:
        raise FileError(
            f"the text in row {number} is over the limit of {source.MAX_TEXT_CHARS:,} characters. "
            "Shorten or split it."
        )
    return "" if text.isspace() else text


def _label(value: Any, number: int) -> str | None:
    if value is None:
        return None
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise FileError(f"the label in row {number} is nested. Check data.label_column.")
    names = (as_written(item).strip() for item in items)
    return ",".join(filter(None, names)) or None


def _references(value: Any, number: int) -> list[str] | None:
    """Takes a text, a list of them, or SQuAD's answers in either of their two shapes."""
    value = value.get("text") if isinstance(value, dict) else value
    if not isinstance(value, list):
        return [text] if (text := _text(value, number)) else None
    texts = (_text(item.get("text") if isinstance(item, dict) else item, number) for item in value)
    # SQuAD 2 lists no answer where the right one is the empty text.
    return list(dict.fromkeys(texts)) or [""]


def _valid(text: str) -> str:
    """JSON can hold a lone surrogate, which tokenizers refuse."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def as_written(value: Any) -> str:
    """Formats a typed value as it would appear in a CSV file."""
    if isinstance(value, str):
        return _valid(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
