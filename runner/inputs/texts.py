"""Reads texts and labels from a user's file. docs/data.md gives the rules."""

import gzip
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import RefusedError
from runner.inputs import json_cells, json_rows, parquet, source, tables
from runner.inputs.source import FileError
from runner.job import Data

CALIBRATION_TEXTS = "prompts.txt"
_BLANKS_BEFORE_SIZE_CHECK = 500_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    text: str
    label: str | None = None


class Texts:
    """The texts of `data.path`, or of a built-in file. Iterating raises RefusedError.

    `blank` and `short` count the texts that the latest pass has dropped.
    """

    def __init__(self, data: Data, builtin: str) -> None:
        self.data = data
        self.path = _expanded(data.path) if data.path else Path(__file__).parent / builtin
        self.blank = self.short = 0

    def __iter__(self) -> Iterator[Record]:
        self.blank = self.short = 0
        try:
            yield from itertools.islice(self._records(), self.data.limit)
            return
        except FileError as error:
            reason = str(error)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            reason = "the gzip data is cut short or damaged. Copy or pack the file again."
        except UnicodeError:
            reason = "it is not all in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        except OSError as error:
            reason = f"{error.strerror or error}. Check data.path."
        raise RefusedError(" ".join(f"Cannot read '{self.path}': {reason}".splitlines()))

    def _records(self) -> Iterator[Record]:
        has_text, min_chars = False, self.data.min_chars or 0
        for number, (value, label) in enumerate(self._cells(), 1):
            text = _text(value, number)
            if not text:
                self.blank += 1
                # data.limit skips the size check, yet would never stop a huge file of blank lines.
                if self.blank == _BLANKS_BEFORE_SIZE_CHECK and not has_text:
                    source.check_whole(self.path)
            elif len(text) < min_chars:
                self.short += 1
            else:
                has_text = True
                yield Record(text, _label(label, number))
        if not has_text and self.short:
            raise FileError(f"it holds no texts of {min_chars:,} characters. Lower data.min_chars.")
        if not has_text:
            raise FileError("it holds no texts. Put one on each line, or check data.column.")

    def _cells(self) -> Iterator[tuple[Any, Any]]:
        path, data = self.path, self.data
        if path.exists() and not path.is_file():
            # A pipe would be empty for the second job of a sweep.
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise FileError(f"it is {kind}. Set data.path to a file.")
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        with source.unpacked(path) as file:
            if suffix == ".parquet" or file.read(5) == b"PAR1\x15":
                return parquet.read(path, data)
        if data.limit is None:
            source.check_whole(path)
        if suffix == ".json":
            return json_cells.read(json_rows.from_document(source.chunks(path)), data)
        if suffix in (".jsonl", ".ndjson"):
            return json_cells.read(json_rows.from_lines(source.chunks(path)), data)
        lines = source.lines(source.chunks(path))
        if suffix in (".csv", ".tsv", ".tab") or data.column is not None:
            return tables.read(lines, data)
        if data.label_column is not None:
            raise FileError("it is read as one text a line, with no labels. Set data.column too.")
        return ((line, None) for line in itertools.islice(lines, int(bool(data.header)), None))


def _expanded(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # "~draft.csv" names no user
        return Path(path)


def _text(value: Any, number: int) -> str:
    if isinstance(value, list | dict):
        raise FileError(f"row {number} holds a list or an object, not a text. Check data.column.")
    text = _to_string(value)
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
    return ",".join(filter(None, map(_to_string, items))) or None


def _to_string(value: Any) -> str:
    """Formats a typed value as it would appear in a CSV file."""
    if isinstance(value, str):
        # JSON can hold a lone surrogate, which tokenizers refuse.
        return (value if value.isascii() else _SURROGATE.sub("\ufffd", value)).strip()
    if isinstance(value, bytes):
        return value.decode().strip()
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
