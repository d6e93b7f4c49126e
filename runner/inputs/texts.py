"""Reads records from a user's files. docs/data.md gives the rules."""

import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import RefusedError
from runner.inputs import (
    arrow,
    beside,
    conll,
    json_cells,
    json_rows,
    paths,
    source,
    spreadsheet,
    tables,
    values,
)
from runner.inputs.columns import Columns, Fields, Role
from runner.inputs.records import Medium, Record
from runner.inputs.source import FileError
from runner.job import Data

CALIBRATION_TEXTS, CALIBRATION_PAIRS = "prompts.txt", "calibration_pairs.tsv"
_BLANKS_BEFORE_SIZE_CHECK = 500_000
_INPUT_ROLES: tuple[Role, ...] = ("text", "input", "pair")
_MANY_BLANK = 0.1  # of the rows
_SAMPLE_LINES = 20
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:.*\}\s*')


class Texts:
    """The records of `data.path`, or of a built-in file. Iterating raises RefusedError.

    Unless `pairs`, a file of pairs gives single texts. All attributes tell of the latest pass.
    With a `medium`, the texts are the paths of such files.
    """

    def __init__(
        self, data: Data, builtin: str, pairs: bool = False, medium: Medium | None = None
    ) -> None:
        self.data, self.pairs, self.medium = data, pairs, medium
        self.path = paths.expanded(data.path) if data.path else Path(__file__).parent / builtin
        self._reset()

    def _reset(self) -> None:
        self.count = self.blank = self.short = self.files = 0
        self.kind, self.columns = "text", Columns(self.data, self.pairs, self.medium)
        self._reads_paths, self._unapplied = False, set[str]()
        self.reading, self._guessed = self.path, set[str]()

    def __iter__(self) -> Iterator[Record]:
        self._reset()
        try:
            yield from itertools.islice(self._records(), self.data.limit)
            return
        except FileError as error:
            reason = str(error)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            reason = "the gzip data is cut short or damaged. Copy or pack the file again."
        except UnicodeError:
            reason = (
                f"it is not all in {self.data.encoding or 'one encoding'}. Save it as UTF-8, or "
                "set data.encoding to its codec, such as cp1251 or shift_jis."
            )
        except OSError as error:
            reason = f"{error.strerror or error}. Check data.path."
        raise RefusedError(" ".join(f"Cannot read '{self.reading}': {reason}".splitlines()))

    def observe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "texts": self.count,
            "blank": self.blank,
            "short": self.short,
            "kind": self.kind,
        }
        chosen = self.columns.chosen
        facts |= {"files": self.files, "encoding": ", ".join(sorted(self._guessed - {"utf-8"}))}
        facts["columns"] = ", ".join(chosen[role].name for role in _INPUT_ROLES if role in chosen)
        facts["answers"] = (
            column := chosen.get("label") or chosen.get("references")
        ) and column.name
        return facts if self.data.path else facts | {"builtin": self.path.name}

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.columns.warnings)
        if self.columns.unused:
            warnings.append(
                f"This job takes single texts, so the column {self.columns.unused!r} was not used. "
                "To silence this, set data.pair_column=false and data.column."
            )
        if self._unapplied:
            warnings.append(beside.warning(self._unapplied))
        if self._reads_paths and not self.medium:
            warnings.append(
                "The texts look like the paths of images or recordings, and this job "
                "read them as texts. Check data.path and model.name."
            )
        rows = self.count + self.blank + self.short
        # Empty lines in a plain file only set its texts apart.
        if self.columns.chosen and self.blank > _MANY_BLANK * rows:
            warnings.append(f"{self.blank:,} of {rows:,} rows were blank. Check data.column.")
        return warnings

    @staticmethod
    def _names(columns: Columns) -> list[str]:
        return [column.name for _, column in sorted(columns.chosen.items())]

    def _records(self) -> Iterator[Record]:
        files, min_chars = paths.files(self.path), self.data.min_chars or 0
        if self.data.limit is None and len(files) > 1:
            source.check_size(sum(file.stat().st_size for file in files))
        for self.reading in files:
            for number, fields in enumerate(self._rows(self.reading), 1):
                if not (record := values.record(fields, number)):
                    self.blank += 1
                    # data.limit skips the size check, yet would never stop a huge blank file.
                    if self.blank == _BLANKS_BEFORE_SIZE_CHECK and not self.count:
                        source.check_whole(self.reading)
                elif len(record.text) + len(record.pair or "") < min_chars:
                    self.short += 1
                else:
                    self._count(record, number)
                    if found := fields.get("beside"):
                        column = self.columns.chosen["text"].name
                        self._unapplied |= beside.unapplied(found, column, record.kind)
                    yield record._replace(text=record.text.strip()) if self.medium else record
            source.check_size(0, self.count + self.blank + self.short)
        self.reading = self.path
        if not self.count and self.short:
            raise FileError(f"it holds no texts of {min_chars:,} characters. Lower data.min_chars.")
        if not self.count:
            raise FileError("it holds no texts. Put one on each line, or check data.column.")

    def _count(self, record: Record, number: int) -> None:
        kind = record.kind
        if not self.count and paths.medium_of(record.text):
            self.columns.has_media = True
            self._reads_paths = paths.is_file(self.reading.parent / record.text)
        if self.count and kind != self.kind:
            raise FileError(f"row {number} holds a {kind}, after a {self.kind}. Keep one kind.")
        self.count, self.kind = self.count + 1, kind

    def _rows(self, path: Path) -> Iterator[Fields]:
        """Every file must have the columns of the first."""
        self.files += 1
        columns = Columns(self.data, self.pairs, self.medium)
        for fields in _read(path, columns, self._guessed):
            if fields and columns is not self.columns:
                old, new = (", ".join(self._names(each)) for each in (self.columns, columns))
                if self.count and old.casefold() != new.casefold():
                    raise FileError(
                        f"its texts are in {new}, and the earlier files' in {old}. Set data.path "
                        "to files with the same columns."
                    )
                columns.warnings = list(dict.fromkeys(self.columns.warnings + columns.warnings))
                self.columns = columns
            yield fields


def _read(path: Path, columns: Columns, guessed: set[str]) -> Iterator[Fields]:
    data, kind = columns.data, paths.format_of(path)
    if medium := paths.medium_of(path.name):
        what = "an image" if medium == "image" else "a recording"
        raise FileError(
            f"it is {what}, which this job does not take. Check data.path and model.name."
        )
    with source.unpacked(path) as file:
        kind = "parquet" if file.read(5) == b"PAR1\x15" else kind
    if kind in ("parquet", "arrow"):
        return arrow.read(path, columns, kind == "parquet")
    if kind == "xlsx":
        return spreadsheet.read(path, columns)
    if data.limit is None:
        source.check_whole(path)
    chunks = source.chunks(path, data.encoding, guessed)
    if kind == "json":
        return json_cells.read(json_rows.from_document(chunks), columns)
    if kind == "jsonl":
        return json_cells.read(json_rows.from_lines(chunks), columns)
    lines = source.lines(chunks)
    if kind != "conll" and data.column is None and data.label_column is None:
        lines, sample = itertools.tee(lines)
        kind = "conll" if conll.is_conll(sample) else kind
    if kind == "conll":
        return conll.read(lines, data)
    if kind == "table":
        return tables.read(lines, columns)
    first = next(lines, "")
    lines, is_json = itertools.chain([first] if first else [], lines), _JSON_OBJECT.fullmatch(first)
    if data.column is not None:
        if is_json:
            return json_cells.read(json_rows.from_lines(lines), columns)
        return tables.read(lines, columns)
    if data.label_column is not None or not (data.pair_column is None or data.pair_column is False):
        raise FileError("it is read as one text a line, with no columns. Set data.column too.")
    if is_json:
        columns.warnings.append(
            f"'{path.name}' looks like JSON Lines, but each line was read as a text. Name the file "
            ".jsonl, or set data.column."
        )
    lines, sample = itertools.tee(lines)
    tabs = [line.strip().count("\t") for line in itertools.islice(sample, _SAMPLE_LINES)]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
        columns.warnings.append(
            f"'{path.name}' looks like a table with tabs, but each line was read as a text. For "
            "its first column alone, set data.column=0."
        )
    plain = itertools.islice(lines, int(bool(data.header)), None)
    return ({"text": line.strip()} for line in plain)
