"""Reads the chosen columns of JSON rows."""

import itertools
from collections.abc import Iterator
from typing import Any

from runner.inputs import chats, json_rows
from runner.inputs.columns import Columns, Fields
from runner.inputs.names import fold, is_known_header
from runner.inputs.source import FileError

_SAMPLE_ROWS = 100


def read(rows: Iterator[Any], columns: Columns) -> Iterator[Fields]:
    for first in rows:
        if first is not None:
            break
        yield {}
    else:
        return
    rows, data = itertools.chain([first], rows), columns.data
    if chats.is_chat(first):
        rows = (None if row is None else {"messages": row} for row in rows)
    if isinstance(first, dict) or chats.is_chat(first):
        yield from _objects(rows, columns)
        return
    names = [str(cell) for cell in json_rows.cells(first)]
    is_header = isinstance(data.column, str) or is_known_header(set(map(fold, names)))
    named = isinstance(first, list) and (is_header if data.header is None else data.header)
    columns.choose(names, [] if named else [json_rows.cells(first)], named)
    for number, row in itertools.islice(enumerate(rows, 1), int(named), None):
        if row is not None and len(json_rows.cells(row)) != len(names):
            raise _shape_error(number)
        yield {} if row is None else columns.pick(json_rows.cells(row))


def _objects(rows: Iterator[Any], columns: Columns) -> Iterator[Fields]:
    # Writers leave out keys whose value is null, so one row may not show them all.
    sample = list(itertools.islice(rows, min(_SAMPLE_ROWS, columns.data.limit or _SAMPLE_ROWS)))
    objects, names = [row for row in sample if isinstance(row, dict)], list(sample[0])
    seen = set(map(fold, names))
    keys = {fold(key): key for row in objects for key in row}
    names += [key for folded, key in keys.items() if folded not in seen]
    everywhere = set.intersection(*(set(map(fold, row)) for row in objects))
    gaps = {position for position, name in enumerate(names) if fold(name) not in everywhere}
    columns.choose(names, [_Cells(row, names) for row in objects], gaps=gaps)
    required = columns.chosen.get("text") or columns.chosen["images"]
    text, known = names[required.position], set(names)
    for number, row in enumerate(itertools.chain(sample, rows), 1):
        if row is None:
            yield {}
            continue
        if not isinstance(row, dict):
            raise _shape_error(number)
        if _key(row, text) is None:
            raise FileError(
                f"row {number} has no key {text!r}. Add it (null drops the row), "
                "or set data.column."
            )
        fields = columns.pick(_Cells(row, names))
        if not row.keys() <= known:  # such as `tools`, which the first rows need not have
            fields["beside"] = columns.beside(row)
        yield fields


class _Cells:
    """An object's values, by the position of their key in `names`."""

    def __init__(self, row: dict[Any, Any], names: list[str]) -> None:
        self.row, self.names = row, names

    def __getitem__(self, position: int) -> Any:
        return self.row.get(_key(self.row, self.names[position]))


def _key(row: dict[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if fold(key) == fold(name)), None)


def _shape_error(number: int) -> FileError:
    return FileError(f"row {number} has another shape than the first. Give all rows the same.")
