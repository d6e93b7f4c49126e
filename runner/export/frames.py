"""Takes the inputs out of a DataFrame or an array. It is copied into each export."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from runner.export.answers import plain
from runner.inputs import beside, chats
from runner.inputs.columns import Columns, Fields
from runner.inputs.records import MEDIA, Kind
from runner.inputs.source import FileError
from runner.job import Data

_SAMPLE_ROWS = 200


def listed(values: Any, takes: Sequence[str]) -> Any:
    """A frame gives one input for each row, from the columns that a file's reader would choose."""
    pandas = sys.modules.get("pandas")  # whoever holds a frame has imported it
    if not (pandas and isinstance(values, pandas.DataFrame)):
        values = values.tolist() if hasattr(values, "tolist") else values
        return _unnamed(values) if isinstance(values, list) else values
    cells = values.astype(object).where(values.notna(), None).to_numpy().tolist()
    rows = [[_nested_lists(cell) for cell in row] for row in cells]
    if values.shape[1] == 1 or not any(isinstance(name, str) for name in values.columns):
        return [row[0] if len(row) == 1 else row for row in rows]
    if not rows:
        return []
    columns = _chosen([str(name) for name in values.columns], rows[:_SAMPLE_ROWS], takes)
    picked, unapplied = list(map(columns.pick, rows)), set()
    for fields in picked:
        kind: Kind = "chat" if chats.is_chat(fields["text"]) else "text"
        unapplied |= beside.unapplied(fields.get("beside", {}), columns.chosen["text"].name, kind)
    if unapplied:
        warnings.warn(f"The columns {sorted(unapplied)} did not apply.", stacklevel=1)
    return list(map(_input, picked))


def _unnamed(rows: list[Any]) -> list[Any]:
    """An array of one column gives lists of one text."""
    is_column = all(isinstance(row, list) and list(map(type, row)) == [str] for row in rows)
    return [row[0] for row in rows] if is_column else rows


def _nested_lists(cell: Any) -> Any:
    """Parquet gives a chat's lists as arrays."""
    cell = plain(cell)
    if isinstance(cell, dict):
        return {key: _nested_lists(item) for key, item in cell.items()}
    return [_nested_lists(item) for item in cell] if isinstance(cell, list) else cell


def _chosen(names: list[str], sample: list[list[Any]], takes: Sequence[str]) -> Columns:
    medium = next((medium for medium in MEDIA if medium in takes), None)
    if medium:
        sample = [[_as_file_name(cell, medium) for cell in row] for row in sample]
    columns = Columns(Data(), "pair" in takes, medium)
    try:
        columns.choose(names, sample)
    except FileError:
        is_clear = False
    else:
        is_clear = bool(medium) or "text" in takes or "pair" in columns.chosen
    if not is_clear:
        fix = "Pass a frame of that column alone"
        if "pair" in takes:
            fix += ", or for pairs, name the two sentence1 and sentence2"
        raise TypeError(f"It is unclear which of the columns {names!r:.400} to read. {fix}.")
    if columns.unused:
        message = f"This model takes single texts, so the column {columns.unused!r} was not used."
        warnings.warn(message, stacklevel=1)
    return columns


def _as_file_name(cell: Any, medium: str) -> Any:
    """A reader knows a column of files by their extensions, which bytes and images lack."""
    is_data = isinstance(cell, bytes) or (isinstance(cell, str) and cell.startswith("data:"))
    if is_data or hasattr(cell, "getbands"):
        return "file.png" if medium == "image" else "file.wav"
    return str(cell) if hasattr(cell, "__fspath__") else cell


def _input(fields: Fields) -> Any:
    text = fields["text"]
    if chats.is_chat(text):
        others = fields.get("beside", {})
        return {"messages": text} | {key: others[key] for key in chats.KEYS if key in others}
    if isinstance(text, str) and fields.get("input"):
        return f"{text}\n\n{fields['input']}"
    return (text, fields["pair"]) if "pair" in fields else text
