"""JSON and JSON Lines to rows, one at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from runner.inputs import columns, source
from runner.inputs.source import FileError

# An object is parsed whole, which takes several times its size in memory.
MAX_OBJECT_CHARS = 400_000_000
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_ARRAY = re.compile(r"\s*\[ *[\n{]")


def from_lines(chunks: Iterator[str]) -> Iterator[Any]:
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    if _ARRAY.match(head):
        yield from from_document(chunks)
        return
    for number, line in enumerate(source.lines(chunks), 1):
        try:
            yield _DECODER.decode(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            raise FileError(
                f"line {number} is not JSON ({_cause(error)}). Put one whole value on each line, "
                "or name the file .json if it is one document."
            ) from None


def from_document(chunks: Iterator[str]) -> Iterator[Any]:
    """The rows of an array, of an object that holds them, or of JSON Lines named .json."""
    stream = _Stream(chunks)
    if stream.take("["):
        while not stream.take("]"):
            yield stream.value(source.MAX_ROW_CHARS)
            if not stream.take(",") and stream.peek() != "]":
                raise stream.fault("',' or ']' is missing")
        if stream.peek():
            raise stream.fault("more follows the array")
    elif stream.peek():
        first = stream.value(MAX_OBJECT_CHARS)
        yield from [first] if stream.peek() else _unwrapped(first)
        while stream.peek():
            yield stream.value(source.MAX_ROW_CHARS)


def _unwrapped(value: Any) -> Iterable[Any]:
    """The rows in a lone object: {"data": [rows]}, or a list or a mapping for each column."""
    if not isinstance(value, dict):
        return [value]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = list(map(str, value["columns"]))
        return (dict(zip(names, cells(row), strict=False)) for row in value["data"])
    usual = set().union(*columns.TEXT_NAMES)
    if any(columns.fold(key) in usual and isinstance(value[key], str) for key in value):
        return [value]
    lists = {key: rows for key, rows in value.items() if isinstance(rows, list)}
    tables = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict)]
    if len(tables) == 1:
        return lists[tables[0]]
    if tables or len(set(map(len, lists.values()))) > 1:
        raise FileError(f"it holds several lists ({', '.join(lists)[:200]}). Keep one of them.")
    if lists:
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    if value and all(isinstance(inner, dict) for inner in value.values()):
        index = dict.fromkeys(key for inner in value.values() for key in inner)
        if not all(key.isdigit() for key in index):
            return value.values()
        return ({name: column.get(key) for name, column in value.items()} for key in index)
    return [value]


def cells(row: Any) -> list[Any]:
    return row if isinstance(row, list) else [row]


def _cause(error: Exception) -> str:
    return getattr(error, "msg", "a value is too long or too deeply nested")


class _Stream:
    """JSON values one by one, so that `data.limit` need not parse a whole array."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.text, self.at, self.line = chunks, "", 0, 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self.text, self.at)
            self.at = space.end() if space else self.at
            if self.at < len(self.text) or not self._grow():
                return self.text[self.at : self.at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self.at += found
        return found

    def value(self, limit: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError) as error:
                # Only a fault at the very end, or in a string, can come from a chunk's edge.
                where, cause = getattr(error, "pos", self.at), _cause(error)
                cut = where > len(self.text) - 16 or cause.startswith("Unterminated")
                if cut and len(self.text) - self.at > limit:
                    raise FileError(
                        f"a value is over the limit of {limit:,} characters. "
                        "Save the file as JSON Lines, one text a line."
                    ) from None
                if not (cut and self._grow()):
                    self.at = where
                    raise self.fault(cause) from None
            else:
                # A number may go on in the next chunk.
                if end < len(self.text) - 2 or not self._grow():
                    self.at = end
                    return value

    def fault(self, cause: str) -> FileError:
        line = self.line + self.text.count("\n", 0, self.at)
        return FileError(f"line {line} is not JSON ({cause}). Repair it, or export the file again.")

    def _grow(self) -> bool:
        """Doubles what is unread, which keeps the retries on a long value linear."""
        unread, more, size = len(self.text) - self.at, [], 0
        while size <= unread and (chunk := next(self.chunks, "")):
            more.append(chunk)
            size += len(chunk)
        if more:
            self.line += self.text.count("\n", 0, self.at)
            self.text, self.at = "".join([self.text[self.at :], *more]), 0
        return bool(more)
