"""Streams rows from JSON and JSON Lines."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from runner.inputs import chats, names, source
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
                raise stream.syntax_error("',' or ']' is missing")
        if stream.peek():
            raise stream.syntax_error("more follows the array")
    elif stream.peek():
        first = stream.value(MAX_OBJECT_CHARS)
        yield from [first] if stream.peek() else _unwrapped(first)
        while stream.peek():
            yield stream.value(source.MAX_ROW_CHARS)


def _unwrapped(value: Any) -> Iterable[Any]:
    """Returns the rows of a top-level object: {"data": [rows]}, or a list or mapping per column."""
    if not isinstance(value, dict):
        return [value]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        header = list(map(str, value["columns"]))
        return (dict(zip(header, cells(row), strict=False)) for row in value["data"])
    texts = {names.fold(key) for key, cell in value.items() if isinstance(cell, str)}
    if texts & {*names.ALL_TEXTS, "instruction"} or any(map(chats.is_chat, value.values())):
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


def cells(row: Any) -> list[Any]:
    return row if isinstance(row, list) else [row]


def _cause(error: Exception) -> str:
    return getattr(error, "msg", "a value is too long or too deeply nested")


class _Stream:
    """Feeds `json` one value at a time, so that an array need not fit in memory.

    The streaming libraries read less: ijson refuses the NaN that Python writes, and json-stream
    refuses half an emoji and overlooks missing commas.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.text, self.offset, self.line = chunks, "", 0, 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self.text, self.offset)
            self.offset = space.end() if space else self.offset
            if self.offset < len(self.text) or not self._grow():
                return self.text[self.offset : self.offset + 1]

    def take(self, char: str) -> bool:
        matched = self.peek() == char
        self.offset += matched
        return matched

    def value(self, limit: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.offset)
            except (ValueError, RecursionError) as error:
                # A chunk boundary can cause an error only at the very end, or inside a string.
                position, cause = getattr(error, "pos", self.offset), _cause(error)
                cut = position > len(self.text) - 16 or cause.startswith("Unterminated")
                if cut and len(self.text) - self.offset > limit:
                    raise FileError(
                        f"a value is over the limit of {limit:,} characters. "
                        "Save the file as JSON Lines, one text a line."
                    ) from None
                if not (cut and self._grow()):
                    self.offset = position
                    raise self.syntax_error(cause) from None
            else:
                # A number may go on in the next chunk.
                if end < len(self.text) - 2 or not self._grow():
                    self.offset = end
                    return value

    def syntax_error(self, cause: str) -> FileError:
        line = self.line + self.text.count("\n", 0, self.offset)
        return FileError(f"line {line} is not JSON ({cause}). Repair it, or export the file again.")

    def _grow(self) -> bool:
        """Doubles the unread buffer, which keeps the retries on a long value linear in total."""
        unread, new_chunks, size = len(self.text) - self.offset, [], 0
        while size <= unread and (chunk := next(self.chunks, "")):
            new_chunks.append(chunk)
            size += len(chunk)
        if new_chunks:
            self.line += self.text.count("\n", 0, self.offset)
            self.text, self.offset = "".join([self.text[self.offset :], *new_chunks]), 0
        return bool(new_chunks)
