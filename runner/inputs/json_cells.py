"""Reads (text, label) values from JSON rows."""

import itertools
from collections.abc import Iterator
from typing import Any

from runner.inputs import columns, json_rows
from runner.inputs.source import FileError
from runner.job import Data

_SAMPLE_ROWS = 100


def read(rows: Iterator[Any], data: Data) -> Iterator[tuple[Any, Any]]:
    for first in rows:
        if first is not None:
            break
        yield None, None
    else:
        return
    rows = itertools.chain([first], rows)
    if isinstance(first, dict):
        yield from _objects(rows, data)
        return
    names = [str(cell) for cell in json_rows.cells(first)]
    has_text_name = any(columns.fold(name) in columns.ALL_TEXT_NAMES for name in names)
    is_header = isinstance(data.column, str) or has_text_name
    named = isinstance(first, list) and (is_header if data.header is None else data.header)
    text, label = columns.choose(names, data, named)
    for number, row in itertools.islice(enumerate(rows, 1), int(named), None):
        cells = [None] * len(names) if row is None else json_rows.cells(row)
        if len(cells) != len(names):
            raise _shape_error(number)
        yield cells[text], None if label is None else cells[label]


def _objects(rows: Iterator[Any], data: Data) -> Iterator[tuple[Any, Any]]:
    # Writers leave out keys whose value is null, so one row may not show them all.
    sample = list(itertools.islice(rows, min(_SAMPLE_ROWS, data.limit or _SAMPLE_ROWS)))
    names = list(sample[0])
    keys = {columns.fold(key): key for row in sample if isinstance(row, dict) for key in row}
    seen = set(map(columns.fold, names))
    names += [key for folded, key in keys.items() if folded not in seen]
    text, label = columns.choose(names, data)
    for number, row in enumerate(itertools.chain(sample, rows), 1):
        if row is None:
            yield None, None
            continue
        if not isinstance(row, dict):
            raise _shape_error(number)
        if (key := _key(row, names[text])) is None:
            raise FileError(
                f"row {number} has no key {names[text]!r}. Add it (null drops the row), "
                "or set data.column."
            )
        yield row[key], None if label is None else row.get(_key(row, names[label]))


def _key(row: dict[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if columns.fold(key) == columns.fold(name)), None)


def _shape_error(number: int) -> FileError:
    return FileError(f"row {number} has another shape than the first. Give all rows the same.")
