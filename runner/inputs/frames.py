"""Takes a caller's values out of a DataFrame or an array."""

import sys
import warnings
from collections.abc import Collection
from typing import Any

from runner.inputs import beside, chats
from runner.inputs.columns import Columns, Fields
from runner.inputs.records import Kind, file_kind
from runner.inputs.source import FileError
from runner.job import Data

_SAMPLE_ROWS = 200


def listed(values: Any, takes: Collection[str]) -> Any:
    """A frame gives one value for each row, from the columns that a file's reader would choose."""
    pandas = sys.modules.get("pandas")  # whoever holds a frame has imported it
    if not (pandas and isinstance(values, pandas.DataFrame)):
        values = values.tolist() if hasattr(values, "tolist") else values
        return _unnamed(values) if isinstance(values, list) else values
    rows = _plain(values.astype(object).where(values.notna(), None).to_numpy())
    if values.shape[1] == 1 or not any(isinstance(name, str) for name in values.columns):
        return [row[0] if len(row) == 1 else row for row in rows]
    if not rows:
        return []
    columns = _chosen([str(name) for name in values.columns], rows[:_SAMPLE_ROWS], takes)
    picked, unapplied = [], set[str]()
    for fields in map(columns.pick, rows):
        picked.append(_value(fields, columns))
        kind: Kind = "chat" if isinstance(picked[-1], dict) else "text"
        unapplied |= beside.unapplied(fields.get("beside", {}), columns.input_name, kind)
    if unapplied:
        warnings.warn(f"The columns {sorted(unapplied)} did not apply.", stacklevel=1)
    return picked


def _unnamed(rows: list[Any]) -> list[Any]:
    """An array of one column gives lists of one text."""
    is_column = all(isinstance(row, list) and list(map(type, row)) == [str] for row in rows)
    return [row[0] for row in rows] if is_column else rows


def _plain(cell: Any) -> Any:
    """Parquet gives a chat's lists as arrays."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, dict):
        return {key: _plain(item) for key, item in cell.items()}
    return [_plain(item) for item in cell] if isinstance(cell, list | tuple) else cell


def _chosen(names: list[str], sample: list[list[Any]], takes: Collection[str]) -> Columns:
    columns = Columns(Data(), takes)
    try:
        columns.choose(names, sample)
        is_clear = bool(file_kind(takes)) or "text" in takes or "pair" in columns.chosen
    except FileError:
        is_clear = False
    if not (is_clear and "text" in columns.chosen):
        fix = "Pass a frame of that column alone"
        if "pair" in takes:
            fix += ", or for pairs, name the two sentence1 and sentence2"
        if "image_chat" in takes:
            fix += ", or one with the columns image and prompt"
        raise TypeError(f"It is unclear which of the columns {names!r:.400} to read. {fix}.")
    if columns.unused:
        message = f"This model takes single texts, so the column {columns.unused!r} was not used."
        warnings.warn(message, stacklevel=1)
    return columns


def _value(fields: Fields, columns: Columns) -> Any:
    text = fields["text"]
    if chats.is_chat(text):
        return beside.chat_row(text, fields)
    if isinstance(text, str) and fields.get("input"):
        text = f"{text}\n\n{fields['input']}"
    if isinstance(text, str) and columns.has_images(fields):
        return beside.chat_row([{"role": "user", "content": text}], fields)
    return (text, fields["pair"]) if "pair" in fields else text
