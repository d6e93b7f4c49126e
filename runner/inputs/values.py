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
# How a prompt starts that has been through a chat template.
_TEMPLATED = re.compile(
    r"<[|\uff5c][^<>]{1,40}[|\uff5c]>|</?s>|<(bos|start_of_turn|BOS_TOKEN)>|\[(INST|gMASK)\]"
)


def record(fields: Fields, number: int) -> Record | None:
    """Returns None for a blank row. `number` is the row's, for messages."""
    value, label = fields.get("text"), _label(fields.get("label"), number)
    if chats.is_chat(value):
        return _chat(value, label, number)
    text = _text(value, number)
    if text and "input" in fields:
        text = _text(f"{text}\n\n{_text(fields['input'], number)}", number)
    pair = _text(fields["pair"], number) if "pair" in fields else None
    if not text or pair == "":
        return None
    return Record(text, label, pair, references=_references(fields.get("references"), number))


def _chat(turns: Any, label: str | None, number: int) -> Record | None:
    try:
        # Through JSON, so that no lone surrogate and no type of Arrow's is left in it.
        turns = json.loads(_valid(json.dumps(turns, ensure_ascii=False, default=str)))
        prompt, answer = chats.split(chats.messages(turns))
    except ValueError as error:
        raise FileError(f"in row {number}, {error}. Repair or remove that row.") from None
    text = _text(chats.transcript(prompt), number)
    return Record(text, label, None, prompt, [answer] if answer else None) if text else None


def _text(value: Any, number: int) -> str:
    if isinstance(value, list | dict) and value:
        raise FileError(f"row {number} holds a list or an object, not a text. Check data.column.")
    text = "" if isinstance(value, list | dict) else to_string(value)
    if isinstance(value, str) and _TEMPLATED.match(text):
        text = _valid(value).lstrip()  # its last line end is where the answer starts
    if len(text) > source.MAX_TEXT_CHARS:
        raise FileError(
            f"the text in row {number} is over the limit of {source.MAX_TEXT_CHARS:,} characters. "
            "Shorten or split it."
        )
    return text


def _label(value: Any, number: int) -> str | None:
    if value is None:
        return None
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise FileError(f"the label in row {number} is nested. Check data.label_column.")
    return ",".join(filter(None, map(to_string, items))) or None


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


def to_string(value: Any) -> str:
    """Formats a typed value as it would appear in a CSV file."""
    if isinstance(value, str):
        return _valid(value).strip()
    if isinstance(value, bytes):
        return value.decode().strip()
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
