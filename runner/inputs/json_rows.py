"""Reads the chosen columns of JSON Lines, which stream, and of JSON documents, which do not."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.inputs import chats, source
from runner.inputs.columns import Columns, Fields
from runner.inputs.names import ALL_TEXTS, fold, is_known_header
from runner.inputs.source import FileError

# A document takes several times its size in memory. The streaming libraries read less: ijson
# refuses the NaN that Python writes, and json-stream refuses half an emoji.
MAX_DOCUMENT_BYTES = 2**30
_SAMPLE_ROWS, _START_CHARS = 100, 2**16
_DECODER = json.JSONDecoder(strict=False)
_FILLED = re.compile(r"[^\s\ufeff\x1a]")
_ARRAY = re.compile(r"\ufeff?\s*\[ *[\n{]")
_ROW_ABOVE_ROW = re.compile(r"\ufeff?\s*(\{.*\}|\[.*\]) *\n\s*[{\[]")


def read(path: Path, encoding: str, columns: Columns, is_named_lines: bool) -> Iterator[Fields]:
    """Either kind is often saved under the other's name, so its start counts first."""
    with source.opened(path, encoding) as file:
        start = file.read(_START_CHARS)
    has_lines = _ROW_ABOVE_ROW.match(start) or (is_named_lines and not _ARRAY.match(start))
    rows = _of_lines(source.lines(path, encoding)) if has_lines else _of_document(path, encoding)
    for number, fields in enumerate(_fields(iter(rows), columns), 1):
        if fields is not None:
            yield fields | {"line": number} if has_lines else fields


def _fields(rows: Iterator[Any], columns: Columns) -> Iterator[Fields | None]:
    """Yields those of each row, and None for a header."""
    for first in rows:  # the first that is not blank decides how all the rest are read
        if first is None:
            yield {}
        elif isinstance(first, dict):
            yield from _objects(itertools.chain([first], rows), columns)
        elif chats.is_chat(first):
            listed = itertools.chain([first], rows)
            objects = (None if row is None else {"messages": row} for row in listed)
            yield from _objects(objects, columns)
        else:
            yield from _arrays(first, rows, columns)


def _of_lines(lines: Iterator[str]) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        try:
            yield _DECODER.decode(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            raise FileError(
                f"line {number} is not JSON ({_cause(error)}). Put one whole value on each line, "
                "or name the file .json if it is one document."
            ) from None


def _of_document(path: Path, encoding: str) -> Iterable[Any]:
    """Where several values follow each other, as jq writes them, each is a row."""
    with source.unpacked(path) as data:
        data.seek(MAX_DOCUMENT_BYTES)
        if data.read(1):
            raise FileError(
                "a JSON document is read whole, and it is over the limit of "
                f"{MAX_DOCUMENT_BYTES:,} bytes. Save it as JSON Lines (.jsonl), one row a line."
            )
    with source.opened(path, encoding) as file:
        text = file.read()
    values, offset = [], 0
    while filled := _FILLED.search(text, offset):
        try:
            value, offset = _DECODER.raw_decode(text, filled.start())
        except (ValueError, RecursionError) as error:
            where = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "it"
            raise FileError(
                f"{where} is not JSON ({_cause(error)}). Repair it, or export the file again."
            ) from None
        values.append(value)
    return _unwrapped(values[0]) if len(values) == 1 else values


def _cause(error: Exception) -> str:
    return getattr(error, "msg", "a value is too long or too deeply nested")


def _unwrapped(value: Any) -> Iterable[Any]:
    """The rows of a document: [rows], {"data": [rows]}, or a list or mapping per column."""
    if not isinstance(value, dict):
        return _cells(value)
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        header = list(map(str, value["columns"]))
        return (dict(zip(header, _cells(row), strict=False)) for row in value["data"])
    texts = {fold(key) for key, cell in value.items() if isinstance(cell, str)}
    if texts & {*ALL_TEXTS, "instruction"} or any(map(chats.is_chat, value.values())):
        return [value]
    lists = {key: rows for key, rows in value.items() if isinstance(rows, list)}
    tables = [key for key, rows in lists.items() if _is_table(rows)]
    if len(tables) == 1:
        rows = lists[tables[0]]
        return _squad(rows) if _is_squad(rows[0]) else rows
    if tables or len(set(map(len, lists.values()))) > 1:
        raise FileError(f"it holds several lists ({', '.join(lists)[:200]}). Keep one of them.")
    if lists:
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    if value and all(isinstance(inner, dict) for inner in value.values()):
        index = dict.fromkeys(key for inner in value.values() for key in inner)
        holders = [inner for inner in value.values() if any(map(_is_table, inner.values()))]
        if len(holders) == 1 and len(index) == sum(map(len, value.values())):
            return _unwrapped(holders[0])  # such as {"meta": {...}, "data": {"items": [rows]}}
        if not all(key.isdigit() for key in index):
            return value.values()
        return ({name: column.get(key) for name, column in value.items()} for key in index)
    return [value]


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_squad(article: dict[str, Any]) -> bool:
    paragraphs = article.get("paragraphs")
    first = paragraphs[0] if isinstance(paragraphs, list) and paragraphs else None
    return isinstance(first, dict) and "qas" in first


def _squad(articles: list[Any]) -> Iterator[Any]:
    """A row for each question, with its paragraph."""
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                around = {"title": article.get("title"), "context": paragraph["context"]}
                yield from (around | question for question in paragraph["qas"])
    except (KeyError, TypeError):
        raise FileError(
            "it starts in SQuAD's layout, but not every article has paragraphs with a context and "
            "qas. Repair it."
        ) from None


def _arrays(first: Any, rest: Iterator[Any], columns: Columns) -> Iterator[Fields | None]:
    """Rows that are arrays, the first of which may be a header, or single values."""
    names, is_header = [str(cell) for cell in _cells(first)], columns.data.header
    if is_header is None:
        is_header = isinstance(columns.data.column, str) or is_known_header(set(map(fold, names)))
    if is_header and isinstance(first, list):
        columns.choose(names, [])
        yield None
    else:
        columns.choose(names, [_cells(first)], is_named=False)
        yield columns.pick(_cells(first))
    for number, row in enumerate(rest, 2):
        if row is not None and len(_cells(row)) != len(names):
            raise _shape_error(number)
        yield {} if row is None else columns.pick(_cells(row))


def _objects(rows: Iterator[Any], columns: Columns) -> Iterator[Fields]:
    # Writers leave out keys whose value is null, so one row may not show them all.
    sample = list(itertools.islice(rows, min(_SAMPLE_ROWS, columns.data.limit or _SAMPLE_ROWS)))
    objects, names = [row for row in sample if isinstance(row, dict)], list(sample[0])
    seen = set(map(fold, names))
    keys = {fold(key): key for row in objects for key in row}
    names += [key for folded, key in keys.items() if folded not in seen]
    everywhere = set.intersection(*(set(map(fold, row)) for row in objects))
    gaps = {position for position, name in enumerate(names) if fold(name) not in everywhere}
    cells = [[row.get(_key(row, name)) for name in names] for row in objects]
    columns.choose(names, cells, gaps=gaps)
    required = columns.chosen.get("text") or columns.chosen["images"]
    text, known, positions = names[required.position], set(names), columns.positions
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
        fields = columns.pick({i: row.get(_key(row, names[i])) for i in positions})
        if not row.keys() <= known:  # such as `tools`, which the first rows need not have
            fields["beside"] = columns.beside(row)
        yield fields


def _cells(row: Any) -> list[Any]:
    return row if isinstance(row, list) else [row]


def _key(row: dict[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if fold(key) == fold(name)), None)


def _shape_error(number: int) -> FileError:
    return FileError(f"row {number} has another shape than the first. Give all rows the same.")
